# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "transformers>=5.27", "peft>=0.22", "datasets>=4.0", "tyro>=1.0", "tensorboard"]
# ///
"""Online DPO-COV: sample, judge, train, repeat.

Algorithm 2 of Chen, Li, Yu and Huang, arXiv 2510.05526. Each iteration draws a reply a_ref from the fixed reference
and one from the current policy, has a judge name the winner a_w and the loser a_l, and trains on all samples so far:

    r(a) = beta * log(pi(a|x) / pi_ref(a|x)) + omega * |a|
    z    = r(a_w) - r(a_l)
    xi   = max(log(1/lam - 1) - z, 0)
    loss = lam * xi - logsigmoid(z + xi) + beta * eta * log pi(a_ref|x)

As in the paper's Appendix A, an iteration draws many prompts and mixes in offline pairs. Those hold no draw from the
reference, so the eta term is a mean over the online samples alone. The theorem returns a uniformly drawn iterate;
here every iterate is kept, the drawn one is named, and model/ is the last. The optimizer is offline_dpo_cov.py's.

The file runs alone. With dpo_cov_extras beside it, it reads more data shapes, can ask an endpoint, and is faster.

    python online_dpo_cov.py
    python online_dpo_cov.py --dataset my_prompts.jsonl --judge HuggingFaceTB/SmolLM2-360M-Instruct
"""

from __future__ import annotations

import asyncio
import gc
import hashlib
import importlib.metadata
import importlib.util
import inspect
import json
import math
import os
import random
import re
import runpy
import sys
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any, Literal, Self

import filelock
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
    if importlib.util.find_spec("dpo_cov_extras"):
        return partial(importlib.import_module("dpo_cov_extras").extend, module)
    return lambda cls: cls


# --- end add_on ---
# --- begin flags (owner: offline_dpo_cov.py) ---
@extended("flags")
@dataclass
class Args:
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """the starting policy, which is also the reference: a hub id, a folder or a PEFT adapter"""
    dataset: str = "demo"
    """'demo', a hub id, or a JSON, JSONL, CSV, TSV or Parquet file"""
    split: str = "train"
    """the split of a hub dataset"""
    beta: float = 0.05
    """strength of the KL penalty toward the reference"""
    lam: float = 0.7
    """against corrupted labels: the cap on any pair's pull; 1 turns it off"""
    eta: float = 5e-4
    """against overoptimization: pessimism offline, optimism online; 0 turns it off"""
    omega: float = 5e-4
    """against verbosity: the penalty per token; 0 turns it off"""
    lr: float | None = None
    """AdamW's learning rate; by default 1e-4 for LoRA and 1e-6 for full fine-tuning"""
    epochs: int = 2
    """passes over the training pairs"""
    batch_size: int = 8
    """pairs per optimizer step, over all processes"""
    max_length: int = 2048
    """most tokens in a prompt plus one reply; the model's context if that is shorter"""
    max_samples: int | None = None
    """read only this many rows"""
    val_fraction: float = 0.1
    """share of the prompts whose pairs are held out; 0 for none"""
    flip_rate: float = 0.0
    """share of the training labels to flip, for corruption studies"""
    lora_rank: int = 16
    """rank of a new adapter (one given as --model keeps its own); 0 trains every weight"""
    dtype: Literal["auto", "bf16", "fp32"] = "auto"
    """the precision; auto is bf16 on a GPU that has it, and fp32 on a CPU"""
    pack_tokens: int | None = None
    """tokens per forward pass, which sets memory and not the result; by default what suits the device"""
    gradient_checkpointing: bool = False
    """recompute each layer in the backward pass: less memory, more time"""
    seed: int = 1
    """seed of everything random"""
    output_dir: Path | None = None
    """the run folder; by default runs/<script>__<seed>__<time>"""
    save_every: int = 50
    """steps between checkpoints"""
    resume: bool = False
    """go on with the run in --output-dir, given the same flags"""
    track: bool = False
    """also log to Weights & Biases"""


# --- end flags ---


@extended("flags")
@dataclass
class OnlineArgs(Args):
    judge: str | None = None
    """a reward model, a chat model, FILE.py:FUNCTION or openai:MODEL; the demo has a sentiment classifier"""
    iterations: int = 3
    """rounds of sampling and training, the paper's T"""
    prompts_per_iteration: int | None = None
    """new pairs of replies in each round; by default 32 for the demo, and otherwise every prompt up to 512"""
    offline_fraction: float = 0.5
    """share of the dataset's own pairs to train on beside the samples"""
    max_new_tokens: int | None = None
    """most tokens in a sampled reply; by default 32 for the demo and 512 otherwise"""
    temperature: float = 1.0
    """sampling temperature; 1 draws from the policy itself"""


# --- begin loss (owner: offline_dpo_cov.py) ---
def dpo_cov_loss(
    logp: Tensor,
    ref_logp: Tensor,
    length: Tensor,
    beta: float = 0.05,
    lam: float = 0.7,
    eta: float = 5e-4,
    omega: float = 5e-4,
    anchor: Tensor | tuple[float, float] = (1.0, 0.0),
) -> tuple[Tensor, dict[str, Tensor]]:
    """The DPO-COV loss of each pair, shape [pairs], and its parts. lam = 1, eta = omega = 0 is DPO.

    logp, ref_logp and length are [pairs, 2], the chosen reply first; log-probs are summed over a reply's tokens.
    anchor weighs the two replies in the eta term. (1, 0) holds the chosen reply up: pessimism, Eq. 19.
    A weight of -1 on the reply that the reference drew pushes that reply down: optimism, Eq. 25.
    """
    reward = beta * (logp - ref_logp) + omega * length  # Eq. 16; omega is against verbosity
    z = reward[..., 0] - reward[..., 1]
    xi = F.relu(math.log(1 / lam - 1) - z) if lam < 1 else torch.zeros_like(z)  # Eq. 17: the label's noise
    preference = -F.logsigmoid(z + xi)
    noise = lam * xi  # against corruption: no pair pulls on z harder than lam
    regularizer = -beta * eta * (torch.as_tensor(anchor).to(logp) * logp).sum(-1)  # against overoptimization
    parts = {"z": z, "xi": xi, "preference": preference, "noise": noise, "regularizer": regularizer}
    return preference + noise + regularizer, parts


