"""The optional add-on of the DPO-COV scripts. It only adds: it holds no loss and no loop, and imports no script.

A script marks a class with @extended("data"), and gets a subclass that also has the methods of the class of the same
name in data.py here. The modules that extend a class are flags, chat, data, policy, run, cache, writer, judge and
scorer; the others serve those.

As in the scripts, bad input raises ValueError, and a row that cannot be used raises Skip.
"""

import dataclasses
import importlib
import sys
from typing import Any, NoReturn

import torch.distributed as dist
from tqdm import tqdm

Skip = UserWarning
Messages = list[dict[str, Any]]
Extension: Any = object  # the base of a class whose real base, and so whose super(), is a script's class


def extend(module: str, base: Any) -> Any:
    extension = getattr(importlib.import_module(f"{__name__}.{module}"), base.__name__)
    extended = type(base.__name__, (extension, base), {"__module__": base.__module__, "__doc__": base.__doc__})
    return dataclasses.dataclass(extended) if dataclasses.is_dataclass(base) else extended


def is_main() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def say(text: str) -> None:
    if is_main():
        tqdm.write(text.encode("ascii", "backslashreplace").decode())


def fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")
