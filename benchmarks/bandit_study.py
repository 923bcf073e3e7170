"""Measure where each term of DPO-COV helps and hurts, on the bandit of bandit_check.py, beside cDPO and rDPO.

Each method is tuned on one set of bandits and scored on another. Run from the repository root:

    python -m benchmarks.bandit_study
"""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import tyro
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

import bandit_check
from bandit_check import BIAS, FLIP, Bandit, draw, fit, interval, make_bandit, start_run

OFF = {"lam": 1.0, "eta": 0.0, "omega": 0.0}
LAM, ETA, OMEGA = (0.9, 0.7, 0.5, 0.3, 0.1), (0.01, 0.03, 0.1, 0.3, 1.0), (0.005, 0.01, 0.02)
METHODS: dict[str, dict[str, tuple[float, ...]]] = {  # the grid that each is tuned over; the first five are Table 1
    "DPO": {},
    "lam": {"lam": LAM},
    "eta": {"eta": ETA},
    "omega": {"omega": OMEGA},
    "DPO-COV": {"lam": LAM, "eta": ETA, "omega": OMEGA},
    "eta + omega": {"eta": ETA, "omega": OMEGA},
    "cDPO": {"smoothing": (0.05, 0.1, 0.25, 0.4)},
    "rDPO": {"assumed_flip": (FLIP,)},
    "rDPO + eta + omega": {"assumed_flip": (FLIP,), "eta": ETA, "omega": OMEGA},
}
SETTINGS = {  # name: pairs, share of flipped labels, length bias, methods
    "clean": (8000, 0.0, 0.0, ("DPO", "lam", "eta", "omega", "cDPO", "rDPO")),
    "flipped": (8000, FLIP, 0.0, ("DPO", "lam", "cDPO", "rDPO")),
    "scarce": (400, 0.0, 0.0, ("DPO", "eta")),
    "verbose": (8000, 0.0, BIAS, ("DPO", "omega")),
    "flipped, scarce": (400, FLIP, 0.0, ("DPO", "lam", "cDPO", "rDPO")),
    "flipped, verbose": (8000, FLIP, BIAS, tuple(METHODS)),
    "all three": (400, FLIP, BIAS, tuple(METHODS)),
}


@dataclass
class Args(bandit_check.Args):
    seeds: int = 20
    """independent bandits behind each mean, at least 20; as many again are used for tuning"""
    output_dir: Path | None = None
    """folder for results.json and bandit_study.png; None is runs/bandit_study__<seed>__<time>"""


def relabel(duels: Tensor, smoothing: float = 0.0, assumed_flip: float = 0.0) -> Tensor:
    """cDPO moves a share of each label to the other reply. rDPO undoes, on average, an assumed share of flips."""
    duels = (1 - smoothing) * duels + smoothing * duels.flip(-1)
    return ((1 - assumed_flip) * duels - assumed_flip * duels.flip(-1)) / (1 - 2 * assumed_flip)


def score(bandit: Bandit, duels: Tensor, smoothing: float = 0.0, assumed_flip: float = 0.0, **terms: Any) -> Tensor:
    """A method's gap on each bandit."""
    return bandit.gap(fit(bandit, relabel(duels, smoothing, assumed_flip), **terms))


def study(setting: str, seed: int, seeds: int) -> dict[str, Any]:
    """Tune each method on one set of bandits and score it on another. Also sweep each term alone on the second."""
    n, flip, bias, methods = SETTINGS[setting]

    def problem(stream: int) -> tuple[Bandit, Tensor]:
        torch.manual_seed(stream)
        bandit = make_bandit(seeds, bias)
        return bandit, draw(bandit, bandit.ref_logp, n, flip)

    bandit, duels = problem(2 * seed)
    tuning_bandit, tuning_duels = problem(2 * seed + 1)
    dpo = score(bandit, duels)
    tuned, sweeps = {}, {}
    for method in methods:
        grid = [dict(zip(METHODS[method], values)) for values in itertools.product(*METHODS[method].values())]
        best = min(grid, key=lambda hyper: score(tuning_bandit, tuning_duels, **hyper).mean().item())
        gap = score(bandit, duels, **best)
        tuned[method] = {"hyper": best, **interval(gap), "minus_dpo": interval(gap - dpo)}
        if method in OFF:
            sweeps[method] = [{"x": OFF[method], **interval(dpo)}]
            sweeps[method] += [{"x": hyper[method], **interval(score(bandit, duels, **hyper))} for hyper in grid]
    untrained = interval(bandit.gap(bandit.ref_logp))
    return {"pairs": n, "flip": flip, "bias": bias, "untrained": untrained, "tuned": tuned, "sweeps": sweeps}


