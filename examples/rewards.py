"""Reward functions for `--judge FILE.py:FUNCTION`. They have the signature of TRL's GRPO.

python online_dpo_cov.py --dataset gsm8k_train.jsonl --judge examples/rewards.py:gsm8k
python online_dpo_cov.py --dataset examples/review_prompts.txt --judge examples/rewards.py:ten_words
"""

import re
from typing import Any

NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?")


def text_of(completion: Any) -> str:
    """A completion is text, or a chat of one turn where the row's prompt is a chat. Its reasoning does not count."""
    text = completion if isinstance(completion, str) else completion[0]["content"]
    return "" if "<think>" in text and "</think>" not in text else text.rpartition("</think>")[2]


def last_number(text: str) -> float | None:
    numbers = NUMBER.findall(text)
    return float(numbers[-1].replace(",", "")) if numbers else None


def gsm8k(completions: list[Any], answer: list[Any], **columns: Any) -> list[float]:
    """1 if the last number in the reply is the last in the row's `answer`, which GSM8K ends with '#### 42'."""
    found = [last_number(text_of(completion)) for completion in completions]
    return [float(number is not None and number == last_number(str(right))) for number, right in zip(found, answer)]


def ten_words(completions: list[Any], **columns: Any) -> list[float]:
    """Minus the distance from ten words."""
    return [-abs(len(text_of(completion).split()) - 10) for completion in completions]
