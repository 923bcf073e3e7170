"""More speed and less memory for a script's Policy, learning-rate schedules, and fp16's loss scale."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dpo_cov_extras import Extension


class Policy(Extension):
    logps_of: Any

    def prepare(self, chat: Any, checkpointing: bool) -> str:
        from dpo_cov_extras import memory, packed  # they import peft, which takes seconds

        limit = min(self.args.max_length, chat.context)
        self.logps_of, path = packed.fast_logps(self.model, self.logps_of, chat.dtype, limit)
        budget, is_tight = memory.plan(self.model, chat.dtype, limit)
        self.pack_tokens = self.args.pack_tokens or budget
        super().prepare(chat, checkpointing or is_tight)
        self.loss_scale = 2.0**14 if chat.dtype == torch.float16 else 1.0
        self.passes: list[tuple[list[Any], Tensor]] = []  # this step's packs, each with d loss / d logp
        return path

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
        super().sum_over_processes(logp)
        passes, self.passes = self.passes, []
        while self.loss_scale > 1 and not torch.nn.utils.get_total_norm([w.grad for w in self.weights]).isfinite():
            self.loss_scale /= 2
            self.optimizer.zero_grad(set_to_none=False)
            for pairs, gradient in passes:
                super().logps(pairs).backward(gradient * self.loss_scale)
            super().sum_over_processes(torch.zeros_like(logp))
        for weight in self.weights if self.loss_scale > 1 else ():
            weight.grad /= self.loss_scale
