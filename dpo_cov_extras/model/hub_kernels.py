"""Remote code stays off, and a kernel from the hub is remote code. USE_HUB_KERNELS=YES lets them be fetched."""

import importlib.util
import logging
import os
import sys
from unittest import mock


def keep_off() -> None:
    """transformers heeds the variable. bitsandbytes, which peft imports, fetches one as it loads on some CPUs."""
    is_off = os.environ.setdefault("USE_HUB_KERNELS", "NO") == "NO"
    if not is_off or "bitsandbytes" in sys.modules or not importlib.util.find_spec("bitsandbytes"):
        return
    if importlib.util.find_spec("kernels"):
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would warn of the refusal
        with mock.patch("kernels.get_kernel", side_effect=ImportError("remote code is off")):
            importlib.import_module("bitsandbytes")
