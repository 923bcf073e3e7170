"""The audit's picture: what length wins, and how the probe's margins fall."""

from pathlib import Path

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from dpo_cov_extras.audit_probe import Estimate
from dpo_cov_extras.report import wilson_interval


def draw(path: Path, length: Tensor, margins: Tensor, dropped: Tensor, omega: Estimate) -> None:
    """`length` is each pair's chosen tokens minus its rejected tokens."""
    figure = Figure((10, 3.8), layout="constrained")
    left, right = figure.subplots(1, 2)
    draw_length(left, length[length != 0])
    left.set_title(f"omega = {omega.value:.2g} ({omega.low:.2g} to {omega.high:.2g})")

    reach = max(margins.abs().max().item(), 1e-3)
    parts, labels = [margins[~dropped], margins[dropped]], [f"{(~dropped).sum()} kept", f"{dropped.sum()} dropped"]
    right.hist(parts, 40, range=(-reach, reach), stacked=True, color=["C0", "C3"], label=labels)
    right.axvline(0, color="gray", linestyle=":")
    right.set(xlabel="out-of-fold margin, in logits", ylabel="pairs", title="Left of 0, the probe disagrees")
    right.legend()
    figure.savefig(path, dpi=110)


def draw_length(axes: Axes, length: Tensor) -> None:
    for part in length[length.abs().argsort(stable=True)].tensor_split(min(max(len(length) // 50, 1), 8)):
        if len(part):
            share = (part > 0).double().mean().item()
            gap, interval = torch.median(part.abs()).item(), wilson_interval(share, len(part))
            axes.plot([gap, gap], interval, color="C0")
            axes.plot(gap, share, "o", color="C0")
    axes.axhline(0.5, color="gray", linestyle=":")
    axes.set(xlabel="tokens by which one reply is longer", ylabel="share that the longer reply wins", ylim=(0, 1))
