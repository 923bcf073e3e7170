"""The small comparison's tables and its figure. Every interval is Student's, at 95%, over paired seeds."""

import json
from collections.abc import Iterable
from pathlib import Path
from statistics import mean, stdev
from typing import Any

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.review_world import KL_PRICE

Line = dict[str, Any]
TITLES = {"noisy": "Noisy and biased labels", "clean": "Clean labels", "scarce": "Scarce pairs", "online": "Online"}
AUDIT_FIGURES = (
    "omega",
    "accuracy",
    "surest_accuracy",
    "reliable",
    "dropped",
    "flips_left",
    "auroc",
    "auroc_with_length",
)


def interval(values: Iterable[float]) -> tuple[float, float]:
    """The mean, and half the width of its interval."""
    values = list(values)
    t = torch.linspace(0, 13, 130_001, dtype=torch.double)
    mass = torch.cumulative_trapezoid(torch.distributions.StudentT(len(values) - 1).log_prob(t).exp(), t)
    return mean(values), t[1:][mass >= 0.475][0].item() * stdev(values) / len(values) ** 0.5


def gains(line: Line, base: Line) -> list[float]:
    return [own["J"] - other["J"] for own, other in zip(line["seeds"], base["seeds"], strict=True)]


def gap_closed(line: Line, dpo: Line, ceiling: Line) -> tuple[float, float]:
    """The mean gain on DPO as a share of the ceiling's, with the delta method's interval."""
    gain, gap = gains(line, dpo), gains(ceiling, dpo)
    share = mean(gain) / mean(gap)
    return share, interval(a - share * b for a, b in zip(gain, gap))[1] / abs(mean(gap))


def by_setting(reference: list[Line], table: list[Line]) -> dict[str, list[Line]]:
    """Each setting's lines: the reference, DPO, the others, and for noisy labels the ceiling."""
    groups: dict[str, list[Line]] = {}
    for line in table:
        groups.setdefault(line["setting"], [{"variant": "reference", "flags": {}, "seeds": reference}]).append(line)
    if {"noisy", "clean"} <= groups.keys():
        groups["noisy"].append(groups["clean"][1] | {"variant": "ceiling: DPO on clean labels"})
    return groups


def flag_text(line: Line) -> str:
    flags = [f"{name} {value:g}" for name, value in line["flags"].items() if value not in (0, 1)]
    return ", ".join(flags + (["the audit's terms"] if line.get("audit_knobs") else []))


def markdown(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [header, ["---"] * len(header), *rows])


def tables(reference: list[Line], table: list[Line]) -> str:
    parts = []
    for setting, lines in by_setting(reference, table).items():
        dpo, has_ceiling, rows = lines[1], lines[-1]["variant"].startswith("ceiling"), []
        for line in lines:
            cells = [line["variant"], flag_text(line)]
            cells += [f"{mean(seed[key] for seed in line['seeds']):z.2f}" for key in ("reward", "KL", "length")]
            cells.append("{:z.2f} +- {:.2f}".format(*interval(seed["J"] for seed in line["seeds"])))
            cells.append("" if line is dpo else "{:+z.2f} +- {:.2f}".format(*interval(gains(line, dpo))))
            if has_ceiling:
                is_variant = any(line is other for other in lines[2:-1])
                cells.append("{:z.0%} +- {:.0%}".format(*gap_closed(line, dpo, lines[-1])) if is_variant else "")
            rows.append(cells)
        header = ["Variant", "Flags", "Reward", "KL", "Length", "J", "J minus DPO's"] + ["Gap closed"] * has_ceiling
        parts += [f"**{TITLES[setting]}**", markdown(header, rows)]
    return "\n\n".join([*parts, "**The audits**", audit_table(table)]) + "\n"


def audit_table(table: list[Line]) -> str:
    def cell(values: list[Any]) -> str:
        return "" if None in values or not values else "{:z.3f} +- {:.3f}".format(*interval(map(float, values)))

    audits = {line["setting"]: [s["audit"] for s in line["seeds"]] for line in table if "audit" in line["seeds"][0]}
    rows = [[key, *(cell([seed[key] for seed in seeds]) for seeds in audits.values())] for key in AUDIT_FIGURES]
    dpo = {line["setting"]: line["seeds"] for line in table if line["variant"] == "DPO"}
    rows.append(["trainer_auroc", *(cell([seed.get("trainer_auroc") for seed in dpo[name]]) for name in audits)])
    return markdown(["Figure", *audits], rows)


def draw(axes: Axes, lines: list[Line], colors: dict[str, str]) -> None:
    for line in lines:
        (kl, across), (reward, up) = (interval(seed[key] for seed in line["seeds"]) for key in ("KL", "reward"))
        name = line["variant"]
        style: dict[str, Any] = {"color": colors[name], "marker": "s" if "audit" in name else "o", "elinewidth": 0.8}
        if name == "DPO":  # a ring, since others may fall on the same spot
            style |= {"markersize": 13, "fillstyle": "none"}
        axes.errorbar(kl, reward, up, across, label=name, linestyle="", **style)
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # fitted to the points, and not to the lines below
    for j in range(-1, 5):
        axes.axline((0, j), slope=KL_PRICE, color="0.85", linewidth=0.8, zorder=0)
    axes.set_xlabel("KL from the reference")


def write(reference: list[Line], table: list[Line], folder: Path) -> None:
    (folder / "results.json").write_text(json.dumps({"reference": reference, "table": table}, indent=1))
    (folder / "results.md").write_text(tables(reference, table))
    groups = by_setting(reference, table)
    names = dict.fromkeys(line["variant"] for lines in groups.values() for line in lines)
    colors = {"reference": "0.6", "ceiling: DPO on clean labels": "black"}
    colors |= {name: f"C{i}" for i, name in enumerate(name for name in names if name not in colors)}
    figure = Figure((4 + 2.4 * len(groups), 5), layout="constrained")
    widths = [2 if setting == "noisy" else 1 for setting in groups]
    panels = figure.subplots(1, len(groups), squeeze=False, width_ratios=widths)[0]
    handles: dict[str, Any] = {}
    for axes, (setting, lines) in zip(panels, groups.items()):
        draw(axes, lines, colors)
        axes.set_title(TITLES[setting])
        handles |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels())}
    low, high = min(axes.get_ylim()[0] for axes in panels), max(axes.get_ylim()[1] for axes in panels)
    for axes in panels:
        axes.set_ylim(low, high)
    panels[0].set_ylabel("true reward (along a gray line, J is constant)")
    figure.legend(list(handles.values()), list(handles), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(folder / "results.png", dpi=110)