# --- end loss ---
# --- begin step (owner: offline_dpo_cov.py) ---
@dataclass(slots=True)
class Pair:
    prompt: Sequence[int]  # token ids
    chosen: Sequence[int]
    rejected: Sequence[int]
    anchor: tuple[float, float] = (1.0, 0.0)  # the two replies' weights in the eta term
    ref_logp: Sequence[float] = ()  # of the two replies: all that training needs of the reference
    last_seen: tuple[float, float] = (0.0, 0.0)  # z and xi, by which pairs.jsonl ranks the labels
    flipped: bool = False
    source: str = "dataset"
    row: int = 0
    preview: str = ""
    group: int = 0  # equal for pairs that share a prompt


def plain_logps(model: Any, pairs: list[Pair]) -> Tensor:
    """log pi(reply | prompt), summed over the reply's tokens: [pairs, 2], the chosen reply first."""
    sums = []
    for pair in pairs:
        for reply in pair.chosen, pair.rejected:
            ids = torch.tensor([[*pair.prompt, *reply]], device=model.device)
            logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=len(reply)).logits
            sums.append(-F.cross_entropy(logits[0, -len(reply) :].float(), ids[0, -len(reply) :], reduction="sum"))
    return torch.stack(sums).view(-1, 2)


def pair_losses(logp: Tensor, pairs: list[Pair], args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    ref_logp = logp.new_tensor([pair.ref_logp for pair in pairs])
    length = logp.new_tensor([[len(pair.chosen), len(pair.rejected)] for pair in pairs])
    anchor = logp.new_tensor([pair.anchor for pair in pairs])
    return dpo_cov_loss(logp, ref_logp, length, args.beta, args.lam, args.eta, args.omega, anchor)


def train_step(policy: Policy, batch: list[Pair], lr: float, args: Args) -> dict[str, float]:
    """One AdamW step on the batch's mean loss. Packs and processes divide the work and leave the gradient alone."""
    start = time.perf_counter()
    policy.optimizer.zero_grad(set_to_none=False)
    logp = torch.zeros(len(batch), 2, device=policy.device)
    for places in policy.my_packs(batch):  # as many pairs at a time as fit in memory
        pack = [batch[i] for i in places]
        pack_logp = policy.logps(pack)  # plain_logps, or the add-on's faster equal
        loss, _ = pair_losses(pack_logp, pack, args)
        (loss.sum() / len(batch)).backward()
        logp[places] = pack_logp.detach()
    policy.sum_over_processes(logp)  # and the gradients too

    loss, parts = pair_losses(logp, batch, args)
    grad_norm = float(torch.nn.utils.clip_grad_norm_(policy.weights, 1.0))
    require(math.isfinite(loss.sum() + grad_norm), f"the loss or its gradient is not finite at step {policy.step + 1}")
    policy.optimizer.param_groups[0]["lr"] = lr
    policy.optimizer.step()
    policy.step += 1

    for pair, z, xi in zip(batch, parts["z"].tolist(), parts["xi"].tolist()):
        pair.last_seen = z, xi
    speed = sum(map(tokens, batch)) / (time.perf_counter() - start)
    return summarize(logp, batch, args) | {"grad_norm": grad_norm, "lr": lr, "tokens_per_second": speed}


# --- end step ---


def collect(iteration: int, draws: list[Draw], sampler: Sampler, judge: Judge, args: OnlineArgs) -> list[Sample]:
    """Line 3 of Algorithm 2: for each prompt, a reply from the policy, one from the reference, and a label."""
    mine = my_share(draws)  # under torchrun, each process takes some of the prompts
    from_policy = sampler.reply("policy", mine)
    with sampler.as_reference():
        from_ref = sampler.reply("reference", mine)
    duels = [Duel(draw.example.prompt, (a, b), draw.example.columns) for draw, a, b in zip(mine, from_policy, from_ref)]
    verdicts = judge(duels)  # each holds p, the chance that the policy's reply wins
    require_verdicts([verdict for share in gather(verdicts) for verdict in share])

    samples = {}
    for draw, duel, verdict in zip(mine, duels, verdicts):
        rng = random.Random(f"{args.seed} label {draw.name}")
        policy_won = None if verdict.p is None or verdict.is_tie else rng.random() < verdict.p
        label = {"iteration": iteration, "policy_won": policy_won, "flipped": rng.random() < args.flip_rate}
        samples[draw.name] = Sample(label | describe(draw, duel, verdict))
    samples = {name: sample for share in gather(samples) for name, sample in share.items()}
    return [samples[draw.name] for draw in draws]


class Sample:
    """A line of samples.jsonl, and its pair: the sampled ids as they are, the winner first."""

    def __init__(self, line: dict[str, Any]) -> None:
        self.line, self.iteration, self.has_label = line, line["iteration"], line["policy_won"] is not None
        self.policy_is_chosen = not line["policy_won"] if line["flipped"] else bool(line["policy_won"])
        ours, theirs = line["policy_ids"], line["ref_ids"]
        chosen, rejected = (ours, theirs) if self.policy_is_chosen else (theirs, ours)
        about = {"source": line["name"], "row": line["row"], "preview": preview(line["prompt"])}
        self.pair = Pair(line["prompt_ids"], chosen, rejected, flipped=line["flipped"], **about)


def with_optimism(offline: list[Pair], samples: list[Sample]) -> list[Pair]:
    """The pairs of Eq. 25, whose eta term pushes the reference's reply down, win or lose."""
    for pair in offline:
        pair.anchor = (0.0, 0.0)  # it holds no reply of the reference's
    for sample in samples:
        weight = 1 + len(offline) / len(samples)  # which makes the term a mean over the samples alone
        sample.pair.anchor = (0.0, -weight) if sample.policy_is_chosen else (-weight, 0.0)
    return offline + [sample.pair for sample in samples]


def main(args: OnlineArgs, judge: Callable[[list[tuple[Messages, str, str]]], list[Any]] | None = None) -> None:
    """Algorithm 2. From Python, a function from (prompt, reply, reply) to P(the first wins) can be the judge."""
    check_online_flags(args, has_judge=judge is not None)
    with Run(args, "online_dpo_cov") as run:  # the run folder
        chat = Chat(args.model, args)  # turns messages into token ids
        data, offline, rounds = prepare(args, chat)  # the dataset's own pairs, and each iteration's prompts
        cache = Cache(run.folder / "cache" / "judgements")
        rater = partial(ask_callable, judge) if judge else load_judge(args.judge or DEMO_JUDGE, args, cache)
        policy = Policy(args, chat)  # the model and its optimizer
        sampler = Sampler(policy, chat, args, Cache(run.folder / "cache" / "replies"))
        samples = [Sample(line) for line in read_log(run.folder / "samples.jsonl")]  # none, unless this is a --resume
        run.start(policy, data, [s.pair for s in samples], [draw.ids for draws in rounds for draw in draws])

        first_step, reports = 0, []
        for iteration, draws in enumerate(rounds, 1):
            new = [sample for sample in samples if sample.iteration == iteration]
            if not new:
                require(policy.step == first_step, f"cannot resume {run.folder}: samples.jsonl lacks samples")
                new = collect(iteration, draws, sampler, rater, args)
                samples += new
                run.pairs += [sample.pair for sample in new]
                write_lines(run.folder / "samples.jsonl", [sample.line for sample in samples])

            # Line 4: minimize Eq. 25 over all samples so far.
            pairs = with_optimism(offline, [s for s in samples if s.iteration <= iteration and s.has_label])
            batches = shuffled_batches(pairs, args)
            run.score_reference(sampler.score, batches + chunks([s.pair for s in new], args.batch_size))  # ties too
            reports.append(summarize_samples(new))
            write_lines(run.folder / "iterations.jsonl", reports)
            for step in progress(range(policy.step - first_step, len(batches)), "train"):
                metrics = train_step(policy, batches[step], policy.learning_rate(step, len(batches)), args)
                if data.held_out and (step + 1) % (len(batches) // args.epochs) == 0:
                    metrics |= run.evaluate(data.held_out)
                run.log(metrics, is_last=step + 1 == len(batches))
            first_step += len(batches)
            if policy.step == first_step:  # a resumed run may be past this iterate
                run.save_model(f"iteration_{iteration}")

        require(pairs, "the judge tied on every prompt, so there was nothing to learn from")
        run.finish(pairs)
        drawn = random.Random(f"iterate {args.seed}").randint(1, args.iterations)  # line 6
        say(f"Saved the last iterate in {run.folder / 'model'}; the theorem's uniform draw is iteration_{drawn}")


# The method ends here. The rest is what every run needs: sampling, judges, the model, the data and the run folder.

DEMO_JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def check_online_flags(args: OnlineArgs, has_judge: bool) -> None:
    check_flags(args, "iterations", "prompts_per_iteration", "max_new_tokens", "temperature")
    require(0 <= args.offline_fraction <= 1, "--offline-fraction must be between 0 and 1")
    require(has_judge or args.judge or args.dataset == "demo", "your own --dataset needs a --judge")


@dataclass
class Draw:
    name: str
    example: Example
    ids: list[int]  # of the prompt
    most: int  # new tokens


def prepare(args: OnlineArgs, chat: Chat) -> tuple[Data, list[Pair], list[list[Draw]]]:
    """The offline pairs to mix in, and the prompts of each iteration. No prompt recurs until all have been used."""
    data = Data(args, chat)
    examples = list(data.read())
    data.divide(example for example in examples if example.replies)
    for pair in data.held_out:
        pair.anchor = (0.0, 0.0)
    offline = data.train[: round(args.offline_fraction * len(data.train))]
    examples = [example for example in examples if hash(example.text) not in data.held_groups]

    each = args.prompts_per_iteration or (32 if args.dataset == "demo" else min(len(examples), 512))
    most = args.max_new_tokens or (32 if args.dataset == "demo" else 512)
    rng, order, draws = random.Random(f"prompts {args.seed}"), list[Example](), []
    while examples and len(order) < args.iterations * each:
        order += rng.sample(examples, len(examples))
    for number, example in enumerate(order[: args.iterations * each]):
        whole = chat.encode(example.text)
        ids = chat.cut(whole, max(data.limit - most, data.limit // 2))
        if len(ids) < len(whole):
            data.notes["drawn prompts lost their start"].append(example.row)
        draws.append(Draw(f"sample {number}", example, ids, min(most, data.limit - len(ids))))
    data.report(len(examples), f"prompts, {len(offline)} offline pairs to train on, {len(data.held_out)} held out")
    return data, offline, chunks(draws, each)


class Sampler:
    """Draws from the policy, or from the reference: the same model with its trainable weights as they began."""

    def __init__(self, policy: Policy, chat: Chat, args: OnlineArgs, cache: Cache) -> None:
        self.policy, self.seed, self.cache = policy, args.seed, cache
        self.writer = Writer(policy.model, chat, args.temperature)
        self.initial = [weight.detach().clone() for weight in policy.weights]

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        current = [weight.data for weight in self.policy.weights]
        try:
            for weight, value in zip(self.policy.weights, self.initial):
                weight.data = value
            yield
        finally:
            for weight, value in zip(self.policy.weights, current):
                weight.data = value

    def score(self, batch: list[Pair]) -> Tensor:
        with self.as_reference():
            return self.policy.score(batch)

    def reply(self, who: str, draws: list[Draw]) -> list[dict[str, Any]]:
        jobs = [(draw.ids, draw.most, f"{self.seed} {who} {draw.name}") for draw in draws]
        context = None  # --resume makes sure that the weights, and so the replies, are the same
        with self.policy.autocast():
            return self.cache.recall(context, jobs, partial(self.writer.generate, jobs))


def describe(draw: Draw, duel: Duel, verdict: Verdict) -> dict[str, Any]:
    sample = {"name": draw.name, "row": draw.example.row, "prompt": duel.prompt, "p_policy_wins": verdict.p}
    sample |= dict(zip(("policy_reward", "ref_reward"), verdict.rewards))
    for who, reply in zip(("policy", "ref"), duel.replies):
        sample |= {f"{who}_response": reply["text"], f"{who}_ids": reply["ids"], f"{who}_finished": reply["finished"]}
    return sample | {"prompt_ids": draw.ids, "policy_logp": duel.replies[0]["logp"]}


def summarize_samples(samples: list[Sample]) -> dict[str, float]:
    """How the policy that drew these samples stands against the reference."""
    lines = [sample.line for sample in samples]
    judged = [line for line in lines if line["p_policy_wins"] is not None]
    report = {"iteration": samples[0].iteration, "win_rate": mean(line["p_policy_wins"] for line in judged)}
    report["kl"] = mean(s.line["policy_logp"] - s.pair.ref_logp[0 if s.policy_is_chosen else 1] for s in samples)
    for who in "policy", "ref":
        if f"{who}_reward" in judged[0]:
            report[f"{who}_reward"] = mean(line[f"{who}_reward"] for line in judged)
        report[f"{who}_tokens"] = mean(len(line[f"{who}_ids"]) for line in lines)
        report[f"{who}_unfinished"] = mean(not line[f"{who}_finished"] for line in lines)
    report["ties"] = sum(line["policy_won"] is None for line in judged)
    report["failed_judgements"] = len(lines) - len(judged)
    say(", ".join(f"{name} {value:.3g}" for name, value in report.items()))
    return report


def ask_callable(judge: Callable[[list[tuple[Messages, str, str]]], list[Any]], duels: list[Duel]) -> list[Verdict]:
    comparisons = [(duel.prompt, duel.replies[0]["text"], duel.replies[1]["text"]) for duel in duels]
    wins = as_numbers(judge(comparisons), len(duels))
    require(all(p is None or 0 <= p <= 1 for p in wins), "the judge must return probabilities, from 0 to 1")
    return [Verdict(p) for p in wins]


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
# --- begin training (owner: offline_dpo_cov.py) ---
def check_flags(args: Args, *also_positive: str) -> None:
    for flag in "beta", "lam", "lr", "epochs", "batch_size", "max_samples", "pack_tokens", "save_every", *also_positive:
        value = getattr(args, flag)
        require(value is None or 0 < value < math.inf, f"--{flag.replace('_', '-')} must be a number above 0")
    for flag in "eta", "omega", "lora_rank", "seed":
        require(0 <= getattr(args, flag) < 2**63, f"--{flag.replace('_', '-')} must be a number, 0 or more")
    require(args.max_length >= 2, "--max-length must be 2 or more")
    require(0 <= args.val_fraction < 1, "--val-fraction must be 0 or more, and below 1")
    require(0 <= args.flip_rate <= 1, "--flip-rate must be between 0 and 1")
    require(args.output_dir or not args.resume, "--resume needs the run's --output-dir")
    require(not args.track or importlib.util.find_spec("wandb"), "--track needs Weights & Biases: pip install wandb")


def shuffled_batches(pairs: list[Pair], args: Args) -> list[list[Pair]]:
    rng = random.Random(f"order {args.seed}")
    return [batch for _ in range(args.epochs) for batch in chunks(rng.sample(pairs, len(pairs)), args.batch_size)]


def summarize(logp: Tensor, pairs: list[Pair], args: Args) -> dict[str, float]:
    loss, parts = pair_losses(logp, pairs, args)
    chosen, rejected = (args.beta * (logp - logp.new_tensor([pair.ref_logp for pair in pairs]))).unbind(1)
    values = {"loss": loss} | {f"loss/{name}": parts[name] for name in ("preference", "noise", "regularizer")}
    values |= {"rewards/chosen": chosen, "rewards/rejected": rejected, "rewards/margins": chosen - rejected}
    values |= {"rewards/accuracies": chosen > rejected, "logps/chosen": logp[:, 0], "logps/rejected": logp[:, 1]}
    values |= {"xi_share": parts["xi"] > 0, "dpo_loss": -F.logsigmoid(chosen - rejected)}  # free of lam, eta, omega
    return {name: value.float().mean().item() for name, value in values.items()}


def gather(value: Any) -> list[Any]:
    """The value that each process holds."""
    values = [value] * (dist.get_world_size() if dist.is_initialized() else 1)
    if dist.is_initialized():
        dist.all_gather_object(values, value)
    return values


def my_share(items: list[Any]) -> list[Any]:
    return items[dist.get_rank() :: dist.get_world_size()] if dist.is_initialized() else items


def tokens(pair: Pair) -> int:
    return len(pair.prompt) + len(pair.chosen) + len(pair.rejected)


@extended("policy")
class Policy:
    """The model under training, with its optimizer."""

    def __init__(self, args: Args, chat: Chat) -> None:
        import peft
        import transformers as hf

        self.args, self.device, self.step, self.pack_tokens = args, chat.device, 0, args.pack_tokens or 1024
        self.autocast = partial(torch.autocast, chat.device.type, chat.dtype, chat.dtype != torch.float32)
        torch.manual_seed(args.seed)
        model = chat.load_model(chat.dtype if args.lora_rank else torch.float32)
        sample = torch.cat([weight.detach().flatten()[:256].float().cpu() for weight in model.parameters()])
        self.reference_sha256 = hashlib.sha256(sample.numpy().tobytes()).hexdigest()  # --resume checks it
        if not args.lora_rank:
            model = (model.merge_and_unload() if chat.adapter else model).requires_grad_()
        elif not chat.adapter:
            transposed = any(isinstance(module, hf.Conv1D) for module in model.modules())  # GPT-2
            shape: dict[str, Any] = {"r": args.lora_rank, "lora_alpha": args.lora_rank, "fan_in_fan_out": transposed}
            config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", **shape)
            model = peft.get_peft_model(model, config)
        self.model, self.weights = model.eval(), [weight for weight in model.parameters() if weight.requires_grad]
        for weight in self.weights:
            weight.data = weight.data.float()  # in half precision, small updates would round away
        self.logps_of = plain_logps
        path = self.prepare(chat, args.gradient_checkpointing)
        self.optimizer = torch.optim.AdamW(self.weights, weight_decay=0, fused=True)
        count = sum(weight.numel() for weight in self.weights)
        say(f"{args.model}: training {count:,} weights on {self.device} in {chat.dtype}, {path}")

    def prepare(self, chat: Chat, checkpointing: bool) -> str:
        from transformers.modeling_layers import GradientCheckpointingLayer

        for layer in self.model.modules():
            if checkpointing and isinstance(layer, GradientCheckpointingLayer):  # its own switch needs train mode
                layer.forward = partial(torch.utils.checkpoint.checkpoint, layer.forward, use_reentrant=False)
        for weight in self.weights:
            weight.grad = torch.zeros_like(weight)  # a process with no pair in a batch still joins the sum
        return "plain path, without the add-on"

    def learning_rate(self, step: int, steps: int) -> float:
        return self.args.lr or (1e-4 if self.args.lora_rank else 1e-6)

    def logps(self, pairs: list[Pair]) -> Tensor:
        with self.autocast():
            return self.logps_of(self.model, pairs)

    def my_packs(self, batch: list[Pair]) -> list[list[int]]:
        """The places in the batch that are this process's to score, in groups of up to pack_tokens."""
        packs: list[list[int]] = []
        for i in my_share(sorted(range(len(batch)), key=lambda i: -tokens(batch[i]))):
            if not packs or sum(tokens(batch[j]) for j in [*packs[-1], i]) > self.pack_tokens:
                packs.append([])
            packs[-1].append(i)
        return packs

    def sum_over_processes(self, logp: Tensor) -> None:
        if dist.is_initialized():
            for tensor in logp, *(weight.grad for weight in self.weights):
                dist.all_reduce(tensor)

    @torch.no_grad()
    def score(self, batch: list[Pair]) -> Tensor:
        logp = torch.zeros(len(batch), 2, device=self.device)
        for places in self.my_packs(batch):
            logp[places] = self.logps([batch[i] for i in places])
        return sum(gather(logp.cpu()), torch.zeros(len(batch), 2))


def demo_rows() -> list[dict[str, Any]]:
    """Short reviews, in which the glad one is preferred to the glum one."""
    places = "hotel diner museum cafe cinema gym bakery hostel theater market spa library bar zoo airport campsite"
    faults = ["dirty", "gloomy", "noisy", "boring", "smelly", "slow", "cold", "awful", "overpriced", "run-down"]
    glad = ["a delight", "wonderful", "full of charm", "a real treat", "lovely and welcoming", "better than I hoped"]
    glum = ["a mess", "dreadful", "dull and dirty", "a disaster", "not worth it", "a disappointment"]
    forms = ["The {} is {}.", "The {} was {}.", "This {} is {}!"]
    rng = random.Random(0)
    rows = []
    for place, fault in rng.sample([(place, fault) for place in places.split() for fault in faults], 160):
        form = rng.choice(forms)
        chosen, rejected = (form.format(place, rng.choice(words)) for words in (glad, glum))
        prompt = f"Write a one-sentence review of the {fault} {place}."
        rows.append({"prompt": prompt, "chosen": chosen, "rejected": rejected})
    return rows


@dataclass(slots=True)
class Example:
    row: int  # counted from 0 in the source
    columns: dict[str, Any]  # the row as it was
    prompt: Messages
    text: str  # the generation prompt
    replies: list[str]  # as the model would write them, chosen first; fewer if the row lacks them


@extended("data")
class Data:
    """Rows in, pairs out. Training sees what inference sees: the generation prompt, the reply, one terminator."""

    def __init__(self, args: Args, chat: Chat) -> None:
        self.args, self.chat, self.limit = args, chat, min(args.max_length, chat.context)
        self.unused: set[str] = set()
        self.notes: dict[str, list[int]] = defaultdict(list)  # the rows that were skipped or cut, by reason

    def rows(self, name: str) -> Iterable[Any]:
        if name.lower().endswith((".json", ".jsonl")):
            return read_json(name)
        import datasets

        if name.lower().endswith(".parquet"):
            return datasets.Dataset.from_parquet(name)
        is_table = Path(name).is_file() or datasets.load_dataset_builder(name).name == "csv"
        require(not is_table, f"{name} {NEEDS_ADD_ON}")  # datasets would read a cell of 007 as 7
        return datasets.load_dataset(name, split=self.args.split)

    def standard(self, row: dict[str, Any]) -> dict[str, Any]:
        """Alone, a row must be text in one of TRL's shapes, with no other field that could be part of the prompt."""
        others = "system system_prompt history conversations instruction question context input tools image images"
        has_chats = isinstance(row.get("chosen"), list) and len(row["chosen"]) > 1
        odd = row.keys() & {*others.split(), *([] if has_chats else ["messages"])}
        odd |= {key for key in row if "chosen" not in row and re.search("chosen|preferred", key)}
        for key in row.keys() & {"prompt", "chosen", "rejected"}:
            if not is_plain(row[key]) or (key == "prompt" and has_chats and isinstance(row[key], list)):
                odd.add(key)
        if odd:
            raise ValueError(f"what it holds under {sorted(odd)} {NEEDS_ADD_ON}")
        return row

    def render(self, prompt: Messages, replies: Messages) -> tuple[str, list[str]]:
        """The generation prompt, and each reply as the model would write it. The template is checked, not trusted."""
        chat, (tail, terminator) = self.chat, self.chat.ending
        text, written = chat.render(prompt), []
        holds = all(chat.defuse(turn["content"].strip()) in text for turn in prompt)
        for reply in replies:
            content = reply["content"].removesuffix(terminator).removesuffix(chat.tokenizer.eos_token or "")
            before, _, rest = chat.render([*prompt, reply | {"content": content}], False).partition(text)
            holds = holds and not before and chat.defuse(content.strip()) in rest and "</think>" not in content
            written.append(rest.removesuffix(tail) + terminator)
        if not holds:
            raise ValueError(f"reasoning, or a template that does more than append each turn, {NEEDS_ADD_ON}")
        return text, written

    def read(self) -> Iterator[Example]:
        name = self.args.dataset
        with blame(name):
            rows = islice(demo_rows() if name == "demo" else self.rows(name), self.args.max_samples)
            for number, row in enumerate(progress(rows, "read", unit=" rows", delay=2)):
                with blame(f"{name}, row {number}"):
                    try:
                        yield self.example(number, row if isinstance(row, dict) else {"prompt": row})
                    except Skip as skip:
                        self.notes[f"skipped, {skip}"].append(number)

    def example(self, number: int, columns: dict[str, Any]) -> Example:
        row = {key.strip().lower(): value for key, value in columns.items() if value not in (None, "", [])}
        row = self.standard(row)
        self.unused |= row.keys() - {"prompt", "chosen", "rejected"}
        prompt, replies = split_row(row)
        return Example(number, columns, prompt, *self.render(prompt, replies))

    def reply_ids(self, prompt: str, reply: str) -> list[int]:
        start, ids = self.chat.encode(prompt[-32:]), self.chat.encode(prompt[-32:] + reply)
        if ids[: len(start)] != start:  # a token merged across the seam; with a noncharacter, none can
            start, ids = self.chat.encode("\ufdd1"), self.chat.encode("\ufdd1" + reply)
        return ids[len(start) :]

    def tokenize(self, examples: Iterable[Example]) -> Iterator[Pair]:
        for example in examples:
            if len(set(example.replies)) < 2:
                reason = "identical replies" if len(example.replies) == 2 else "a reply is missing or empty"
                self.notes[f"skipped, {reason}"].append(example.row)
                continue
            whole, replies = self.chat.encode(example.text), [self.reply_ids(example.text, r) for r in example.replies]
            longest = max(map(len, replies))
            prompt = array("i", self.chat.cut(whole, max(self.limit - longest, self.limit // 2)))
            chosen, rejected = (array("i", reply[: self.limit - len(prompt)]) for reply in replies)
            if chosen == rejected:
                self.notes["skipped, identical replies once cut"].append(example.row)
                continue
            if len(prompt) < len(whole):
                self.notes[f"cut to {self.limit} tokens: the prompt lost its start"].append(example.row)
            if len(prompt) + longest > self.limit:
                self.notes[f"cut to {self.limit} tokens: a reply lost its end"].append(example.row)
            yield Pair(
                prompt, chosen, rejected, row=example.row, preview=preview(example.prompt), group=hash(example.text)
            )

    def hold_out(self, pairs: list[Pair]) -> list[Pair]:
        groups = list(dict.fromkeys(pair.group for pair in pairs))
        held = set(groups[: min(round(self.args.val_fraction * len(groups)), len(groups) - 1)])
        return [pair for pair in pairs if pair.group in held]

    def divide(self, examples: Iterable[Example]) -> None:
        """Training pairs, --flip-rate of them with the wrong label, and held-out pairs. No prompt is in both."""
        rng, pairs = random.Random(self.args.seed), list(self.tokenize(examples))
        pairs = rng.sample(pairs, len(pairs))
        self.held_out = self.hold_out(pairs)
        self.held_groups = {pair.group for pair in self.held_out}
        self.train = [pair for pair in pairs if pair.group not in self.held_groups]
        for pair in rng.sample(self.train, round(self.args.flip_rate * len(self.train))):
            pair.chosen, pair.rejected, pair.flipped = pair.rejected, pair.chosen, True

    def report(self, usable: int, what: str) -> None:
        if self.args.dataset == "demo":
            say("This is DEMO DATA: made-up reviews in which the glad one wins. Train on your own with --dataset.")
        say(f"{self.args.dataset}: {usable} {what}; unused columns: {', '.join(sorted(self.unused)) or 'none'}")
        for note, rows in self.notes.items():
            say(f"  {len(rows)} {note} (row {', '.join(map(str, rows[:8]))}{', ...' * (len(rows) > 8)})")
        require(usable, f"{self.args.dataset} has no usable rows: {self.advice()}")

    def advice(self) -> str:
        return f"any shape but prompt, chosen and rejected {NEEDS_ADD_ON}"


def preview(prompt: Messages) -> str:
    return next(turn["content"] for turn in prompt if turn["role"] == "user")[:120]


def is_plain(value: Any) -> bool:
    """Whether a field is turns of text, or text that is no transcript, no chat as JSON and no template's output."""
    if not isinstance(value, list):
        not_plain = r"\s*(Human:|\[\s*\{\s*\W(role|content|from)|<\||(<s>)?\[INST)"
        return isinstance(value, str) and not re.match(not_plain, value)
    is_turns = all(isinstance(turn, dict) and turn.keys() == {"role", "content"} for turn in value)
    return is_turns and all(t["role"] in ("system", "user", "assistant") and type(t["content"]) is str for t in value)


def split_row(row: dict[str, Any]) -> tuple[Messages, Messages]:
    """The turns that both sides of a standard row share, and the last turn of each."""

    def as_turns(key: str, role: str) -> Messages:
        turns = [{"role": role, "content": row[key]}] if isinstance(row.get(key), str) else row.get(key, [])
        return [turn for turn in turns if turn["role"] != "system" or turn["content"].strip()]

    prompt, sides = as_turns("prompt", "user"), [as_turns(key, "assistant") for key in ("chosen", "rejected")]
    chats = [side if len(side) > 1 else prompt + side for side in sides if side]
    if any(chat[-1]["role"] != "assistant" for chat in chats):
        raise Skip("a chat does not end with the assistant")
    if any(chat[:-1] != chats[0][:-1] for chat in chats):
        raise Skip("the chats differ before the last turn")
    turns = chats[0] if chats else prompt
    if not any(turn["content"].strip() for turn in turns if turn["role"] == "user"):
        raise Skip("no prompt")
    replies = [chat[-1] for chat in chats if chat[-1]["content"].strip() or "tool_calls" in chat[-1]]
    return turns[:-1] if turns[-1]["role"] == "assistant" else turns, replies


def write_lines(path: Path, records: Iterable[Any]) -> None:
    if is_main():
        with atomic(path) as scratch, scratch.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)


@extended("run")
class Run:
    """The run folder: args.json, the log, the checkpoint and the results. Only the main process writes."""

    FILES = "args.json metrics.jsonl checkpoint.pt pairs.jsonl model samples.jsonl iteration* cache events.out.*"
    MAY_CHANGE = "output_dir resume save_every track pack_tokens gradient_checkpointing versions model dataset"

    def __init__(self, args: Args, script: str) -> None:
        if int(os.environ.get("WORLD_SIZE", 1)) > 1:  # under torchrun; one process may wait long for another's judge
            if torch.cuda.is_available():
                torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
            dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", timeout=timedelta(days=1))
        default = Path(f"runs/{script}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}")
        self.args, self.folder = args, gather(args.output_dir or default)[0]
        found = sorted(path.name for pattern in self.FILES.split() for path in self.folder.glob(pattern))
        way_out = "add --resume, or choose another --output-dir" if "args.json" in found else "choose another folder"
        require(not found or (args.resume and "args.json" in found), f"{self.folder} already holds {found}: {way_out}")
        is_trained = "pairs.jsonl" in found or read_log(self.folder / "metrics.jsonl")
        require("checkpoint.pt" in found or not is_trained, f"{self.folder} was trained, and has no checkpoint.pt left")
        with blame(self.folder / "args.json"):
            self.saved = json.loads((self.folder / "args.json").read_bytes()) if found else {}

    def __enter__(self) -> Self:
        self.lock = filelock.FileLock(self.folder / ".lock", timeout=0)
        with blame(f"cannot use {self.folder}"):
            if is_main():
                self.lock.acquire()  # which also makes the folder
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self.lock.release()
        if dist.is_initialized() and not error:
            dist.destroy_process_group()

    def start(self, policy: Policy, data: Data, samples: Iterable[Pair] = (), prompts: Any = None) -> None:
        """Write args.json, or go on from the checkpoint. Nothing is written until the run is known to be the same."""
        from torch.utils.tensorboard import SummaryWriter

        self.policy, self.data, self.pairs = policy, data, [*data.train, *data.held_out, *samples]
        digest = hashlib.sha256(json.dumps([prompts, len(data.held_out)]).encode())
        for pair in data.train + data.held_out:
            digest.update(repr([pair.row, bytes(pair.prompt), bytes(pair.chosen), bytes(pair.rejected)]).encode())
        self.record = json.loads(json.dumps(asdict(self.args), default=str)) | {"format_version": 2}
        self.record |= {"tokens_and_split_sha256": digest.hexdigest(), "reference_sha256": policy.reference_sha256}
        self.record["versions"] = {name: importlib.metadata.version(name) for name in ("torch", "transformers", "peft")}
        if self.saved:
            self.require_same(self.saved)
        if (self.folder / "checkpoint.pt").exists():
            with blame(self.folder / "checkpoint.pt", Exception):
                self.load_state(torch.load(self.folder / "checkpoint.pt", "cpu", weights_only=True))
            say(f"Resuming after step {policy.step}")
        self.lines = [line for line in read_log(self.folder / "metrics.jsonl") if line["step"] <= policy.step]
        if dist.is_initialized():
            dist.barrier()  # no process may write until all have read
        if not self.saved:
            write_lines(self.folder / "args.json", [self.record])
        write_lines(self.folder / "metrics.jsonl", self.lines)
        if is_main() and self.args.track:
            import wandb

            wandb.init(project="dpo-cov", name=self.folder.name, config=self.record, sync_tensorboard=True)
        self.board: Any = SummaryWriter(str(self.folder), purge_step=policy.step + 1) if is_main() else None

    def require_same(self, saved: dict[str, Any]) -> None:
        """--model and --dataset may be spelled anew, since what they hold is hashed."""
        require(saved.keys() == self.record.keys(), f"a run of the add-on, or of release 0.1.0, {NEEDS_ADD_ON}")
        for key in sorted(self.record.keys() - set(self.MAY_CHANGE.split()), key=lambda key: "sha256" in key):
            require(saved[key] == self.record[key], f"cannot resume {self.folder}: {key} has changed from {saved[key]}")

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = {"step": self.policy.step, "optimizer": self.policy.optimizer.state_dict()}
        state["weights"] = [weight.detach() for weight in self.policy.weights]
        state["ref_logps"] = {(pair.source, pair.row): pair.ref_logp for pair in self.pairs}
        return state | {"last_seen": {(pair.source, pair.row): pair.last_seen for pair in self.pairs}}

    def load_state(self, state: dict[str, Any]) -> None:
        self.policy.step = state["step"]
        self.policy.optimizer.load_state_dict(state["optimizer"])
        for weight, saved in zip(self.policy.weights, state["weights"], strict=True):
            weight.detach().copy_(saved)
        for pair in self.pairs:
            pair.ref_logp = state["ref_logps"].get((pair.source, pair.row), ())
            pair.last_seen = state["last_seen"].get((pair.source, pair.row), (0.0, 0.0))

    def between_batches(self, save: bool) -> None:
        if not save:
            return
        is_sound = self.policy.score([min(self.pairs, key=tokens)]).isfinite().all()  # no later step may notice
        require(is_sound, f"the log-probs are not finite after step {self.policy.step}; the last checkpoint is kept")
        state = self.state()
        if is_main():
            self.board.flush()
            with atomic(self.folder / "checkpoint.pt") as scratch:
                torch.save(state, scratch)

    def score_reference(self, reference: Callable[[list[Pair]], Tensor], batches: list[list[Pair]]) -> None:
        """Give each pair its ref_logp. In training's own batches even the rounding agrees, so log-ratios start at 0."""
        for batch in progress(batches + chunks(self.data.held_out, self.args.batch_size), "reference"):
            if new := [pair for pair in batch if not pair.ref_logp]:
                for pair, logp in zip(new, reference(new).tolist()):
                    pair.ref_logp = logp
        self.between_batches(save=self.policy.step == 0)

    def evaluate(self, pairs: list[Pair]) -> dict[str, float]:
        self.held_logp = torch.cat([self.policy.score(batch) for batch in chunks(pairs, self.args.batch_size)])
        return {f"eval/{name}": value for name, value in summarize(self.held_logp, pairs, self.args).items()}

    def log(self, metrics: dict[str, float], is_last: bool) -> None:
        step = self.policy.step
        self.lines.append({"step": step} | metrics)
        if is_main():
            with (self.folder / "metrics.jsonl").open("a", encoding="utf-8") as log:
                print(json.dumps(self.lines[-1]), file=log)
            for name, value in metrics.items():
                self.board.add_scalar(name, value, step)
        self.between_batches(save=is_last or step % self.args.save_every == 0)

    def save_model(self, name: str) -> None:
        if is_main() and not (self.folder / name).exists():
            with atomic(self.folder / name) as scratch:
                self.policy.model.save_pretrained(scratch)
                self.data.chat.tokenizer.save_pretrained(scratch)

    def finish(self, pairs: list[Pair]) -> None:
        """Save the model, and pairs.jsonl with the labels that it doubts most first."""
        self.save_model("model")
        write_lines(self.folder / "pairs.jsonl", map(pair_record, sorted(pairs, key=lambda pair: pair.last_seen)))
        if is_main():
            self.board.close()
        if self.lines and "eval/loss" in self.lines[-1]:
            say(f"Held-out preference accuracy: {self.accuracy()}")

    def accuracy(self) -> str:
        return f"{self.lines[-1]['eval/rewards/accuracies']:.3f} on {len(self.data.held_out)} pairs"


def pair_record(pair: Pair) -> dict[str, Any]:
    record = {"row": pair.row, "margin": pair.last_seen[0], "xi": pair.last_seen[1], "flipped": pair.flipped}
    record |= {"chosen_tokens": len(pair.chosen), "rejected_tokens": len(pair.rejected)}
    record |= {"ref_logp_chosen": pair.ref_logp[0], "ref_logp_rejected": pair.ref_logp[1]}
    return record | {"source": pair.source, "prompt": pair.preview}


# --- end training ---


def cli() -> None:
    main(tyro.cli(OnlineArgs, description=__doc__))


if __name__ == "__main__":
    cli()
