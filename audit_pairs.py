"""Look at a preference dataset before training on it: length bias, repeats, doubtful labels, and the knobs to use.

One pass of the untrained model over the pairs gives features for a linear probe. Each pair is then scored by a probe
that saw no label for its prompt, so a wrong label cannot vouch for itself. The input is only read.

    python audit_pairs.py --dataset my_pairs.jsonl
    python audit_pairs.py --dataset my_pairs.jsonl --flip-rate 0.2      # a drill: would it find flipped labels here?
"""

import json
import random
import shlex
from collections import Counter
from dataclasses import asdict, dataclass, fields
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

import torch
import tyro
from torch import Tensor

import offline_dpo_cov as trainer
from dpo_cov_extras import audit_figure, audit_probe, files
from dpo_cov_extras.audit_probe import Estimate
from dpo_cov_extras.fast import kernels
from offline_dpo_cov import Example, Pair, blame, require, say

OUTPUTS = "pairs.jsonl", "cleaned.jsonl", "audit.png", "audit.json"


@dataclass
class Args:
    model: str = trainer.Args.model
    """the model that you mean to train"""
    dataset: str = "demo"
    """anything that the trainers read"""
    output_dir: Path | None = None
    """where the results go; by default runs/audit_pairs__<seed>__<time>"""
    split: str = "train"
    """the split of a hub dataset or dataset folder"""
    dataset_config: str | None = None
    """its config, if it has several"""
    columns: tuple[str, ...] = ()
    """what your columns hold, such as: prompt=query a=first b=second winner=label"""
    max_samples: int | None = None
    """read only this many rows"""
    max_length: int = trainer.Args.max_length
    """most tokens in a prompt plus one reply; use the value that you will train with"""
    chat_template: Path | None = None
    """a Jinja file to use in place of the model's chat template"""
    thinking: Literal["auto", "on", "off"] = "auto"
    """whether a reasoning model reasons; auto leaves it to the template"""
    flip_rate: float = 0.0
    """a drill: flip this share of the labels and report how well they are found; it writes no cleaned file"""
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """as in the trainers"""
    load_in_4bit: bool = False
    """hold the model's weights in 4 bits"""
    pack_tokens: int = 2048
    """tokens per forward pass, which sets memory and not the result"""
    seed: int = 1
    """seed of the folds and the flips"""


@dataclass
class Findings:
    margins: Tensor  # [pairs], in logits; below 0 the probe disagrees with the label
    omega: Estimate  # the logits that the labels give for each extra token
    accuracy: Estimate  # how often the probe agrees with the labels
    surest_accuracy: Estimate  # the same over the third of the pairs with the largest margins, of either sign

    @property
    def is_reliable(self) -> bool:
        return self.accuracy.low > 0.5 and self.accuracy.value >= 0.55


