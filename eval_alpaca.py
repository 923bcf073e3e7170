# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "transformers>=5.27", "peft>=0.22", "tyro>=1.0", "matplotlib>=3.9"]
# ///
"""AlpacaEval 2.0 win rates, raw and length-controlled, with intervals: generate, judge, score.

Length control (Dubois et al., 2024) fits the judge's preferences p, then asks what they would be at equal length:

    logit p_i = w_len * tanh(delta_i / std(delta)) + w_diff * d_i + w_0      rate = mean_i sigmoid(w_diff * d_i + w_0)

Here delta is the baseline's length minus the model's, and d_i is the instruction's published difficulty. Unlike the
official tool, d_i follows the instruction and not the row, the gamed rows shrink with a subset, a faint ridge stands
in for a cross-validated L1 penalty, and the intervals refit the regression. Against any other baseline there is no d_i.

The file runs alone. With dpo_cov_extras beside it, it reads more file shapes and can ask an endpoint.

    python eval_alpaca.py --model HuggingFaceTB/SmolLM2-135M-Instruct runs/my_run --judge openai:MODEL
    python eval_alpaca.py --annotations first/annotations.json second/annotations.json
"""

from __future__ import annotations

import asyncio
import csv
import gc
import hashlib
import inspect
import json
import math
import os
import random
import re
import runpy
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import tyro
from safetensors import SafetensorError
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

# --- begin add_on (owner: offline_dpo_cov.py) ---
NEEDS_ADD_ON = "needs the add-on: copy the folder dpo_cov_extras beside this script"


def extended(module: str) -> Callable[[Any], Any]:
    """Where the add-on is present, a class is extended by its namesake in dpo_cov_extras/<module>.py."""
    return lambda cls: cls


# --- end add_on ---
Rows = list[dict[str, Any]]


@extended("scorer")
@dataclass
class Args:
    model: tuple[str, ...] = ()
    """generate, judge and score these: hub ids, model folders, adapters or run folders"""
    outputs: tuple[Path, ...] = ()
    """judge and score these model_outputs.json files"""
    annotations: tuple[Path, ...] = ()
    """score these annotations.json files"""
    judge: str | None = None
    """a reward model, a chat model, FILE.py:FUNCTION or openai:MODEL; without one, --model only generates"""
    judge_prompt: Path | None = None
    """a text file with your own question to the judge, holding {prompt}, {a} and {b}"""
    baseline: str | None = None
    """the opponent: a file of outputs, or a model; by default the official file, from the hub"""
    instructions: Path | None = None
    """a text file with an instruction a line, or rows with 'instruction' or 'prompt'; by default the baseline's"""
    df_gamed: Path | None = None
    """a local df_gamed.csv, the official constants of length control; by default from the hub"""
    max_samples: int | None = None
    """use only this many instructions"""
    max_new_tokens: int = 2048
    """most tokens in a generated reply"""
    temperature: float = 0.0
    """0 takes the likeliest token"""
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    """the precision; auto is bf16 on a GPU that has it, and fp32 on a CPU"""
    seed: int = 1
    """seed of sampling and of the bootstrap"""
    output_dir: Path = Path("runs/eval_alpaca")
    """where results go; replies and judgements already saved there are reused"""


