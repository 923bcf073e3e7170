"""The user's own Python as the judge."""

import asyncio
import inspect
import math
import runpy
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dpo_cov_extras.console import blame, require
from dpo_cov_extras.data.shapes import Messages
from dpo_cov_extras.judges.duels import Duel, Verdict

Comparer = Callable[[list[tuple[Messages, str, str]]], list[Any]]


class CallableJudge:
    """A function from (prompt, reply, reply) to P(the first wins), as `main(args, judge)` takes it."""

    def __init__(self, function: Comparer) -> None:
        self.function = function

    def compare(self, duels: Sequence[Duel]) -> list[Verdict]:
        comparisons = [(duel.prompt, duel.replies[0]["text"], duel.replies[1]["text"]) for duel in duels]
        wins = as_numbers(self.function(comparisons), len(duels))
        require(all(p is None or 0 <= p <= 1 for p in wins), "the judge must return probabilities, from 0 to 1")
        return [Verdict(p) for p in wins]


class FunctionJudge:
    """A reward function, called as TRL's GRPO does: with chats if the row holds one, and with its other columns."""

    def __init__(self, file: str, name: str) -> None:
        require(Path(file).is_file(), f"the judge's file {file} does not exist")
        sys.path.append(str(Path(file).resolve().parent))  # it may import its neighbors
        self.function: Any = runpy.run_path(file).get(name)
        require(callable(self.function), f"{file} has no function '{name}': pass --judge FILE.py:FUNCTION")

    def compare(self, duels: Sequence[Duel]) -> list[Verdict]:
        rows, function = [(duel, reply) for duel in duels for reply in duel.replies], self.function
        if not rows:  # under torchrun, a process may have no prompt
            return []
        names = {name for duel in duels for name in duel.columns}
        inputs: dict[str, Any] = {name: [duel.columns.get(name) for duel, _ in rows] for name in names}
        is_chat = any(isinstance(value, list) for name in ("prompt", "messages") for value in inputs.pop(name, []))
        inputs["prompts"] = [duel.prompt if is_chat else duel.prompt[-1]["content"] for duel, _ in rows]
        texts = [reply["text"] for _, reply in rows]
        inputs["completions"] = [[{"role": "assistant", "content": text}] if is_chat else text for text in texts]
        inputs |= {"completion_ids": [reply.get("ids") for _, reply in rows], "trainer_state": None}
        inputs |= dict.fromkeys(("log_metric", "log_extra"), lambda *_, **__: None)
        if not inspect.getfullargspec(function).varkw:
            inputs = {name: value for name, value in inputs.items() if name in inspect.signature(function).parameters}
        with blame("the reward function cannot be called on these rows", TypeError):
            inspect.signature(function).bind(**inputs)
        result = function(**inputs)
        rewards = as_numbers(asyncio.run(result) if inspect.iscoroutine(result) else result, len(rows))
        return [
            Verdict(None) if a is None or b is None else Verdict(0.5 if a == b else float(a > b), (a, b), a == b)
            for a, b in zip(rewards[::2], rewards[1::2])
        ]


def as_numbers(values: Any, count: int) -> list[float | None]:
    """What the user's own function returned. None or NaN is no answer."""
    with blame(f"the judge must return a list of {count} numbers", (TypeError, ValueError)):
        numbers = [math.nan if value is None else float(value) for value in values]
    require(len(numbers) == count, f"the judge returned {len(numbers)} numbers in place of {count}")
    return [None if math.isnan(number) else number for number in numbers]