def examine(features: Tensor, length: Tensor, groups: Tensor, seed: int) -> Findings:
    """`features` and `length` are chosen minus rejected. The pairs of a group are held out together."""
    margins = audit_probe.out_of_fold_margins(features, length, groups, seed)
    surest = margins.abs().argsort(descending=True, stable=True)[: max(len(margins) // 3, 1)]
    return Findings(
        margins,
        audit_probe.length_bias(margins, length, groups),
        audit_probe.agreement(margins, groups),
        audit_probe.agreement(margins[surest], groups[surest]),
    )


def choose_knobs(found: Findings) -> dict[str, float]:
    """docs/audit.md gives the reasons. eta stays off: nothing that is measured here says when it would help."""
    omega, surest = max(found.omega.value, 0), found.surest_accuracy.value
    if found.is_reliable:
        # Flips shrink the measured bias by 1 - 2 * their share, and dropping or capping them brings it back.
        lam, omega = 0.5 if surest < 0.8 else 1, omega / max(2 * surest - 1, 0.5)
    else:
        lam, omega = 1, omega if found.omega.low > 0 else 0
    return {"lam": lam, "eta": 0, "omega": float(f"{omega:.2g}")}


def choose_dropped(found: Findings) -> Tensor:
    """Which pairs to leave out: the most suspect, in the share that the probe disagrees with where it is surest."""
    count = round((1 - found.surest_accuracy.value) * len(found.margins)) if found.is_reliable else 0
    rank = found.margins.argsort(stable=True).argsort()
    return (rank < count) & (found.margins < 0)


def main(args: Args) -> dict[str, Any]:
    """Audit the dataset, and return what audit.json holds."""
    flags = trainer.Args(**asdict(args))
    trainer.check_flags(flags)
    folder = args.output_dir or Path(f"runs/audit_pairs__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}")
    taken = [name for name in (*OUTPUTS, "args.json") if (folder / name).exists()]
    require(not taken, f"{folder} already holds {', '.join(taken)}: choose another --output-dir")

    chat = trainer.Chat(args.model, flags)
    examples, pairs = read(flags, chat)
    with blame(f"cannot write to {folder}", OSError):
        folder.mkdir(parents=True, exist_ok=True)
    model = chat.load_model(chat.dtype)
    model = model.get_base_model() if chat.adapter else model  # the adapter is still in its layers
    kernels.speed_up(model, chat.dtype)
    ids = [(pair.prompt, pair.chosen, pair.rejected) for pair in pairs]
    features = audit_probe.read_pairs(model, chat.tokenizer, ids, args.pack_tokens)
    require(features.isfinite().all(), f"the hidden states of {args.model} are not finite; try --dtype fp32")

    length = torch.tensor([float(len(pair.chosen) - len(pair.rejected)) for pair in pairs])
    found = examine(features, length, group(examples), args.seed)
    dropped = choose_dropped(found)
    records = pair_records(examples, pairs, found.margins, dropped, chat)
    report = summarize(records, found, length, args, folder)
    with blame(f"cannot write to {folder}", OSError):
        trainer.write_lines(folder / "pairs.jsonl", sorted(records, key=lambda record: record["margin"]))
        if not args.flip_rate:
            with trainer.atomic(folder / "cleaned.jsonl") as scratch, scratch.open("w", encoding="utf-8") as file:
                file.writelines(files.as_json(row.columns) + "\n" for row, drop in zip(examples, dropped) if not drop)
        audit_figure.draw(folder / "audit.png", length, found.margins, dropped, found.omega)
        with trainer.atomic(folder / "audit.json") as scratch:
            scratch.write_text(json.dumps(report, indent=2, default=str) + "\n", encoding="utf-8")
    say("\n".join(describe(report, folder)))
    return report


def read(flags: trainer.Args, chat: trainer.Chat) -> tuple[list[Example], list[Pair]]:
    """Every row that the trainer could use, in order, as it was written and as the trainer would tokenize it."""
    data = trainer.Data(flags, chat)
    by_row = {example.row: example for example in data.read()}
    pairs = list(data.tokenize(by_row.values()))
    data.report(len(pairs), "pairs")
    for pair in random.Random(f"flips {flags.seed}").sample(pairs, round(flags.flip_rate * len(pairs))):
        pair.chosen, pair.rejected, pair.flipped = pair.rejected, pair.chosen, True
        by_row[pair.row].replies.reverse()
    return [by_row[pair.row] for pair in pairs], pairs


def content(example: Example) -> tuple[str, str, str]:
    return example.text, example.replies[0], example.replies[1]


def group(examples: list[Example]) -> Tensor:
    """Pairs that share a prompt. Where one prompt fills more than a fold, only copies of a pair, in either order."""
    prompts = [example.text for example in examples]
    if max(Counter(prompts).values()) <= len(examples) / audit_probe.FOLDS:
        return audit_probe.number_groups(prompts)
    return audit_probe.number_groups([frozenset(content(example)) for example in examples])


def pair_records(
    examples: list[Example], pairs: list[Pair], margins: Tensor, dropped: Tensor, chat: trainer.Chat
) -> list[dict[str, Any]]:
    """The lines of pairs.jsonl. A reply is shown as the model would write it, with any reasoning or tool call."""
    first_row: dict[tuple[str, str, str], int] = {}
    for example in examples:
        first_row.setdefault(content(example), example.row)
    records = []
    for example, pair, margin, drop in zip(examples, pairs, margins.tolist(), dropped.tolist()):
        prompt, chosen, rejected = content(example)
        first = first_row[prompt, chosen, rejected]
        record = {"row": pair.row, "margin": margin, "dropped": drop, "prompt": example.prompt}
        if len(example.prompt) == 1:
            record["prompt"] = example.prompt[0]["content"]
        for side, reply in ("chosen", chosen), ("rejected", rejected):
            record[side] = reply.removesuffix(chat.ending[1]).replace(chat.BREAK, "")
        record |= {"chosen_tokens": len(pair.chosen), "rejected_tokens": len(pair.rejected)}
        record |= {"repeats": None if first == pair.row else first}
        records.append(record | {"contradicts": first_row.get((prompt, rejected, chosen)), "flipped": pair.flipped})
    return records


def summarize(
    records: list[dict[str, Any]], found: Findings, length: Tensor, args: Args, folder: Path
) -> dict[str, Any]:
    report: dict[str, Any] = {"pairs": len(records)}
    for name in "omega", "accuracy", "surest_accuracy":
        value, *interval = getattr(found, name)
        report |= {name: value, f"{name}_interval": interval}
    report["reliable"] = found.is_reliable
    report["longer_wins"] = (length[length != 0] > 0).float().mean().item() if length.any() else None
    report["repeated"] = sum(record["repeats"] is not None for record in records)
    report["contradictory"] = sum(record["contradicts"] is not None for record in records)
    report["dropped"] = sum(record["dropped"] for record in records)
    flipped = torch.tensor([record["flipped"] for record in records])
    report["flip_auroc"] = audit_probe.auroc(found.margins, flipped) if 0 < flipped.sum() < len(records) else None
    report["knobs"] = choose_knobs(found)
    cleaned = folder / "cleaned.jsonl" if report["dropped"] else None
    report["command"] = None if args.flip_rate else training_command(args, report["knobs"], cleaned)
    return report | {"args": asdict(args)}


def training_command(args: Args, knobs: dict[str, float], cleaned: Path | None) -> str:
    """The trainer, with the flags by which the audit read the model and the data."""
    flags = {field.name: getattr(args, field.name) for field in fields(args)}
    flags = {"model": args.model, "dataset": args.dataset} | {k: v for k, v in flags.items() if v != getattr(Args, k)}
    unwanted = ["output_dir", "pack_tokens", "seed"]
    if cleaned:
        flags["dataset"] = cleaned
        unwanted += ["split", "dataset_config", "max_samples"]
    words = ["python", "offline_dpo_cov.py"]
    for name, value in (flags | knobs).items():
        if name not in unwanted:
            words.append(f"--{name.replace('_', '-')}")
            if value is not True:
                words += value if isinstance(value, tuple) else [str(value)]
    return shlex.join(words)


def describe(report: dict[str, Any], folder: Path) -> list[str]:
    def figure(name: str, form: str) -> str:
        low, high = report[f"{name}_interval"]
        return f"{report[name]:{form}} (95% interval {low:{form}} to {high:{form}})"

    low, high = report["omega_interval"]
    lines = [""]
    if report["longer_wins"] is None:
        lines.append("Length: the two replies are always equally long.")
    else:
        taste = "favor longer replies" if low > 0 else "favor shorter replies" if high < 0 else "show no clear taste"
        lines.append(f"Length: the labels {taste}; the longer reply wins {report['longer_wins']:.0%} of the time.")
        lines.append(f"  That is an omega of {figure('omega', '.2g')} logits a token.")
    lines.append(
        f"Copies: {report['repeated']} rows repeat an earlier one; {report['contradictory']} are contradicted."
    )
    lines.append(f"Labels: held out, the probe agrees with {figure('accuracy', '.0%')},")
    lines.append(f"  and with {figure('surest_accuracy', '.0%')} of the third that it is surest of.")
    if report["reliable"]:
        lines.append(f"  It would drop {report['dropped']} of {report['pairs']} rows. Read the first in pairs.jsonl:")
        lines.append("  if their labels look right, the fault is the probe's, so keep your own file and --lam 1.")
    else:
        lines.append("  That is near chance: do not trust the ranking. No row is dropped.")
        lines.append("  The labels may be fine; more pairs or a larger --model would tell more.")
    if report["flip_auroc"] is not None:
        lines.append(f"Flipped labels: AUROC {report['flip_auroc']:.3f}")
    lines.append(f"Wrote {', '.join(name for name in OUTPUTS if (folder / name).exists())} in {folder}")
    return lines + ([f"Train with:\n  {report['command']}"] if report["command"] else [])


def cli() -> None:
    main(tyro.cli(Args, description=__doc__))


if __name__ == "__main__":
    cli()
