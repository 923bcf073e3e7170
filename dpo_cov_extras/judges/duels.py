"""What every judge is asked, and what it answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from dpo_cov_extras.console import fail
from dpo_cov_extras.data.shapes import Messages


@dataclass
class Duel:
    prompt: Messages
    replies: tuple[dict[str, Any], dict[str, Any]]  # each has its "text", and its "ids" if it was drawn here
    columns: dict[str, Any]  # the row that the prompt came from


@dataclass
class Verdict:
    p: float | None  # P(the first reply wins), or None if the judge failed
    rewards: Sequence[float] = ()
    is_tie: bool = False  # a rule cannot tell the two apart
    last_answer: str = ""


class Judge(Protocol):
    def compare(self, duels: Sequence[Duel]) -> list[Verdict]: ...


def require_verdicts(verdicts: list[Verdict]) -> None:
    failed = [verdict.last_answer[-400:] for verdict in verdicts if verdict.p is None]
    if len(failed) > 0.03 * len(verdicts):
        count = f"{len(failed)} of {len(verdicts)} comparisons"
        fail(f"the judge failed in {count}, which a rerun asks again. Its last answer: {failed[-1] or None!a}")


def answer_in(text: str) -> str:
    """A reply without its reasoning, which is neither judged nor counted as length."""
    before, closing, after = text.partition("</think>")
    return after.lstrip() if text.lstrip().startswith("<think>") or (closing and "<think>" not in before) else text


def flatten(prompt: Messages) -> str:
    return prompt[0]["content"] if len(prompt) == 1 else "\n\n".join(f"{m['role']}: {m['content']}" for m in prompt)
