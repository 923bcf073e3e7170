"""The audit's picture: how often the longer reply wins, by how much longer it is."""

from pathlib import Path

from matplotlib.figure import Figure
from torch import Tensor

from dpo_cov_extras.run.report import wilson_interval


def draw(path: Path, length: Tensor) -> None:
    """`length` is chosen tokens minus rejected tokens. Up to 8 points stand for 50 or more pairs each."""
    figure, length = Figure((6, 3.8), layout="constrained"), length[length != 0]
    axes = figure.subplots()
    for part in filter(len, length[length.abs().argsort(stable=True)].tensor_split(min(len(length) // 50, 8) or 1)):
        extra, share = part.abs().median().item(), (part > 0).double().mean().item()
        axes.plot([extra, extra], wilson_interval(share, len(part)), "C0", extra, share, "C0o")
    axes.axhline(0.5, color="gray", linestyle=":")
    axes.set(xlabel="tokens by which one reply is longer", ylabel="share that the longer reply wins", ylim=(0, 1))
    figure.savefig(path, dpi=110)
