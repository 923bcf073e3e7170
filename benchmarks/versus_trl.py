"""Time offline_dpo_cov.py against TRL's DPOTrainer, and compare their losses step by step.

All trainers get the same token ids in the same batches, the same starting adapter, dtype and optimizer, and plain DPO.
Each run is a fresh process, timed from loading the weights to the last step, with the reference pass included.

    pip install trl
    python -m benchmarks.versus_trl --dataset pairs.jsonl
    python -m benchmarks.versus_trl --dataset shared-opening --batch-size 8
"""

import multiprocessing
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from statistics import median
from types import SimpleNamespace
from typing import Any, Literal

import datasets
import peft
import psutil
import torch
import transformers as hf
import trl
import tyro

import offline_dpo_cov as dpo
from dpo_cov_extras.model.source import Source
from dpo_cov_extras.offline import Chat, read_rows

Steps = list[tuple[float, float]]  # each step's loss, and the clock when it ended
Trainer = Callable[[dpo.Args, list[dpo.Pair]], Steps]


@dataclass
class Args:
    dataset: str
    """any preference data that offline_dpo_cov.py reads, or 'shared-opening': short pairs behind a long system turn"""
    model: str = dpo.Args.model
    """a hub id or a folder"""
    skip: int = 0
    """pairs to pass over, so as to measure on rows that nothing was tuned on"""
    pairs: int = 8
    """pairs to train on, a multiple of the batch size"""
    batch_size: int = 4
    """pairs per optimizer step"""
    epochs: int = 2
    """passes over the pairs"""
    max_length: int = 1024
    """most tokens in a prompt plus one reply"""
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    """as in offline_dpo_cov.py"""
    repeats: int = 3
    """rounds, in each of which every trainer runs once"""
    trl_batches: tuple[int, ...] = (1,)
    """tuned TRL's pairs per forward pass; each size is a trainer of its own"""
    trl_defaults: bool = False
    """also run TRL with its defaults, which is slow"""


def start_adapter(model: Any) -> None:
    rng = torch.Generator().manual_seed(0)
    for name, weight in sorted(model.named_parameters(), key=lambda entry: entry[0]):
        if "lora_A" in name:
            weight.data.copy_(torch.randn(weight.shape, generator=rng) / (3 * weight.shape[1]) ** 0.5)


def train_ours(args: dpo.Args, pairs: list[dpo.Pair]) -> Steps:
    """The script's own functions, under a run that takes the batches in order and writes nothing."""
    (policy, optimizer), steps = dpo.make_policy(args, pairs), Steps()
    start_adapter(policy.model)
    run: Any = SimpleNamespace(steps=enumerate, log=lambda line: steps.append((line["loss"], time.perf_counter())))
    run.unscored = lambda batches: (pack for batch in batches for pack in policy.divide(batch))
    batches = [pairs[start : start + args.batch_size] for start in range(0, len(pairs), args.batch_size)]
    dpo.score_reference(policy, batches, run)
    dpo.fit(policy, optimizer, batches * args.epochs, [], run, args)
    return steps


class Pretokenized(trl.DPOTrainer):
    steps: Steps

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        return dataset

    def log(self, logs: dict[str, float], *_: Any) -> None:  # type: ignore[override]
        if "loss" in logs:
            self.steps.append((logs["loss"], time.perf_counter()))


