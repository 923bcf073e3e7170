"""More speed and less memory for a script's Policy, shards, learning-rate schedules, and fp16's loss scale."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dpo_cov_extras import Extension, fail, quantized


class Policy(Extension):
    logps_of: Any
    weights: list[Any]

    def __init__(self, args: Any, chat: Any) -> None:
        if chat.stored_method and (args.shard or not args.lora_rank):
            flag = "--shard" if args.shard else "--lora-rank 0"
            fail(f"{chat.base} is quantized by {chat.stored_method}, and {flag} needs its unquantized model")
        super().__init__(args, chat)

    def prepare(self, chat: Any, checkpointing: bool) -> str:
        from dpo_cov_extras import memory  # it imports peft, which takes seconds
        from dpo_cov_extras.fast import check

        if chat.stored_method:
            quantized.require_gradients(self.model, chat)
        if self.args.shard:
            self.shard(chat.dtype)
        limit = min(self.args.max_length, chat.context)
        token_logps, is_packed, path = check.choose_path(self.model, chat.dtype, limit)
        self.logps_of = lambda model, pairs: token_logps(model, pairs).sum(-1)
        budget, is_tight = memory.plan(self.model, chat.dtype, getattr(chat, "longest", limit))
        self.pack_tokens = self.args.pack_tokens or budget
        if self.args.shard and not is_packed:
            self.pack_tokens = 1  # here the layers run for each pair, and all processes must run them equally often
        super().prepare(chat, checkpointing or is_tight)
        self.loss_scale = 2.0**14 if chat.dtype == torch.float16 else 1.0
        self.passes: list[tuple[list[Any], Tensor]] = []  # this step's packs, each with d loss / d logp
        if self.args.shard:
            return f"{dist.get_world_size()} shards, {path}"
        if chat.four_bit or chat.stored_method:
            return f"frozen weights {'in 4 bits' if chat.four_bit else f'quantized by {chat.stored_method}'}, {path}"
        return path

    def shard(self, dtype: torch.dtype) -> None:
        from dpo_cov_extras import sharding

        self.weights.clear()  # so that each is freed as its shard takes its place
        # Left to autocast, every trained weight would keep a whole 16-bit copy until the backward pass.
        sharding.shard(self.model, self.device, gather_in=None if self.args.lora_rank else dtype)
        self.weights += [weight for weight in self.model.parameters() if weight.requires_grad]

    def my_packs(self, batch: list[Any]) -> list[list[int]]:
        """Shards make each pass together, so a process with fewer packs first makes up the number with idle ones."""
        packs = super().my_packs(batch)
        if self.args.shard:
            most = torch.tensor(len(packs), device=self.device)
            dist.all_reduce(most, dist.ReduceOp.MAX)
            stub = replace(batch[0], **{key: getattr(batch[0], key)[:2] for key in ("prompt", "chosen", "rejected")})
            for _ in range(int(most) - len(packs)):
                logp = self.logps([stub])
                if logp.requires_grad:
                    logp.backward(torch.zeros_like(logp))
        return packs

    def learning_rate(self, step: int, steps: int) -> float:
        peak, warm_up = super().learning_rate(step, steps), steps // 10
        if self.args.lr_schedule == "constant":
            return peak
        if step < warm_up:
            return peak * (step + 1) / (warm_up + 1)
        done = (step - warm_up) / (steps - warm_up)
        return peak * (1 - done if self.args.lr_schedule == "linear" else (1 + math.cos(math.pi * done)) / 2)

    def logps(self, pairs: list[Any]) -> Tensor:
        logp = super().logps(pairs)
        if self.loss_scale > 1 and logp.requires_grad:
            logp.register_hook(partial(self.scale_up, pairs))
        return logp

    def scale_up(self, pairs: list[Any], gradient: Tensor) -> Tensor:
        """In fp16 small gradients would round to 0, so the backward pass carries a multiple of them."""
        self.passes.append((pairs, gradient))
        return gradient * self.loss_scale

    def sum_over_processes(self, logp: Tensor) -> None:
        """If the scaled gradient overflowed, halve the scale and work it out again, so that no batch is lost."""
        add_up = dist.all_reduce if self.args.shard else super().sum_over_processes  # FSDP has summed its gradients
        add_up(logp)
        passes, self.passes = self.passes, []
        while self.loss_scale > 1 and not torch.nn.utils.get_total_norm([w.grad for w in self.weights]).isfinite():
            self.loss_scale /= 2
            self.optimizer.zero_grad(set_to_none=False)
            for pairs, gradient in passes:
                super().logps(pairs).backward(gradient * self.loss_scale)
            add_up(torch.zeros_like(logp))
        for weight in self.weights if self.loss_scale > 1 else ():
            weight.grad /= self.loss_scale
