"""Figures that say how far to believe a run's held-out accuracy, and its ranking of labels."""

import math
from statistics import mean
from typing import Any

import torch
from torch import Tensor


def balanced_accuracy(logp: Tensor, pairs: list[Any]) -> dict[str, float]:
    """The mean of the accuracies where chosen is longer and where it is shorter. A mere taste for length gets 0.5."""
    ratio = logp - logp.new_tensor([pair.ref_logp for pair in pairs])
    is_right = (ratio[:, 0] > ratio[:, 1]).tolist()
    longer = [right for pair, right in zip(pairs, is_right) if len(pair.chosen) > len(pair.rejected)]
    shorter = [right for pair, right in zip(pairs, is_right) if len(pair.chosen) < len(pair.rejected)]
    return {"eval/balanced_accuracy": (mean(longer) + mean(shorter)) / 2} if longer and shorter else {}


def wilson_interval(share: float, count: int, z: float = 1.96) -> tuple[float, float]:
    center = (count * share + z**2 / 2) / (count + z**2)
    half = z * math.sqrt(count * share * (1 - share) + z**2 / 4) / (count + z**2)
    return max(center - half, 0), min(center + half, 1)


def accuracy_details(metrics: dict[str, float], prompts: int) -> str:
    """Pairs that share a prompt are not independent, so the interval counts prompts."""
    low, high = wilson_interval(metrics["eval/rewards/accuracies"], prompts)
    text, balanced = f" (95% interval {low:.2f} to {high:.2f})", metrics.get("eval/balanced_accuracy")
    return text if balanced is None else f"{text}; balanced over length {balanced:.3f}"


def flipped_labels(pairs: list[Any]) -> str:
    """How well pairs.jsonl ranks the labels that --flip-rate flipped, if it flipped some."""
    flipped = torch.tensor([pair.flipped for pair in sorted(pairs, key=lambda pair: pair.last_seen)]).double()
    if not 0 < flipped.mean() < 1:
        return ""
    auroc = (flipped.cumsum(0) @ (1 - flipped)) / (flipped.sum() * (1 - flipped).sum())
    top = flipped[: math.ceil(len(pairs) / 10)].mean()
    return f"Flipped labels: AUROC {auroc:.3f}; {top:.0%} of the most suspect tenth, {flipped.mean():.0%} of all"