def train_trl(args: dpo.Args, pairs: list[dpo.Pair], *, tuned_batch: int = 0, **more: Any) -> Steps:
    """TRL with its defaults, or tuned: the reference scored once, no checkpointing and no needless padding."""
    source = Source(args.model, args)
    on_cpu = source.device.type == "cpu"
    options: dict[str, Any] = {"per_device_train_batch_size": tuned_batch or args.batch_size}
    if tuned_batch:
        options |= {"gradient_accumulation_steps": args.batch_size // tuned_batch}
        options |= {"precompute_ref_log_probs": True, "gradient_checkpointing": False}
        options |= {"pad_to_multiple_of": None} if on_cpu else {}  # on a GPU its padding pays
    options |= {"beta": args.beta, "learning_rate": args.lr, "lr_scheduler_type": "constant", "max_length": None}
    options |= {"num_train_epochs": args.epochs, "train_sampling_strategy": "sequential", "logging_steps": 1}
    options |= {"bf16": source.dtype == torch.bfloat16, "fp16": source.dtype == torch.float16, "use_cpu": on_cpu}
    options |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    rows = [{f"{key}_ids": list(getattr(pair, key)) for key in ("prompt", "chosen", "rejected")} for pair in pairs]
    rank = args.lora_rank
    with tempfile.TemporaryDirectory() as folder:
        config = trl.DPOConfig(output_dir=folder, **options | more)
        config._n_gpu = min(config.n_gpu, 1)  # one card, as for us
        trainer = Pretokenized(
            hf.AutoModelForCausalLM.from_pretrained(args.model, dtype=source.dtype, device_map={"": source.device}),
            args=config,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=source.tokenizer,
            peft_config=peft.LoraConfig(task_type="CAUSAL_LM", r=rank, lora_alpha=rank, target_modules="all-linear"),
        )
        trainer.steps = []
        start_adapter(trainer.model)
        trainer.train()
    return trainer.steps


def plain_dpo(**flags: Any) -> dpo.Args:
    return dpo.Args(lam=1, eta=0, omega=0, lr=1e-4, **flags)


def shared_opening_rows() -> Iterator[dict[str, Any]]:
    """The demo's pairs behind one system turn, which has 900 tokens for SmolLM2."""
    system = {"role": "system", "content": " ".join(["Keep each review short, fair and polite."] * 100)}
    for row in dpo.demo_rows():
        yield row | {"prompt": [system, {"role": "user", "content": row["prompt"]}]}


def read_pairs(args: dpo.Args, skip: int, count: int) -> list[dpo.Pair]:
    rows = shared_opening_rows() if args.dataset == "shared-opening" else read_rows(args)
    pairs = dpo.make_pairs(islice(rows, 2 * (skip + count)), Chat(args), args)[skip : skip + count]
    dpo.require(len(pairs) == count and count % args.batch_size == 0, f"{count} pairs must be there, in whole batches")
    return pairs


def tokens(pairs: list[dpo.Pair]) -> int:
    return sum(len(pair.prompt) + len(pair.chosen) + len(pair.rejected) for pair in pairs)


def busy_seconds() -> float:
    """The CPU time that all programs on this machine have used."""
    times = psutil.cpu_times()
    return times.user + times.system + times.nice


def measure(train: Trainer, args: dpo.Args, pairs: list[dpo.Pair]) -> dict[str, Any]:
    Chat(args)  # neither trainer is timed on the first use of the hub's cache
    start, own, busy = time.perf_counter(), time.process_time(), busy_seconds()
    steps = train(args, pairs)
    seconds, own, busy = time.perf_counter() - start, time.process_time() - own, busy_seconds() - busy
    usage = resource.getrusage(resource.RUSAGE_SELF)
    peak = torch.cuda.max_memory_allocated() or usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    result = {"seconds": seconds, "cpu": own, "kernel": usage.ru_stime, "others": max(busy - own, 0), "gb": peak / 1e9}
    return result | {"losses": [loss for loss, _ in steps]}


def report(runs: dict[str, list[dict[str, Any]]]) -> None:
    """Medians over the rounds. If other programs used much CPU time, believe only the ratio of CPU seconds."""
    print("| trainer | seconds | CPU seconds | in the kernel | other programs' | peak GB |", end="")
    print(" time / ours | CPU / ours | our memory / its | largest loss gap |")
    for name, results in runs.items():
        paired = list(zip(results, runs["this project"]))
        cells = [f"{median(run[key] for run in results):.1f}" for key in ("seconds", "cpu", "kernel", "others", "gb")]
        cells += [f"{median(theirs[key] / ours[key] for theirs, ours in paired):.2f}" for key in ("seconds", "cpu")]
        cells.append(f"{median(ours['gb'] / theirs['gb'] for theirs, ours in paired):.0%}")
        gap = max(abs(a - b) for x, y in paired for a, b in zip(x["losses"], y["losses"], strict=True))
        print(f"| {name} | {' | '.join(cells)} | {gap:.0e} |")


def main(args: Args) -> None:
    shared = "model", "dataset", "batch_size", "epochs", "max_length", "dtype"
    flags = plain_dpo(**{name: getattr(args, name) for name in shared})
    pairs = read_pairs(flags, args.skip, args.pairs)
    trainers: dict[str, Trainer] = {"this project": train_ours}
    trainers |= {f"TRL tuned, {size} at a time": partial(train_trl, tuned_batch=size) for size in args.trl_batches}
    if args.trl_defaults:
        trainers["TRL defaults"] = train_trl

    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in trainers}
    for _ in range(args.repeats):
        for name, train in trainers.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                runs[name].append(pool.submit(measure, train, flags, pairs).result())
            print(f"{name}: {runs[name][-1]}", flush=True)
    chip = torch.cuda.get_device_name() if torch.cuda.is_available() else torch.backends.cpu.get_cpu_capability()
    print(f"\n{len(pairs)} pairs, {tokens(pairs)} tokens, {torch.get_num_threads()} threads, {chip}")
    report(runs)


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
