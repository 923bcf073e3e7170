"""Time everything around training: start-up, reading data, sampling, judging and scoring.

The plain loops get the same faster layers as ours, so a ratio shows the batching and not the matrix kernels.

    python -m benchmarks.width --dataset pairs.jsonl
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import tyro

import online_dpo_cov as dpo
from dpo_cov_extras.files import read_rows


@dataclass
class Args:
    dataset: str
    """any preference data that the trainers read; its rows are repeated to reach each size"""
    parts: tuple[Literal["start", "read", "sample", "judge", "score"], ...] = ()
    """what to time; by default everything"""
    model: str = dpo.Args.model
    """a chat model"""
    sizes: tuple[int, ...] = (6_000, 60_000)
    """numbers of pairs to read"""
    prompts: int = 32
    """prompts to sample from, and twice the number of pairs to judge"""
    max_new_tokens: int = 128
    """most tokens in a sampled reply"""


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def command(*words: Any, until: str | None = None) -> str:
    """Seconds and peak memory (Linux) of a script, to its end or to the first line that holds `until`.

    The peak cannot read below this process's own, which the child inherits.
    """
    start, flags = time.perf_counter(), [sys.executable, "-u", *map(str, words)]
    process = subprocess.Popen(flags, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
    if any(until and until in line for line in process.stdout or []):
        process.kill()
    _, status, usage = os.wait4(process.pid, 0)
    seconds, code = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
    return f"{seconds:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB, exit {code}"


def start(args: Args, folder: Path) -> None:
    for script in sorted(Path().glob("*.py")):
        print(script, "--help:", command(script, "--help"), "| refused flag:", command(script, "--seed", "-1"))


def read(args: Args, folder: Path) -> None:
    lines = [json.dumps(row) + "\n" for row in read_rows(args.dataset)]
    for size in args.sizes:
        with open(folder / "pairs.jsonl", "w") as file:
            file.writelines(islice(cycle(lines), size))
        flags = "--model", args.model, "--dataset", folder / "pairs.jsonl", "--output-dir", folder / f"run_{size}"
        print(f"read and tokenize {size} pairs:", command("offline_dpo_cov.py", *flags, until=" pairs"))


def score(args: Args, folder: Path) -> None:
    rng = np.random.default_rng(0)
    table = np.column_stack([np.arange(1610) % 805, rng.normal(size=(1610, 2)), rng.random(1610)])
    header = "index,std_delta_len,instruction_difficulty,preference"
    np.savetxt(folder / "gamed.csv", table, delimiter=",", header=header, comments="")
    table = np.column_stack([np.arange(805), 1 + rng.random(805) ** 4, rng.integers(100, 3000, (805, 2))])
    files = [folder / f"model_{i}.csv" for i in range(20)]
    for file in files:
        np.savetxt(file, table, "%d,%f,%d,%d", header="index,preference,len_1,len_2", comments="")
    for count in 1, 20:
        flags = "--annotations", *files[:count], "--df-gamed", folder / "gamed.csv", "--output-dir", folder / str(count)
        print(f"score {count} x 805 annotations:", command("eval_alpaca.py", *flags))


def plain_generate(model: Any, prompts: list[list[int]], **options: Any) -> None:
    """The loop that most people write: 16 prompts at a time, in the file's order."""
    for batch in dpo.chunks(prompts, 16):
        inputs = dpo.left_padded(batch, model.device)
        model.generate(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"], **options)


def read_examples(args: Args, count: int) -> tuple[dpo.Args, dpo.Chat, list[dpo.Example]]:
    flags = dpo.OnlineArgs(model=args.model, dataset=args.dataset)
    chat = dpo.Chat(args.model, flags)
    return flags, chat, list(islice(dpo.Data(flags, chat).read(), count))


def sample(args: Args, folder: Path) -> None:
    _, chat, examples = read_examples(args, args.prompts)
    writer = dpo.Writer(chat.load_model(chat.dtype), chat, 1.0)
    prompts, most = [chat.encode(example.text) for example in examples], args.max_new_tokens
    plain_generate(writer.model, prompts[:1], max_new_tokens=2)  # neither side pays for the first touch of the weights
    ours, replies = timed(lambda: list(writer.generate([(ids, most, str(i)) for i, ids in enumerate(prompts)])))
    torch.manual_seed(0)
    theirs, _ = timed(lambda: plain_generate(writer.model, prompts, do_sample=True, top_k=0, max_new_tokens=most))
    tokens = sum(len(reply["ids"]) for _, reply in replies)
    print(f"{len(prompts)} replies, {tokens} tokens: {ours:.1f} s; plain generate {theirs:.1f} s, {theirs / ours:.1f}x")


def judge(args: Args, folder: Path) -> None:
    flags, chat, examples = read_examples(args, args.prompts // 2)
    rater: Any = dpo.ModelJudge(args.model, flags, dpo.Cache(folder / "judgements"), None)
    model = rater.load()
    rater.load = lambda: model
    rater.read_written = lambda *_: []  # time the one pass that both sides make, even if this model then rambles
    texts = [[chat.control.sub("", reply) for reply in example.replies] for example in examples]
    pairs = [rater.escape(example.prompt, *two) for example, two in zip(examples, texts) if len(two) == 2]
    jobs = [job for prompt, a, b in pairs for job in ((prompt, a, b), (prompt, b, a))]
    ours, _ = timed(lambda: list(rater.compare(jobs)))
    questions = [chat.encode(chat.render(rater.fill(*job))) for job in jobs]
    theirs, _ = timed(lambda: plain_generate(model, questions, do_sample=False, max_new_tokens=1))
    print(f"judge {len(pairs)} pairs in both orders: {ours:.1f} s; plain generate {theirs:.1f} s, {theirs / ours:.1f}x")


def main(args: Args) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for part in start, read, score, sample, judge:  # the scripts first, while this process is small
            if not args.parts or part.__name__ in args.parts:
                part(args, Path(folder))


if __name__ == "__main__":
    main(tyro.cli(Args, description=__doc__))
