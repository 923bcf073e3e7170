"""The small comparison: what is run in the review world, and in which order.

Seed 0 is for tuning and meets only validation prompts. The other seeds draw their own pairs and meet the test prompts.
"""

import json
import multiprocessing
import shutil
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import audit_pairs
from benchmarks import small_report
from benchmarks.review_world import REPLY_TOKENS, Rater, World, prompts, save_reference
from benchmarks.runs import Flags, read_lines, train
from dpo_cov_extras.audit_probe import auroc
from offline_dpo_cov import atomic, require, write_lines


@dataclass
class Small:
    """A real small model, a known true reward, and labels that are noisy and favor length."""

    output_dir: Path = Path("runs/compare_small")
    """where runs and results go"""
    model: str = "distilbert/distilgpt2"
    """a model of GPT-2's family"""
    classifier: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    """the true reward is half of this model's log-odds"""
    seeds: int = 8
    """each draws its own pairs, labels and test replies; 2 or more"""
    pairs: int = 512
    """offline pairs"""
    test_prompts: int = 250
    """replies to unseen prompts for each run, in tuning as in the test"""
    rows: int | None = None
    """stop after this many rows of the plan, which has the most important first"""
    workers: int = 2
    """runs at a time, on one thread each"""


@dataclass(frozen=True)
class Setting:
    rater: Rater
    share: float = 1  # of --pairs
    epochs: int = 1


SETTINGS = {
    "noisy": Setting(Rater(bias=0.1, flip_rate=0.25)),
    "clean": Setting(Rater(bias=0, flip_rate=0)),
    "scarce": Setting(Rater(bias=0, flip_rate=0), share=1 / 8, epochs=4),
    "online": Setting(Rater(bias=0.1, flip_rate=0.25), share=1 / 4),
}


@dataclass
class Row:
    """A line of the results. With no candidates it is not tuned: it takes DPO's rate and beta in the same setting."""

    setting: str
    name: str
    candidates: list[Flags] = field(default_factory=list)
    terms: Flags = field(default_factory=dict)
    knobs: bool = False  # lam, eta and omega from each seed's own audit
    cleaned: bool = False  # train on the audit's cleaned file


def grid(rates: list[tuple[float, float]], **terms: list[float]) -> list[Flags]:
    """A candidate for each (lr, beta), with the value that each term has in the same place."""
    off = {"lam": 1, "eta": 0, "omega": 0}
    return [{"lr": lr, "beta": b} | off | {k: v[i] for k, v in terms.items()} for i, (lr, b) in enumerate(rates)]


def plan() -> list[Row]:
    noisy = [(1e-3, 0.003), (1.5e-3, 0.01), (2e-3, 0.01), (2e-3, 0.03)]
    clean = [(7e-4, 0.05), (1e-3, 0.1), (2e-3, 0.1), (1e-3, 0.2)]
    capped = [(1.5e-3, 0.01), (1e-3, 0.03), (2e-3, 0.03), (2e-3, 0.1)]  # a cap does some of a low beta's work
    scarce = [(5e-4, 0.03), (1e-3, 0.03), (1e-3, 0.1), (2e-3, 0.1)]
    online = [(1e-3, 0.01), (2e-3, 0.01), (1e-3, 0.03), (2e-3, 0.03)]
    lam, omega = [0.5, 0.3, 0.5, 0.3], [0.02, 0.06, 0.04, 0.08]
    return [
        Row("noisy", "DPO", grid(noisy)),
        Row("clean", "DPO", grid(clean)),
        Row("noisy", "audit's knobs and cleaned file", grid(clean), knobs=True, cleaned=True),
        Row("noisy", "audit's knobs", grid(capped), knobs=True),
        Row("clean", "audit's knobs and cleaned file", knobs=True, cleaned=True),
        Row("clean", "audit's knobs", knobs=True),
        Row("noisy", "audit's cleaned file", grid(clean), cleaned=True),
        Row("noisy", "DPO-COV", grid(capped, lam=lam, eta=[0.002, 0.002, 0.01, 0.01], omega=omega)),
        Row("noisy", "paper's values", terms={"lam": 0.7, "eta": 5e-4, "omega": 5e-4}),
        Row("noisy", "omega only", grid(noisy, omega=omega)),
        Row("scarce", "DPO", grid(scarce)),
        Row("scarce", "eta only", grid(scarce, eta=[0.02, 0.1, 0.02, 0.1])),
        Row("online", "DPO", grid(online)),
        Row("online", "DPO-COV", grid(online, lam=lam, eta=[5e-4, 5e-3, 5e-3, 5e-4], omega=omega)),
        Row("noisy", "lam only", grid(capped, lam=lam)),
        Row("noisy", "eta only", grid(noisy, eta=[0.03, 0.01, 0.05, 0.005])),
    ]


@cache
def get_world(reference: Path, classifier: str) -> World:
    return World(reference, classifier)


def saved(path: Path, compute: Callable[[], list[Any]]) -> list[Any]:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_lines(path, compute())
    return read_lines(path)