def show(setting: str, result: dict[str, Any]) -> None:
    print(f"\n{setting}: gaps with {result['pairs']} pairs, {result['flip']:.0%} flipped, bias {result['bias']:g}")
    print("  untrained           {mean:.3f} +- {ci95:.3f}".format(**result["untrained"]))
    for method, row in result["tuned"].items():
        change, verdict = row["minus_dpo"], ""
        if abs(change["mean"]) > change["ci95"]:
            verdict = "helps" if change["mean"] < 0 else "hurts"
        hyper = ", ".join(f"{name.replace('_', ' ')} {value:g}" for name, value in row["hyper"].items())
        print(f"  {method:<20}{row['mean']:.3f} +- {row['ci95']:.3f}  {verdict:<7}{hyper}".rstrip())
    for term, points in result["sweeps"].items():
        print(f"  by {term:<17}" + "  ".join(f"{point['x']:g}: {point['mean']:.3f}" for point in points))


def plot_sweep(ax: Axes, studies: dict[str, Any], term: str, title: str, colors: dict[str, str]) -> None:
    for setting, color in colors.items():
        points = studies[setting]["sweeps"][term]
        x = ["off"] + [f"{point['x']:g}" for point in points[1:]]
        mean, ci95 = (np.array([point[key] for point in points]) for key in ("mean", "ci95"))
        ax.plot(x, mean, "o-", label=setting, color=color)
        ax.fill_between(x, mean - ci95, mean + ci95, color=color, alpha=0.2, linewidth=0)
    ax.set(title=title, xlabel=term, ylabel="gap", ylim=(0, 1.2 * ax.get_ylim()[1]))  # headroom for the legend
    ax.legend(frameon=False, loc="upper center", ncols=3, handlelength=1, columnspacing=1)


def plot_methods(ax: Axes, title: str, result: dict[str, Any]) -> None:
    rows = {"untrained": result["untrained"], **result["tuned"]}
    mean, ci95 = ([row[key] for row in rows.values()] for key in ("mean", "ci95"))
    colors = [{"DPO-COV": "C0", "untrained": "gray"}.get(name, "silver") for name in rows]
    ax.barh(list(rows), mean, xerr=ci95, color=colors)
    ax.set(title=f"{title}: {result['pairs']:,} pairs", xlabel="gap, tuned")
    ax.invert_yaxis()


def plot(studies: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(12, 6.75), layout="constrained")
    top, bottom = figure.subfigures(2, squeeze=False).flat
    left, middle, right = top.subplots(1, 3, squeeze=False).flat
    plot_sweep(left, studies, "lam", "Corruption", {"flipped": "C0", "flipped, scarce": "C1", "clean": "gray"})
    plot_sweep(middle, studies, "eta", "Overoptimization", {"scarce": "C0", "clean": "gray"})
    plot_sweep(right, studies, "omega", "Verbosity", {"verbose": "C0", "clean": "gray"})
    for ax, setting in zip(bottom.subplots(1, 2, squeeze=False).flat, ("all three", "flipped, verbose")):
        plot_methods(ax, setting.capitalize(), studies[setting])
    figure.suptitle("DPO-COV on a bandit: gap to the best policy (lower is better; 95% intervals)", weight="bold")
    figure.savefig(path, dpi=120)


def main(args: Args) -> None:
    output_dir = start_run(args, "bandit_study")
    studies = {}
    for setting in SETTINGS:
        studies[setting] = study(setting, args.seed, args.seeds)
        show(setting, studies[setting])
    results = {"seed": args.seed, "seeds": args.seeds, "studies": studies}
    (output_dir / "results.json").write_text(json.dumps(results, indent=2) + "\n")
    plot(studies, output_dir / "bandit_study.png")
    print(f"\nwrote results.json and bandit_study.png to {output_dir}")


if __name__ == "__main__":
    torch.set_num_threads(1)  # the tables are too small for threads to pay
    main(tyro.cli(Args, description=__doc__))
