# /// script
# requires-python = ">=3.11"
# dependencies = ["torch>=2.11", "transformers>=5.27", "peft>=0.22", "datasets>=4.0", "tyro>=1.0", "tensorboard"]
# ///
"""Offline DPO-COV: DPO with three extra terms, against Corrupted labels, Overoptimization and Verbosity.

Algorithm 1 of Chen, Li, Yu and Huang, arXiv 2510.05526. For a prompt x whose reply a_w was preferred to a_l:

    r(a) = beta * log(pi(a|x) / pi_ref(a|x)) + omega * |a|
    z    = r(a_w) - r(a_l)
    xi   = max(log(1/lam - 1) - z, 0)
    loss = lam * xi - logsigmoid(z + xi) - beta * eta * log pi(a_w|x)

Unlike the paper, the default model is small and the default learning rate is one that suits LoRA. The paper leaves
open what is fixed here: no weight decay, no dropout, and gradients clipped to norm 1.

The file runs alone. With dpo_cov_extras beside it, it reads more kinds of data and model, takes the flags for them
(such as --columns, --load-in-4bit and --shard), and gets the same log-probs faster.

    python offline_dpo_cov.py --lam 0.7 --eta 5e-4 --omega 5e-4
    python offline_dpo_cov.py --model HuggingFaceTB/SmolLM2-360M-Instruct --dataset my_pairs.jsonl
"""

from __future__ import annotations

import gc
import hashlib
import importlib.metadata
import importlib.util
import json
import math
import os
import random
import re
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
from typing import Any, Literal, Self

import filelock
import torch
import torch.distributed as dist
import torch.nn.functional as F
import tyro
from safetensors import SafetensorError
from torch import Tensor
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


def main(args: Args) -> None:
    """Algorithm 1."""
    check_flags(args)
    with Run(args, "offline_dpo_cov") as run:  # the run folder
        chat = Chat(args.model, args)  # turns messages into token ids
        data = Data(args, chat)
        data.divide(data.read())  # into data.train and data.held_out
        data.report(len(data.train) + len(data.held_out), "pairs")
        policy = Policy(args, chat)  # the model and its optimizer
        shown = data.held_out[:2] if args.dataset == "demo" else []
        before = [greedy_reply(policy, chat, pair) for pair in shown]
        run.start(policy, data)  # with --resume, this restores the weights and policy.step

        # The untrained policy is the reference: score each pair with it once, and no second model is needed.
        batches = shuffled_batches(data.train, args)
        run.score_reference(policy.score, batches)

        for step in progress(range(policy.step, len(batches)), "train"):
            metrics = train_step(policy, batches[step], policy.learning_rate(step, len(batches)), args)
            if data.held_out and policy.step % (len(batches) // args.epochs) == 0:
                metrics |= run.evaluate(data.held_out)
            run.log(metrics, is_last=policy.step == len(batches))

        run.finish(data.train)
        for pair, old in zip(shown, before):
            say(f"{pair.preview}\n  before: {old!r}\n  after:  {greedy_reply(policy, chat, pair)!r}")
        say(f"Saved the model in {run.folder / 'model'}, and the most doubtful labels in {run.folder / 'pairs.jsonl'}")


# The method ends here. The rest is what every run needs: the model, the data and the run folder.


def greedy_reply(policy: Policy, chat: Chat, pair: Pair) -> str:
    """For the demo: how the model goes on from the first words that both of a pair's replies share."""
    opening = os.path.commonprefix([list(pair.chosen), list(pair.rejected)])  # noqa: RUF071
    ids = torch.tensor([[*pair.prompt, *opening]], device=policy.device)
    options = {"do_sample": False, "max_new_tokens": min(32, chat.context - ids.shape[1]), "pad_token_id": 0}
    with policy.autocast():
        out = policy.model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **options)
    return chat.tokenizer.decode(out[0, len(pair.prompt) :], skip_special_tokens=True)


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
    main(tyro.cli(Args, description=__doc__))


if __name__ == "__main__":
    cli()