class Seed:
    """One seed's folder. Whatever is asked of it is worked out once."""

    def __init__(self, args: Small, seed: int) -> None:
        self.args, self.seed, self.root = args, seed, args.output_dir / f"seed_{seed}"
        self.world = get_world(args.output_dir / "reference", args.classifier)
        self.common: Flags = {"model": str(args.output_dir / "reference"), "seed": seed, "dtype": "fp32"}

    def labels(self, name: str) -> Path:
        duels = saved(self.root / "duels.jsonl", lambda: self.world.duels(self.args.pairs, self.seed))
        setting, path = SETTINGS[name], self.root / f"{name}.jsonl"
        saved(path, lambda: setting.rater.label(duels[: round(setting.share * len(duels))], self.seed))
        return path

    def audit(self, name: str) -> Path:
        folder = self.root / f"{name}_audit"
        if not (folder / "audit.json").exists():
            shutil.rmtree(folder, ignore_errors=True)  # what a killed audit left
            audit_pairs.main(audit_pairs.Args(dataset=str(self.labels(name)), output_dir=folder, **self.common))
        return folder

    def rate(self, rater: Rater, comparisons: list[tuple[Any, str, str]]) -> list[float]:
        openings = [prompt[0]["content"] for prompt, *both in comparisons for _ in both]
        replies = [reply for _, *both in comparisons for reply in both]
        rewards, lengths = self.world.rewards(openings, replies), [len(self.world.tokenizer.encode(r)) for r in replies]
        return [rater.first_wins(rewards[i : i + 2], lengths[i : i + 2]) for i in range(0, len(replies), 2)]

    def train(self, row: Row, flags: Flags) -> Path:
        setting, name, dataset = SETTINGS[row.setting], row.setting, self.labels(row.setting)
        if row.cleaned:
            name, dataset = f"{name}_cleaned", self.audit(name) / "cleaned.jsonl"
        fixed = self.common | {"dataset": str(dataset), "val_fraction": 0, "epochs": setting.epochs}
        fixed |= {"batch_size": 16, "lr_schedule": "linear"}
        if row.setting == "online":  # the dataset gives only the prompts
            fixed |= {"judge": "the rater", "flip_rate": setting.rater.flip_rate, "offline_fraction": 0}
            fixed |= {"iterations": 2, "max_new_tokens": REPLY_TOKENS}
        return train(self.root, name, flags, fixed, partial(self.rate, setting.rater))

    def measure(self, run: Path | None) -> dict[str, Any]:
        split = "test" if self.seed else "validation"
        job = run and run / "model", prompts(split, self.args.test_prompts), f"{split} {self.seed}"
        return saved((run or self.root) / f"{split}.json", lambda: [self.world.measure(*job)])[0]

    def flip_auroc(self, name: str, ranking: Path, omega: float = 0) -> float | None:
        """How well a pairs.jsonl finds the flipped labels, with `omega` for each extra token added to its margins."""
        labels, lines = read_lines(self.labels(name)), read_lines(ranking / "pairs.jsonl")
        margins = [line["margin"] + omega * (line["chosen_tokens"] - line["rejected_tokens"]) for line in lines]
        flipped = torch.tensor([labels[line["row"]]["flipped"] for line in lines])
        return auroc(torch.tensor(margins), flipped) if 0 < flipped.sum() < len(lines) else None

    def audit_figures(self, name: str) -> dict[str, Any]:
        folder = self.audit(name)
        report, labels = json.loads((folder / "audit.json").read_bytes()), read_lines(self.labels(name))
        figures = {key: report[key] for key in ("omega", "accuracy", "surest_accuracy", "reliable", "knobs")}
        kept = read_lines(folder / "cleaned.jsonl")
        figures |= {"dropped": 1 - len(kept) / len(labels), "flips_left": sum(r["flipped"] for r in kept) / len(kept)}
        figures["auroc"] = self.flip_auroc(name, folder)
        return figures | {"auroc_with_length": self.flip_auroc(name, folder, report["omega"])}


def trial(args: Small, row: Row, seed: int, flags: Flags) -> dict[str, Any]:
    """Train one run and measure it."""
    mine, result = Seed(args, seed), dict[str, Any]()
    if row.knobs or row.cleaned:
        result["audit"] = mine.audit_figures(row.setting)
    if row.knobs:
        flags = flags | result["audit"]["knobs"]
    run = mine.train(row, flags)
    if row.setting == "noisy" and not row.cleaned:
        result["trainer_auroc"] = mine.flip_auroc(row.setting, run)
    return result | mine.measure(run)


def untrained(args: Small, seed: int) -> dict[str, Any]:
    return Seed(args, seed).measure(None)


def run(args: Small) -> None:
    require(args.seeds >= 2 and args.workers >= 1, "--seeds must be 2 or more, and --workers 1 or more")
    require(args.pairs >= 8 and args.test_prompts >= 1, "--pairs must be 8 or more, and --test-prompts 1 or more")
    if not (args.output_dir / "reference").exists():
        with atomic(args.output_dir / "reference") as scratch:
            save_reference(args.model, scratch)
    for name in SETTINGS:  # here, since the workers that tune will share seed 0
        Seed(args, 0).labels(name)

    seeds, table, tuned = range(1, args.seeds + 1), [], dict[tuple[str, str], Flags]()
    with ProcessPoolExecutor(args.workers, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        reference = list(pool.map(partial(untrained, args), seeds))
        for row in plan()[: args.rows]:
            if row.candidates and (row.knobs or row.cleaned):
                Seed(args, 0).audit(row.setting)
            scores = [result["J"] for result in pool.map(partial(trial, args, row, 0), row.candidates)]
            flags = row.candidates[scores.index(max(scores))] if scores else tuned[row.setting, "DPO"] | row.terms
            tuned[row.setting, row.name] = flags
            results = list(pool.map(partial(trial, args, row, flags=flags), seeds))
            tuning = [candidate | {"J": score} for candidate, score in zip(row.candidates, scores)]
            line = {"setting": row.setting, "variant": row.name, "flags": flags, "audit_knobs": row.knobs}
            table.append(line | {"tuning": tuning, "seeds": results})
            small_report.write(reference, table, args.output_dir)
    print(small_report.tables(reference, table))