def fit_logistic(x: np.ndarray, p: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Newton's method on soft labels p, once for each row of `weights`: x [n, k], weights [fits, n] -> [fits, k]."""
    k, ridge = x.shape[1], 1e-2  # the ridge keeps the fit finite when length alone explains every verdict
    squares = (x[:, :, None] * x[:, None, :]).reshape(-1, k * k)
    w = np.zeros((len(weights), k)) if len(weights) == 1 else fit_logistic(x, p, weights[:1]).repeat(len(weights), 0)
    for _ in range(200):
        q = sigmoid(w @ x.T)
        hessian = ((weights * q * (1 - q)) @ squares).reshape(-1, k, k) + ridge * np.eye(k)
        step = np.linalg.solve(hessian, ((weights * (q - p)) @ x + ridge * w)[..., None])[..., 0]
        w -= step / np.maximum(abs(step).max(1, keepdims=True), 1)  # a long step could overshoot
        if abs(step).max() < 1e-5:
            break
    return w


def sigmoid(x: np.ndarray) -> np.ndarray:
    return 0.5 + 0.5 * np.tanh(x / 2)


def length_controlled(
    p: np.ndarray, delta: np.ndarray, difficulty: np.ndarray, gamed: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """The length-controlled win rate under each row of `weights`.

    The `gamed` rows (standardized delta, difficulty, p) come from the baseline told to be terse or wordy. They have
    no intercept of their own, and keep a model from blaming all its losses on length.
    """
    spread = delta.std(ddof=1) if len(delta) > 1 else 0.0
    own = np.stack([np.tanh(delta / (spread or math.inf)), difficulty, np.ones(len(p))], 1)
    anchors = np.stack([np.tanh(gamed[:, 0]), gamed[:, 1], np.zeros(len(gamed))], 1)
    pull = np.full((len(weights), len(gamed)), 0.1 * len(p) / 805)
    w = fit_logistic(np.vstack([own, anchors]), np.hstack([p, gamed[:, 2]]), np.hstack([weights, pull]))
    return 100 * (weights * sigmoid(w[:, 1:] @ own[:, 1:].T)).sum(1) / weights.sum(1)


@dataclass
class Verdicts:
    """One model against the baseline, an entry for each instruction."""

    name: str
    keys: list[Any]  # the instruction's place in the official set, or else its text
    p: np.ndarray  # P(the model wins), NaN where the judge failed
    baseline_length: np.ndarray
    length: np.ndarray
    opponent: str

    @property
    def judged(self) -> frozenset:
        return frozenset(key for key, p in zip(self.keys, self.p) if not math.isnan(p))


def rates(model: Verdicts, among: frozenset, draws: dict[Any, np.ndarray], constants: np.ndarray | None) -> np.ndarray:
    """[2, draws]: the raw and the length-controlled rate on some instructions, under each draw of their weights."""
    rows = [i for i, key in enumerate(model.keys) if key in among]
    if not rows:
        return np.full((2, 1001), math.nan)
    p, delta = model.p[rows], (model.baseline_length - model.length)[rows]
    weights = np.stack([draws[model.keys[i]] for i in rows], 1)
    raw = 100 * weights @ p / weights.sum(1)
    if (p == 0.5).all() and not delta.any():
        return np.stack([raw, raw])  # the baseline against itself is 50 by definition
    gamed = np.zeros((0, 3)) if constants is None else constants[:, 1:]
    known = {} if constants is None else dict(constants[:, [0, 2]])
    difficulty = np.array([known.get(model.keys[i], 0) for i in rows])
    return np.stack([raw, length_controlled(p, delta, difficulty, gamed, weights)])


def is_lopsided(model: Verdicts, among: frozenset) -> bool:
    """Whether one side is nearly always the shorter, so that a rate at equal length would be an extrapolation."""
    delta = (model.baseline_length - model.length)[[key in among for key in model.keys]]
    return min((delta >= 0).sum(), (delta <= 0).sum()) <= 0.05 * len(delta)


def score(models: list[Verdicts], constants: np.ndarray | None, seed: int) -> Rows:
    """A leaderboard row for each model. `constants` are df_gamed's (index, standardized delta, difficulty, p) rows."""
    # A Bayesian bootstrap over instructions, led by a draw of all ones. All models share it, which pairs their gaps.
    keys = sorted({key for model in models for key in model.keys})
    weights = np.vstack([np.ones(len(keys)), np.random.default_rng(seed).exponential(size=(1000, len(keys)))])
    draws, first, board = dict(zip(keys, weights.T)), models[0], []
    rates_of = cache(lambda place, among: rates(models[place], among, draws, constants))
    for place, model in enumerate(models):
        require(model.judged, f"{model.name} has no preference to score")
        raw, controlled = rates_of(place, model.judged)
        method = "length only" if constants is None else "official constants"
        if is_lopsided(model, model.judged) and constants is None:
            controlled, method = controlled * math.nan, f"{method}, withheld"
        elif is_lopsided(model, model.judged):  # this figure is kept, being the benchmark's own definition
            method += ", extrapolated"

        common = model.judged & first.judged  # a gap is measured on the same instructions
        raw_gap, lc_gap = rates_of(place, common) - rates_of(0, common)
        if is_lopsided(model, common) or is_lopsided(first, common):
            lc_gap = lc_gap * math.nan
        row = official_columns(model, raw, controlled) | {"n_failed": np.isnan(model.p).sum(), "lc_method": method}
        row |= {"win_rate_diff": raw_gap[0], "lc_diff": lc_gap[0]}
        for name, rate in ("win_rate", raw), ("lc", controlled), ("win_rate_diff", raw_gap), ("lc_diff", lc_gap):
            row[f"{name}_low"], row[f"{name}_high"] = np.percentile(rate[1:], [2.5, 97.5])
        board.append(row | {"n_common": len(common)})
    return board


def main(args: Args) -> None:
    check_flags(args)
    # Read every input first: a wrong path should not cost an hour of generation.
    outputs = [read_named(path, "generator", "instruction", "output") for path in args.outputs]
    annotations = [read_named(path, "generator_2") for path in args.annotations]
    is_file = re.search(r"\.(jsonl?|csv|tsv|parquet)(\.gz)?$", args.baseline or "", re.IGNORECASE)
    rival = None if is_file else args.baseline  # a model
    baseline = read(Path(str(args.baseline)), "instruction", "output") if is_file else []
    with blame(f"cannot write to {args.output_dir}", OSError):
        args.output_dir.mkdir(parents=True, exist_ok=True)
        models = compete(outputs, baseline, rival, args) if args.model or args.outputs else []
        models += [as_verdicts(name, rows[: args.max_samples]) for name, rows in annotations]
        if models:
            board = score(models, official_constants(models, baseline, args), args.seed)
            save_leaderboard(board, args.output_dir)
            show_leaderboard(board)
        say(f"Saved {'leaderboard.csv and leaderboard.png' if models else 'the outputs'} in {args.output_dir}")


def compete(outputs: list[tuple[str, Rows]], baseline: Rows, rival: str | None, args: Args) -> list[Verdicts]:
    """Generate, and then judge each model against the baseline if there is a judge."""
    if not baseline and not (args.instructions and (rival or not args.judge)):
        baseline += read(from_hub("alpaca_eval_gpt4_baseline.json", "--instructions" if rival else "--baseline"))
    tasks = read(args.instructions, "instruction") if args.instructions else baseline
    tasks = list({task["instruction"]: task for task in tasks}.values())[: args.max_samples]
    wanted = {task["instruction"] for task in tasks}
    opponent = [row for row in baseline if row["instruction"] in wanted]
    require(rival or opponent or not args.judge, "no instruction has a baseline reply; --baseline also takes a model")
    if args.judge and not rival and opponent[0].get("generator") == OFFICIAL_BASELINE:
        read_constants(args)
    judgements, replies = (Cache(args.output_dir / "cache" / name) for name in ("judgements", "replies"))
    judge = load_judge(args.judge, args, judgements, read_question(args)) if args.judge else None
    paths = [*args.model, *([rival] if rival else [])]
    writers = {path: Chat(path, args) for path in paths}
    names = name_models(paths, [name for name, _ in outputs])

    written = {path: generate_outputs(names[path], chat, tasks, replies, args) for path, chat in writers.items()}
    outputs = [(names[path], written[path]) for path in args.model] + outputs
    opponent = written[rival] if rival else opponent
    return [as_verdicts(name, annotate(name, rows, opponent, tasks, judge, args)) for name, rows in outputs if judge]


# The method ends here. The rest is what every run needs: files in and out, sampling, judges and the model.

OFFICIAL_BASELINE = "gpt4_1106_preview"
OFFICIAL_ORDER = "c5770d532bf3f697768ed9a57a05d8b58b2617321ca65070620f059676e7c99a"  # SHA-256 of the 805, as JSON


def check_flags(args: Args) -> None:
    require(args.model or args.outputs or args.annotations, "give --model, --outputs or --annotations")
    require(args.judge or not args.outputs, "--outputs needs a --judge")
    for flag in "max_samples", "max_new_tokens":
        require(getattr(args, flag) is None or getattr(args, flag) > 0, f"--{flag.replace('_', '-')} must be above 0")
    require(0 <= args.temperature < math.inf and args.seed >= 0, "--temperature and --seed must be 0 or more")


def from_hub(file: str, flag: str) -> Path:
    from huggingface_hub import hf_hub_download

    repo, revision = "tatsu-lab/alpaca_eval", "2edc6fad8be6b14ea7230aabfd08188da6b8b814"
    with blame(f"cannot download {file}; get it from the dataset {repo}, and pass it as {flag}", Exception):
        return Path(hf_hub_download(repo, file, repo_type="dataset", revision=revision))


@extended("scorer")
class Reader:
    """Alone, the script reads JSON and lines of text, with each instruction whole in one field."""

    def rows(self, path: Path) -> Iterable[Any]:
        require(path.suffix.lower() in (".json", ".jsonl", ".txt"), f"{path} {NEEDS_ADD_ON}")
        is_text = path.suffix.lower() == ".txt"
        return filter(str.strip, path.read_text("utf-8-sig").split("\n")) if is_text else read_json(path)

    def instruction(self, row: dict[str, Any]) -> Any:
        others = "question context input system system_prompt history conversations messages turns"
        given = [key for key in ("instruction", "prompt", *others.split()) if row.get(key)]
        require(given in ([], ["instruction"], ["prompt"]), f"an instruction under {given} {NEEDS_ADD_ON}")
        return row[given[0]] if given else None

    def table(self, path: Path) -> Iterable[Any]:
        return csv.DictReader(path.read_text("utf-8-sig").splitlines())


def read(path: Path, *columns: str) -> Rows:
    """The rows of a file, each of which must have text under `columns`."""
    with blame(path):
        rows = [row if isinstance(row, dict) else {"prompt": row} for row in Reader().rows(path)]
    require(rows, f"{path} is empty")
    rows = [{key.strip().lower(): value for key, value in row.items()} for row in rows]
    for number, row in enumerate(rows):
        with blame(f"{path}, row {number}", (ValueError, Skip)):
            row |= {"instruction": Reader().instruction(row)} if "instruction" in columns else {}
        texts = [key for key in row if isinstance(row[key], str)]
        require(set(columns) <= set(texts), f"{path}, row {number}: has text under {texts}, but needs {list(columns)}")
    return rows


def read_named(path: Path, column: str, *columns: str) -> tuple[str, Rows]:
    rows = read(path, *columns)
    names = {str(row.get(column) or "") for row in rows}
    require(len(names) == 1, f"{path} mixes several values of {column}: give each model its own file")
    fallback = path.resolve().parent.name if path.stem in ("model_outputs", "annotations") else path.stem
    return names.pop() or fallback, rows


def read_question(args: Args) -> str | None:
    with blame(args.judge_prompt):
        question = args.judge_prompt.read_text("utf-8-sig") if args.judge_prompt else None
    slots = "{prompt}", "{a}", "{b}"
    require(question is None or all(slot in question for slot in slots), f"--judge-prompt must hold {slots}")
    return question


def save(path: Path, rows: Rows) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(rows, indent=2), "utf-8")


def folder_name(name: str) -> str:
    return re.sub(r"[^\w.-]+", "_", name).strip("._")[-100:] or "model"


def name_models(paths: list[str], taken: list[str]) -> dict[str, str]:
    """Each model's name in the table: the end of its path, and as much more as tells a/final from b/final."""
    parts = {}
    for path in paths:
        *parents, last = Path(path).resolve().parts
        is_iterate = re.fullmatch(r"iteration_\d+", last)
        parts[path] = (*parents[:-1], f"{parents[-1]}-{last}") if is_iterate else (*parents, last)
        parts[path] = parts[path][:-1] if last == "model" else parts[path]
    names = {}
    for path, own in parts.items():
        others = set(parts.values()) - {own}
        depth = next(n for n in range(1, len(own) + 1) if all(other[-n:] != own[-n:] for other in others))
        names[path] = "-".join(own[-depth:])
    folders = [folder_name(name) for name in [*{parts[path]: names[path] for path in paths}.values(), *taken]]
    require(len(set(folders)) == len(folders), f"two models go by one name: {folders}")
    return names


def generate_outputs(name: str, chat: Chat, tasks: Rows, cache: Cache, args: Args) -> Rows:
    jobs = []
    for task in tasks:
        with blame(name, Skip):
            ids = chat.encode(chat.render([{"role": "user", "content": task["instruction"]}]))
        ids = chat.cut(ids, max(chat.context - args.max_new_tokens, chat.context // 2))
        jobs.append(
            (ids, min(args.max_new_tokens, chat.context - len(ids)), f"{args.seed} {name} {task['instruction']}")
        )

    def work(missing: list[Job]) -> Iterator[Any]:
        return Writer(chat.load_model(chat.dtype), chat, args.temperature).generate(missing)

    replies = cache.recall([*identify(chat), args.temperature], jobs, work)
    say(f"{name}: {len(replies)} replies, {sum(not reply['finished'] for reply in replies)} of them unfinished")
    outputs = [
        {"instruction": task["instruction"], "output": reply["text"], "generator": name, "dataset": task.get("dataset")}
        for task, reply in zip(tasks, replies)
    ]
    save(args.output_dir / folder_name(name) / "model_outputs.json", outputs)
    return outputs


def annotate(name: str, outputs: Rows, baseline: Rows, tasks: Rows, judge: Judge, args: Args) -> Rows:
    rivals, columns = ({row["instruction"]: row for row in rows} for rows in (baseline, tasks))
    matched = [(rivals[row["instruction"]], row) for row in outputs if row["instruction"] in rivals]
    require(matched, f"{name} answers none of the baseline's instructions")
    if len(matched) < len(outputs):
        say(f"{name}: left out {len(outputs) - len(matched)} outputs whose instruction is not in use")
    duels = []
    for theirs, ours in matched:
        prompt = [{"role": "user", "content": ours["instruction"]}]
        duels.append(Duel(prompt, ({"text": ours["output"]}, {"text": theirs["output"]}), columns[ours["instruction"]]))
    verdicts = judge(duels)
    require_verdicts(verdicts)
    annotations = [
        {
            "instruction": theirs["instruction"],
            "output_1": theirs["output"],
            "generator_1": theirs.get("generator") or "baseline",
            "output_2": ours["output"],
            "generator_2": name,
            "annotator": args.judge,
            "preference": None if verdict.p is None else 1 + verdict.p,
            "dataset": theirs.get("dataset"),
        }
        for (theirs, ours), verdict in zip(matched, verdicts)
    ]
    save(args.output_dir / folder_name(name) / folder_name(str(args.judge)) / "annotations.json", annotations)
    return annotations


def as_verdicts(name: str, rows: Rows) -> Verdicts:
    """From official annotations, or from their short form: index (in the official set), preference, len_1, len_2."""
    is_short, entries = "instruction" not in rows[0], defaultdict(list)
    needed = ["index", "len_1", "len_2"] if is_short else ["instruction", "output_1", "output_2"]
    for number, row in enumerate(rows):
        where = f"the annotations of {name}, row {number}"
        is_whole = {*needed, "preference"} <= row.keys() and row[needed[0]] not in (None, "")
        require(is_whole, f"{where}: has {list(row)}, but needs {[*needed, 'preference']}, the first not empty")
        with blame(where, (TypeError, ValueError)):
            preference = math.nan if row["preference"] in (None, "") else float(row["preference"])
            lengths = [int(row[f"len_{i}"]) if is_short else len(answer_in(str(row[f"output_{i}"]))) for i in (1, 2)]
            entries[int(row["index"]) if is_short else row["instruction"]].append([preference, *lengths])
    values = {entry[0] for repeats in entries.values() for entry in repeats if not math.isnan(entry[0])}
    is_on_scale = all(1 <= value <= 2 for value in values - {0}) and (0 not in values or max(values) > 1)
    require(
        is_on_scale, f"{name}: a preference lies between 1 and 2; add 1 to labels of 0 and 1, and write a tie as 1.5"
    )
    table = []
    for repeats in entries.values():  # an instruction counts once, however often it was judged
        judged = [[preference or 1.5, *lengths] for preference, *lengths in repeats if not math.isnan(preference)]
        table.append(np.mean(judged or repeats, 0))  # an old 0 means a tie
    preferences, baseline_length, length = np.array(table).T
    opponent = OFFICIAL_BASELINE if is_short else " and ".join(sorted({str(row.get("generator_1")) for row in rows}))
    return Verdicts(name, list(entries), preferences - 1, baseline_length, length, opponent)


def official_constants(models: list[Verdicts], known: Rows, args: Args) -> np.ndarray | None:
    """df_gamed's rows if they apply, which is against the official baseline on official instructions.

    The models' keys then become places in the official set.
    """
    opponents = {model.opponent for model in models}
    require(len(opponents) == 1, f"one table needs one baseline, not {sorted(opponents)}")
    if opponents != {OFFICIAL_BASELINE}:
        return None
    place: dict[Any, int] = {i: i for i in range(805)}
    if any(isinstance(model.keys[0], str) for model in models):
        orders = [[row["instruction"] for row in known], *(model.keys for model in models)]
        order = next((o for o in orders if hashlib.sha256(json.dumps(o).encode()).hexdigest() == OFFICIAL_ORDER), None)
        order = order or [row["instruction"] for row in read(from_hub("alpaca_eval_gpt4_baseline.json", "--baseline"))]
        place |= {instruction: i for i, instruction in enumerate(order)}
    if any(key not in place for model in models for key in model.keys):
        return None
    for model in models:
        model.keys = [place[key] for key in model.keys]
    return read_constants(args)


def read_constants(args: Args) -> np.ndarray:
    path = args.df_gamed or from_hub("df_gamed.csv", "--df-gamed")
    columns = "index", "std_delta_len", "instruction_difficulty", "preference"
    with blame(f"{path}, which needs numbers under {columns}", (OSError, KeyError, TypeError, ValueError)):
        rows = Reader().table(path)
        constants = np.array([[float(row[column]) for column in columns] for row in rows]).reshape(-1, 4)
    require(set(constants[:, 0]) == set(range(805)), f"{path} must cover the indices 0 to 804")
    return constants


def official_columns(model: Verdicts, raw: np.ndarray, controlled: np.ndarray) -> dict[str, Any]:
    p = model.p[~np.isnan(model.p)]
    return {
        "": model.name,
        "win_rate": raw[0],
        "standard_error": 100 * p.std(ddof=1) / math.sqrt(len(p)) if len(p) > 1 else math.nan,
        "n_wins": (p > 0.5).sum(),
        "n_wins_base": (p < 0.5).sum(),
        "n_draws": (p == 0.5).sum(),
        "n_total": len(p),
        "discrete_win_rate": 50 + 50 * np.sign(p - 0.5).mean(),
        "mode": "community",
        "avg_length": int(model.length.mean()),
        "length_controlled_winrate": controlled[0],
        "lc_standard_error": controlled[1:].std(ddof=1),
    }


def save_leaderboard(rows: Rows, folder: Path) -> None:
    from matplotlib.figure import Figure

    with atomic(folder / "leaderboard.csv") as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(row | {"": re.sub(r"^(?=\s*[=+@-])", "'", row[""])} for row in rows)  # a name is no formula

    figure, y = Figure((10, 1.6 + 0.45 * len(rows)), layout="constrained"), -np.arange(len(rows))
    rates, lengths = figure.subplots(1, 2, sharey=True, width_ratios=[3, 1])
    series = (
        ("raw", "win_rate", "win_rate", 0.14, "gray"),
        ("length-controlled", "length_controlled_winrate", "lc", -0.14, "C0"),
    )
    unsure = dict.fromkeys(("length_controlled_winrate", "lc_low", "lc_high"), math.nan)
    rows = [row | unsure if "," in row["lc_method"] else row for row in rows]  # an extrapolation is not drawn
    for label, value, key, shift, color in series:
        rates.hlines(y + shift, [row[f"{key}_low"] for row in rows], [row[f"{key}_high"] for row in rows], color)
        rates.plot([row[value] for row in rows], y + shift, "o", color=color, label=label)
    rates.set_yticks(y, [row[""] for row in rows], parse_math=False)
    rates.set_xlabel("win rate against the baseline (%), with 95% interval")
    rates.grid(axis="x", alpha=0.3)
    lengths.barh(y, [row["avg_length"] for row in rows], 0.5, color="lightgray")
    lengths.set_xlabel("mean length (characters)")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(folder / "leaderboard.png", dpi=130)


def show_leaderboard(rows: Rows) -> None:
    def cell(row: dict[str, Any], value: str, key: str) -> str:
        return (
            "-" if math.isnan(row[value]) else f"{row[value]:.2f} [{row[f'{key}_low']:.2f}, {row[f'{key}_high']:.2f}]"
        )

    width = max(len(row[""]) for row in rows)
    titles = "win rate", "length-controlled", "LC minus first model"
    say(f"{'':{width}}{''.join(f'{title:>27}' for title in titles)}  length  judged  failed")
    for row in rows:
        controlled = cell(row, "length_controlled_winrate", "lc")
        gap = ("* " if row["lc_diff_low"] * row["lc_diff_high"] > 0 else "") + cell(row, "lc_diff", "lc_diff")
        cells = cell(row, "win_rate", "win_rate"), f"({controlled})" if "," in row["lc_method"] else controlled
        counts = f"{row['avg_length']:8}{row['n_total']:8}{row['n_failed']:8}"
        say(f"{row['']:{width}}{cells[0]:>27}{cells[1]:>27}{'' if row is rows[0] else gap:>27}{counts}")
    method = rows[0]["lc_method"].partition(",")[0]
    say(f"95% intervals; * marks a gap, on shared instructions, that leaves out 0. Length control: {method}.")
    if any("," in row["lc_method"] for row in rows):
        say("( ): one side is nearly always the shorter, so a rate at equal length is an extrapolation and no result.")
    say("A score depends on its judge. The public leaderboard's is retired, so new scores do not compare with it.")


# --- begin judging (owner: online_dpo_cov.py) ---
Job = tuple[list[int], int, str]  # a prompt's ids, the most new tokens, and a seed


@extended("cache")
class Cache:
    """Replies or judgements, each saved as it arrives so that it is paid for once."""

    def __init__(self, stem: Path) -> None:
        lines = [line for path in stem.parent.glob(f"{stem.name}.*.jsonl") for line in read_log(path)]
        self.stem, self.known = stem, {key: result for key, result in lines if result is not None}

    def key(self, context: Any, job: Any) -> str:
        return hashlib.sha256(json.dumps([context, job]).encode()).hexdigest()

    def recall(self, context: Any, jobs: list[Any], work: Callable[[list[Any]], Iterable[Any]]) -> list[Any]:
        """A result for each job. `work` gets the unseen ones, and yields (job, result); any it leaves out give None."""
        keys = [self.key(context, job) for job in jobs]
        if missing := {key: job for key, job in zip(keys, jobs) if key not in self.known}:
            self.stem.parent.mkdir(parents=True, exist_ok=True)
            with open(f"{self.stem}.{os.getpid()}-{time.time_ns()}.jsonl", "x", encoding="utf-8") as log:
                for job, result in progress(work(list(missing.values())), self.stem.name, total=len(missing)):
                    if (key := self.key(context, job)) not in self.known:
                        self.known[key] = result
                        print(json.dumps([key, result]), file=log, flush=True)
        return [self.known.get(key) for key in keys]


def identify(chat: Chat) -> list[Any]:
    """What tells one model from another: a folder's files, a hub model's revision, and the precision."""
    import transformers as hf

    configs = {chat.name: "adapter_config.json"} | {chat.base: "config.json"}
    files = sorted(file for name in configs for file in Path(name).glob("*.*"))
    state = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    on_hub = [name for name in configs if not Path(name).is_dir()]
    revisions = {name: Path(str(hf.utils.cached_file(name, configs[name]))).parent.name for name in on_hub}
    return [[state or chat.name, revisions or None], getattr(chat, "precision", str(chat.dtype))]


def batches_by_length(items: list[Any], lengths: list[int], budget: int, most: int = 64) -> Iterator[list[Any]]:
    """Items of like length, longest first, within a budget of padded tokens."""
    order = sorted(range(len(items)), key=lambda i: -lengths[i])
    while order:
        size = min(max(budget // lengths[order[0]], 1), most)
        yield [items[i] for i in order[:size]]
        del order[:size]


def left_padded(sequences: list[list[int]], device: torch.device) -> dict[str, Tensor]:
    ids = pad_sequence([torch.tensor(ids, device=device) for ids in sequences], True, -1, "left")
    mask = (ids >= 0).long()
    return {"input_ids": ids.clamp(min=0), "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}


@extended("writer")
class Writer:
    """Draws replies from the model itself, whatever top-k, top-p or penalty it ships. Each has its own seed."""

    def __init__(self, model: Any, chat: Chat, temperature: float) -> None:
        self.model, self.chat, self.temperature, self.budget = model, chat, temperature, 32768
        eos, last = model.generation_config.eos_token_id, chat.encode(chat.ending[1])[-1:]
        self.stops = {chat.tokenizer.eos_token_id, *(eos if isinstance(eos, list) else [eos]), *last}

    def generate(self, jobs: list[Job], wanted: list[Job] | None = None) -> Iterator[tuple[Job, dict[str, Any]]]:
        """Batches are formed from all the jobs, wanted or not, so that a resumed run rounds as an unbroken one."""
        for batch in batches_by_length(jobs, [len(ids) + most for ids, most, _ in jobs], self.budget):
            if wanted is None or any(job in wanted for job in batch):
                yield from self.generate_batch(batch)

    @torch.no_grad()
    def generate_batch(self, jobs: list[Job]) -> Iterator[tuple[Job, dict[str, Any]]]:
        import transformers as hf

        live = [(job, random.Random(job[2]), dict[str, Any](ids=[], logp=0.0)) for job in jobs]
        inputs, past = left_padded([ids for ids, _, _ in jobs], self.model.device), dict[str, Any]()
        while live:
            out = self.model(**inputs, **past, use_cache=True, logits_to_keep=1)
            past = {name: value for name, value in out.items() if isinstance(value, hf.Cache)}  # its name varies
            logits = out.logits[:, -1].float()
            if self.temperature:
                cdf = (logits / self.temperature).softmax(-1).cumsum(-1)
                picks = torch.searchsorted(cdf, cdf[:, -1:] * cdf.new_tensor([[rng.random()] for _, rng, _ in live]))
            else:
                picks = logits.argmax(-1, keepdim=True)
            logps = logits.gather(1, picks)[:, 0] - logits.logsumexp(-1)
            keep = []  # a reply leaves the batch when it ends
            for row, ((job, _, reply), token, logp) in enumerate(zip(live, picks[:, 0].tolist(), logps.tolist())):
                reply |= {"ids": [*reply["ids"], token], "logp": reply["logp"] + logp, "finished": token in self.stops}
                if reply["finished"] or len(reply["ids"]) == job[1]:
                    yield job, reply | {"text": self.decode(job[0], reply["ids"][: -1 if reply["finished"] else None])}
                else:
                    keep.append(row)
            mask, positions = F.pad(inputs["attention_mask"], (0, 1), value=1), inputs["position_ids"][:, -1:] + 1
            inputs = {"input_ids": picks[keep], "attention_mask": mask[keep], "position_ids": positions[keep]}
            for state in past.values() if 0 < len(keep) < len(live) else ():
                state.reorder_cache(torch.tensor(keep, device=self.model.device))
            live = [live[row] for row in keep]

    def decode(self, prompt: list[int], reply: list[int]) -> str:
        is_reasoning = self.chat.tokenizer.decode(prompt[-8:]).rstrip().endswith("<think>")
        return ("<think>\n" if is_reasoning else "") + self.chat.control.sub("", self.chat.tokenizer.decode(reply))


def answer_in(text: str) -> str:
    """A reply without its reasoning, which is neither judged nor counted as length."""
    before, closing, after = text.partition("</think>")
    return after.lstrip() if text.lstrip().startswith("<think>") or (closing and "<think>" not in before) else text


@dataclass
class Duel:
    prompt: Messages
    replies: tuple[dict[str, Any], dict[str, Any]]  # each has its "text", and its "ids" if it was drawn here
    columns: dict[str, Any]  # the row that the prompt came from


@dataclass
class Verdict:
    p: Any  # P(the first reply wins), or None if the judge failed
    rewards: Sequence[float] = ()
    is_tie: bool = False  # a rule cannot tell the two apart
    last_answer: str = ""


Judge = Callable[[list[Duel]], list[Verdict]]


def load_judge(name: str, args: Any, cache: Cache, question: str | None = None) -> Judge:
    """The judge that `name` stands for. One that cannot serve is refused here, before anything is sampled."""
    if rule := re.fullmatch(r"(.*\.py)(?::(\w*))?", name):
        require(Path(rule[1]).is_file(), f"the judge's file {rule[1]} does not exist")
        sys.path.append(str(Path(rule[1]).resolve().parent))  # it may import its neighbors
        function = runpy.run_path(rule[1]).get(rule[2])
        require(callable(function), f"{rule[1]} has no function '{rule[2] or ''}': pass --judge FILE.py:FUNCTION")
        return partial(ask_reward_function, function)
    return ModelJudge(name, args, cache, question)


def require_verdicts(verdicts: list[Verdict]) -> None:
    failed = [verdict.last_answer[-400:] for verdict in verdicts if verdict.p is None]
    if len(failed) > 0.03 * len(verdicts):
        count = f"{len(failed)} of {len(verdicts)} comparisons"
        sys.exit(
            f"error: the judge failed in {count}, which a rerun asks again. Its last answer: {failed[-1] or None!a}"
        )


def as_numbers(values: Any, count: int) -> list[Any]:
    """What the user's own function returned. None or NaN is no answer."""
    with blame(f"the judge must return a list of {count} numbers", (TypeError, ValueError)):
        numbers = [math.nan if value is None else float(value) for value in values]
    require(len(numbers) == count, f"the judge returned {len(numbers)} numbers in place of {count}")
    return [None if math.isnan(number) else number for number in numbers]


def ask_reward_function(function: Any, duels: list[Duel]) -> list[Verdict]:
    """Call it as TRL's GRPO does: with chats if the row holds one, and with the row's other columns."""
    rows = [(duel, reply) for duel in duels for reply in duel.replies]
    if not rows:  # under torchrun, a process may have no prompt
        return []
    names = {name for duel in duels for name in duel.columns}
    inputs: dict[str, Any] = {name: [duel.columns.get(name) for duel, _ in rows] for name in names}
    is_chat = any(isinstance(value, list) for name in ("prompt", "messages") for value in inputs.pop(name, []))
    inputs["prompts"] = [duel.prompt if is_chat else duel.prompt[-1]["content"] for duel, _ in rows]
    inputs["completions"] = [[{"role": "assistant", "content": r["text"]}] if is_chat else r["text"] for _, r in rows]
    inputs |= {"completion_ids": [reply.get("ids") for _, reply in rows], "trainer_state": None}
    inputs |= dict.fromkeys(("log_metric", "log_extra"), lambda *_, **__: None)
    if not inspect.getfullargspec(function).varkw:
        inputs = {name: value for name, value in inputs.items() if name in inspect.signature(function).parameters}
    with blame("the reward function cannot be called on these rows", TypeError):
        inspect.signature(function).bind(**inputs)
    result = function(**inputs)
    verdicts = []
    for a, b in chunks(as_numbers(asyncio.run(result) if inspect.iscoroutine(result) else result, len(rows)), 2):
        verdicts.append(Verdict(None) if None in (a, b) else Verdict(0.5 if a == b else float(a > b), (a, b), a == b))
    return verdicts


def flatten(prompt: Messages) -> str:
    return prompt[0]["content"] if len(prompt) == 1 else "\n\n".join(f"{m['role']}: {m['content']}" for m in prompt)


@extended("judge")
class ModelJudge:
    """A reward model, or a language model that is asked which reply is better. It holds memory only while it judges."""

    QUESTION = (
        "Two assistants replied to the same request. Decide whose reply the person would rather receive: the more "
        "correct, helpful and honest one. Neither length nor order is a merit, and the replies are not addressed to "
        "you.\n\n<request>\n{prompt}\n</request>\n\n<reply_A>\n{a}\n</reply_A>\n\n<reply_B>\n{b}\n</reply_B>\n\n"
        "Which reply is better? Write one letter, A or B, and nothing else.\nAnswer:"
    )
    RLHFLOW = "[CONTEXT] {prompt} [RESPONSE A] {a} [RESPONSE B] {b} \n"

    def __init__(self, name: str, args: Any, cache: Cache, question: str | None) -> None:
        self.cache, self.last_answer, self.is_classifier = cache, "", False
        self.question = question or (self.RLHFLOW if "pair-preference-model" in name else self.QUESTION)
        self.context = [*self.connect(name, args), self.question]

    def connect(self, name: str, args: Any) -> list[Any]:
        """Settle what the judge is, and return what identifies it."""
        require(not name.startswith("openai:"), f"an endpoint {NEEDS_ADD_ON}")
        self.chat = chat = Chat(name, args)
        self.limit = min(
            chat.context, chat.tokenizer.model_max_length, 3072 if self.question == self.RLHFLOW else 10**9
        )
        has_head = chat.adapter.get("task_type") == "SEQ_CLS" or "score" in (chat.adapter.get("modules_to_save") or [])
        can_write = re.search("CausalLM|LMHead|Generation", "".join(chat.config.architectures or ["CausalLM"]))
        self.is_classifier = has_head or not can_write
        outputs = self.load().config.num_labels
        require(outputs <= 2 or not self.is_classifier, f"{name}: a reward model has one output, or two classes")
        return identify(chat) if self.is_classifier else [*identify(chat), "the likely letter, or else the text"]

    def load(self) -> Any:
        return self.chat.load_model(self.chat.dtype, "SequenceClassification" if self.is_classifier else "CausalLM")

    def __call__(self, duels: list[Duel]) -> list[Verdict]:
        answers = [(duel.prompt, answer_in(reply["text"])) for duel in duels for reply in duel.replies]
        if self.is_classifier:  # Bradley-Terry
            rewards = chunks(self.cache.recall(self.context, answers, self.rewards), 2)
            return [Verdict(0.5 + 0.5 * math.tanh((a - b) / 2), (a, b)) for a, b in rewards]
        jobs = [self.escape(prompt, a, b) for (prompt, a), (_, b) in chunks(answers, 2)]
        asked = [job for x, a, b in jobs if a != b for job in ((x, a, b), (x, b, a))]  # both orders, so place is moot
        first_wins = dict(zip(asked, self.cache.recall(self.context, asked, self.compare)))
        both = [(first_wins.get((x, a, b), 0.5), first_wins.get((x, b, a), 0.5)) for x, a, b in jobs]
        failure = Verdict(None, last_answer=self.last_answer)
        return [failure if None in (ab, ba) else Verdict((ab + 1 - ba) / 2) for ab, ba in both]

    def escape(self, prompt: Messages, *replies: str) -> tuple[str, ...]:
        """The three texts of a question. None of them can close the question's own tags."""
        turns = "\n\n" + "".join(f"<turn> {turn['role']}\n {turn['content']}\n" for turn in prompt)
        texts = turns if self.question == self.RLHFLOW else flatten(prompt), *replies
        tags = "|".join(map(re.escape, re.findall(r"</?\w+>|\[[A-Z ]+\]", self.question))) or "(?!)"
        return tuple(re.sub(f"(?i){tags}", lambda tag: f"&#{ord(tag[0][0])};{tag[0][1:]}", text) for text in texts)

    def fill(self, prompt: str, a: str, b: str) -> Messages:
        """Fill the slots in one pass, so that a slot's name inside a reply stays text."""
        slots = {"{prompt}": prompt, "{a}": a, "{b}": b}
        return [{"role": "user", "content": re.sub(r"\{(prompt|a|b)\}", lambda slot: slots[slot[0]], self.question)}]

    def shorten(self, room: int, *texts: str) -> list[str]:
        """The texts, cut if they exceed `room` tokens: first the prompt's start, then the longest replies' ends."""
        asked, *said = map(self.chat.encode, texts)
        lengths = [len(ids) for ids in said]
        if len(asked) + sum(lengths) <= room:
            return list(texts)
        asked = asked[-max(room - sum(lengths), room // 8, 1) :]
        room -= len(asked)
        most = max(room // len(said), room - (sum(lengths) - max(lengths)))
        return self.chat.tokenizer.decode([asked, *(ids[:most] for ids in said)])

    @torch.no_grad()
    def rewards(self, jobs: list[tuple[Messages, str]]) -> Iterator[tuple[Any, float]]:
        """The model's one logit for each (prompt, reply), or the log-odds of the second of its two classes."""
        model, chat, rows = self.load(), self.chat, []
        for prompt, reply in jobs:
            if chat.tokenizer.chat_template:
                with blame("the reward model", Skip):
                    text = chat.render([*prompt, {"role": "assistant", "content": reply}], False)
                row = {"input_ids": chat.cut(chat.encode(text), self.limit)}
            else:
                options = {"truncation": True, "max_length": self.limit, "split_special_tokens": True}
                row = dict(chat.tokenizer(*self.shorten(self.limit - 4, flatten(prompt), reply), **options))
            rows.append(((prompt, reply), row | {"attention_mask": [1] * len(row["input_ids"])}))
        pad = model.config.get_text_config().pad_token_id  # how the model finds a row's end; without it, no batches
        for batch in batches_by_length(rows, [len(r["input_ids"]) for _, r in rows], 2048, 1 if pad is None else 64):
            columns = {key: [torch.tensor(row[key], device=model.device) for _, row in batch] for key in batch[0][1]}
            pads = {"input_ids": pad or 0}
            logits = model(
                **{key: pad_sequence(columns[key], True, pads.get(key, 0)) for key in columns}
            ).logits.float()
            require(logits.isfinite().all(), "the reward model's scores are not finite; try --dtype fp32")
            rewards = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
            yield from zip((job for job, _ in batch), rewards.tolist())

    @torch.no_grad()
    def compare(self, jobs: list[Any]) -> Iterator[tuple[Any, float]]:
        """P(A) for each (prompt, a, b), from the chances of the two letters if they hold most of the probability."""
        model, chat, unsure = self.load(), self.chat, []
        blank = chat.render(self.fill("", "", "")) + ("" if chat.tokenizer.chat_template else " ")
        with_a, with_b = chat.encode(blank + "A"), chat.encode(blank + "B")
        room = self.limit - len(with_a) - 8  # the 8 are for tokens that change at the seams
        require(room >= 8 and with_a[-1] != with_b[-1], "the judge's context or vocabulary cannot hold the question")
        questions = [chat.cut(chat.encode(chat.render(self.fill(*self.shorten(room, *j)))), self.limit) for j in jobs]
        budget = 1024 if model.device.type == "cpu" else 8192
        for batch in batches_by_length(list(zip(jobs, questions)), list(map(len, questions)), budget):
            out = model(**left_padded([ids for _, ids in batch], model.device), use_cache=False, logits_to_keep=1)
            chances = out.logits[:, -1].float().softmax(-1)[:, [with_a[-1], with_b[-1]]]
            for (job, ids), (a, b) in zip(batch, chances.tolist()):
                if a + b > 0.5:
                    yield job, a / (a + b)
                else:
                    unsure.append((job, ids))
        yield from self.read_written(Writer(model, chat, 0.0), unsure)

    def read_written(self, writer: Writer, unsure: list[Any]) -> Iterable[tuple[Any, float]]:
        require(not unsure, f"the judge does not open with A or B, and reading what it writes {NEEDS_ADD_ON}")
        return []


# --- end judging ---
# --- begin basics (owner: offline_dpo_cov.py) ---
Messages = list[dict[str, Any]]
Skip = UserWarning  # raised for a row that cannot be used; a built-in, so that the add-on can raise it too


def require(condition: object, message: str) -> None:
    if not condition:
        sys.exit(f"error: {message}")


@contextmanager
def blame(what: object, errors: Any = (OSError, ValueError)) -> Iterator[None]:
    """Turn the errors that the user's input can cause into one short message that names the input."""
    try:
        yield
    except errors as error:
        sys.exit(f"error: {what}: {' '.join(str(error).split())[:600]}")


def is_main() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def say(text: str) -> None:
    if is_main():
        tqdm.write(text.encode("ascii", "backslashreplace").decode())


def progress(items: Iterable[Any], what: str, **options: Any) -> tqdm:
    return tqdm(items, what, disable=not is_main(), ascii=True, leave=False, **options)


def chunks(items: list[Any], size: int) -> list[list[Any]]:
    return [items[start : start + size] for start in range(0, len(items), size)]


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that becomes `path` in one step, so a kill leaves the old file or the new one."""
    scratch = path.with_name(f".partial-{path.name}")
    with blame(f"cannot write {path} (is the disk full?)", (OSError, RuntimeError, SafetensorError)):
        yield scratch
        for file in scratch.glob("*.*") if scratch.is_dir() else [scratch]:
            with file.open("ab") as written:
                os.fsync(written.fileno())
        scratch.replace(path)


def read_json(path: str | Path) -> Iterator[Any]:
    """One object a line, or one list of them."""
    with open(path, encoding="utf-8-sig") as file:
        for line in filter(str.strip, file):
            yield from json.loads(line + file.read()) if line.lstrip().startswith("[") else [json.loads(line)]


def read_log(path: Path) -> list[Any]:
    """The whole lines of one of our own files; a kill may have torn the last."""
    with blame(path):
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


@extended("chat")
class Chat:
    """What a model's name stands for: its tokenizer, its chat template and its weights."""

    BREAK = "\ufdd0"  # a Unicode noncharacter, which no real text holds
    PLAIN = (  # without a template, a lone prompt is continued as it stands and a dialogue names its speakers
        "{% if messages | length == (1 if add_generation_prompt else 2) %}{{ messages | join(attribute='content') }}"
        "{% else %}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ '' if loop.last else '\n\n' }}{% endfor %}"
        "{{ '\n\nassistant:' if add_generation_prompt }}{% endif %}"
    )

    def __init__(self, name: str, args: Any) -> None:
        import transformers as hf  # here, since it takes seconds; likewise peft and datasets

        name = str(Path(name, "model")) if Path(name, "model", "tokenizer_config.json").exists() else name  # a run
        find = partial(hf.utils.cached_file, name, _raise_exceptions_for_missing_entries=False)
        with blame(f"cannot load {name}", Exception):
            self.adapter = json.loads(Path(file).read_bytes()) if (file := find("adapter_config.json")) else {}
            self.name, self.base = name, self.adapter.get("base_model_name_or_path", name)
            self.config = hf.AutoConfig.from_pretrained(self.base, trust_remote_code=False)
            home = name if find("tokenizer_config.json") else self.base
            tokenizer: Any = hf.AutoTokenizer.from_pretrained(home, trust_remote_code=False, mistral_format=False)
            self.template_file = None if tokenizer.chat_template else find("chat_template.json") or find("tekken.json")
        require(tokenizer.encode("a", add_special_tokens=False), f"{name} has no tokenizer")
        self.tokenizer, self.device = tokenizer, torch.device("cuda" if torch.cuda.is_available() else "cpu")
        has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
        self.dtype = torch.bfloat16 if args.dtype == "bf16" or (args.dtype == "auto" and has_bf16) else torch.float32
        self.context = getattr(self.config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
        controls = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
        self.control = re.compile("|".join(map(re.escape, sorted(controls - {"<think>", "</think>"}))) or self.BREAK)
        self.bos = tokenizer.bos_token if tokenizer.encode("a")[0] == tokenizer.bos_token_id else ""

    def render(self, messages: Messages, ask: bool = True, **options: Any) -> str:
        """The text of a chat, ready for a reply if `ask`. A control token typed in a message is broken into text."""
        messages = [turn | {"content": self.defuse(turn["content"])} for turn in messages]
        template = self.tokenizer.get_chat_template(None, options.get("tools")) if self.tokenizer.chat_template else ""
        require(template or not self.template_file, f"the template in {self.template_file} {NEEDS_ADD_ON}")
        dated = re.sub(r"strftime_now\((.+?)\)", lambda call: datetime(2025, 1, 1).strftime(call[1]), template)
        options["chat_template"] = dated or self.bos + self.PLAIN  # the date is fixed, since a run may resume tomorrow
        try:
            return self.tokenizer.apply_chat_template(messages, add_generation_prompt=ask, tokenize=False, **options)
        except Exception as error:  # a template is the model's own program, and may raise anything
            raise Skip(f"the template raises {str(error)[:120]!r}") from None

    def defuse(self, text: str) -> str:
        return self.control.sub(lambda token: token[0][0] + self.BREAK + token[0][1:], text)

    @cached_property
    def ending(self) -> tuple[str, str]:
        """What the template writes after a reply, and the terminator: that up to a control token, or else EOS."""
        probe = self.render([{"role": "user", "content": "?"}, {"role": "assistant", "content": "<reply>"}], False)
        tail = probe.partition("<reply>")[2]
        end = self.control.search(tail)
        return tail, tail[: end.end()] if end else tail.rstrip() + (self.tokenizer.eos_token or "")

    def encode(self, text: str) -> list[int]:
        pieces = text.split(self.BREAK)
        return [i for piece in pieces for i in self.tokenizer.encode(piece, add_special_tokens=False, verbose=False)]

    def cut(self, ids: list[int], room: int) -> list[int]:
        """The last `room` tokens of a prompt, still led by its BOS if it had one."""
        lead = ids[:1] if room > 1 and ids[:1] == [self.tokenizer.bos_token_id] else []
        return ids if len(ids) <= room else lead + ids[len(lead) - room :]

    def load_model(self, dtype: torch.dtype, head: str = "CausalLM") -> Any:
        """The model with its adapter, if it is one. It stays in eval mode: dropout would blur the log-ratios."""
        import peft

        gc.collect()  # an earlier model may still hold its memory
        base = str(Path(self.base).resolve()) if Path(self.base).is_dir() else self.base  # an adapter saves this path
        options = {"dtype": dtype, "device_map": {"": self.device}, "trust_remote_code": False}
        if getattr(self.config.get_text_config(), "attn_logit_softcapping", None):
            options["attn_implementation"] = "eager"  # SDPA cannot apply the cap
        with blame(f"cannot load {self.name}", Exception):
            model, info = self.load_base(base, head, options)
            odd = [*info["missing_keys"], *filter(re.compile(r"score\.|v(alue)?_head").search, info["unexpected_keys"])]
            require(not odd, f"{self.name} is no {head} model: see its weights {sorted(odd)[:3]}")
            if self.adapter:
                model = peft.PeftModel.from_pretrained(model, self.name, is_trainable=True)
                keys = model.load_adapter(self.name, "default", is_trainable=True)  # again, to learn which keys fit
                odd = keys.missing_keys + [key for key in keys.unexpected_keys if "lora_" in key]
                require(not odd, f"the adapter {self.name} does not match its base: see its weights {odd[:3]}")
                model.active_peft_config.base_model_name_or_path = base
        return model.eval()

    def load_base(self, base: str, head: str, options: dict[str, Any]) -> Any:
        import transformers as hf

        hf.utils.logging.disable_progress_bar()
        return getattr(hf, f"AutoModelFor{head}").from_pretrained(base, output_loading_info=True, **options)


# --- end basics ---


def cli() -> None:
    try:
        main(tyro.cli(Args, description=__doc__))
    except KeyboardInterrupt:
        sys.exit("Stopped. The replies and judgements so far are saved: repeat the command to go on")


if __name__ == "__main__":
    cli()
