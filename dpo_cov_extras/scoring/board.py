"""The leaderboard as a CSV file, as printed text and as a picture."""

import csv
import io
import math
import re
from typing import Any

import numpy as np

from dpo_cov_extras.console import say
from dpo_cov_extras.run.record import MAY_CHANGE

Rows = list[dict[str, Any]]
NO_LABEL = (MAY_CHANGE | {"format_version"}) - {"model", "dataset", "chat_template", "script"}


def with_labels(rows: Rows) -> Rows:
    """Each run's flags become a label, which names those in which the runs differ."""
    runs = [row["flags"] for row in rows if "flags" in row]

    def label(flags: dict[str, Any]) -> str:
        keys = [key for key in flags if key not in NO_LABEL and "sha256" not in key]
        return " ".join(f"{k}={flags[k]}" for k in keys if any(run.get(k, flags[k]) != flags[k] for run in runs))

    return [row | {"flags": label(row["flags"])} if "flags" in row else row for row in rows]


def as_csv(rows: Rows) -> str:
    writer = csv.DictWriter(text := io.StringIO(), list(dict.fromkeys(key for row in rows for key in row)))
    writer.writeheader()
    writer.writerows(row | {"": re.sub(r"^(?=\s*[=+@-])", "'", row[""])} for row in rows)  # a name is no formula
    return text.getvalue()


def show(rows: Rows) -> None:
    def cell(row: dict[str, Any], value: str, key: str) -> str:
        low, high = row[f"{key}_low"], row[f"{key}_high"]
        return "-" if math.isnan(row[value]) else f"{row[value]:.2f} [{low:.2f}, {high:.2f}]"

    width, titles = max(len(row[""]) for row in rows), ("win rate", "length-controlled", "LC minus first model")
    more = "      KL  flags" * any("kl" in row for row in rows)
    say(f"{'':{width}}{''.join(f'{title:>27}' for title in titles)}  length  judged  failed{more}")
    for row in rows:
        controlled = cell(row, "length_controlled_winrate", "lc")
        gap = ("* " if row["lc_diff_low"] * row["lc_diff_high"] > 0 else "") + cell(row, "lc_diff", "lc_diff")
        cells = cell(row, "win_rate", "win_rate"), f"({controlled})" if "," in row["lc_method"] else controlled
        counts = f"{row['avg_length']:8}{row['n_total']:8}{row['n_failed']:8}"
        counts += f"{row['kl']:8.2f}  {row['flags']}" if "kl" in row else ""
        say(f"{row['']:{width}}{cells[0]:>27}{cells[1]:>27}{'' if row is rows[0] else gap:>27}{counts}")
    method = rows[0]["lc_method"].partition(",")[0]
    say(f"95% intervals; * marks a gap, on shared instructions, that leaves out 0. Length control: {method}.")
    if any("," in row["lc_method"] for row in rows):
        say("( ): one side is nearly always the shorter, so a rate at equal length is an extrapolation.")
    say("A score depends on its judge. The public leaderboard's is retired, so new scores do not compare with it.")


def draw(rows: Rows) -> bytes:
    from matplotlib.figure import Figure

    runs, heights = [row for row in rows if "kl" in row], [1.6 + 0.45 * len(rows)]
    heights += [4.2] * bool(runs)
    figure, y = Figure((10, sum(heights)), layout="constrained"), -np.arange(len(rows))
    parts = figure.subfigures(len(heights), 1, squeeze=False, height_ratios=heights)[:, 0]
    rates, lengths = parts[0].subplots(1, 2, sharey=True, width_ratios=[3, 1])
    sure = [math.nan if "," in row["lc_method"] else 1 for row in rows]  # an extrapolation is not drawn
    for label, keys, shown, shift, color in (
        ("raw", ("win_rate", "win_rate_low", "win_rate_high"), 1, 0.14, "gray"),
        ("length-controlled", ("length_controlled_winrate", "lc_low", "lc_high"), sure, -0.14, "C0"),
    ):
        value, low, high = np.array([[row[key] for row in rows] for key in keys]) * shown
        rates.hlines(y + shift, low, high, color)
        rates.plot(value, y + shift, "o", color=color, label=label)
    rates.set_yticks(y, [row[""] for row in rows], parse_math=False)
    rates.set_xlabel("win rate against the baseline (%), with 95% interval")
    rates.grid(axis="x", alpha=0.3)
    lengths.barh(y, [row["avg_length"] for row in rows], 0.5, color="lightgray")
    lengths.set_xlabel("mean length (characters)")
    parts[0].legend(loc="outside upper center", ncols=2, frameon=False)
    if runs:
        draw_runs(parts[1], runs)
    figure.savefig(file := io.BytesIO(), dpi=130, format="png")
    return file.getvalue()


def draw_runs(part: Any, runs: Rows) -> None:
    by_kl, by_length = part.subplots(1, 2, sharey=True)
    for i, run in enumerate(runs):
        style = {"fmt": "os^Dv"[i // 10 % 5], "color": f"C{i % 10}", "elinewidth": 0.8}
        rate, label = run["win_rate"], (run["flags"] or run[""]).replace("$", r"\$")
        bar = [[abs(rate - run["win_rate_low"])], [abs(run["win_rate_high"] - rate)]]
        by_kl.errorbar(run["kl"], rate, bar, 2 * run["kl_standard_error"], **style)
        by_length.errorbar(run["avg_length"], rate, bar, label=label, **style)
    by_kl.set(xlabel="KL from the reference (nats a reply), with 2 standard errors", ylabel="raw win rate (%)")
    by_length.set(xlabel="mean length (characters)")
    widest = max(map(len, by_length.get_legend_handles_labels()[1]), default=0)
    part.legend(loc="outside lower center", ncols=max(100 // (widest + 10), 1), frameon=False)
