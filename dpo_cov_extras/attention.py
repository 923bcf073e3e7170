"""Attention over one row of prompt, chosen, rejected, prompt, ...: a reply sees its own prompt and itself."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# What a model may hand to its attention without changing the result.
HARMLESS = ("position_ids", "use_cache", "cache_position", "output_attentions", "output_hidden_states", "return_dict")


class CannotPack(Exception):
    """Why a model's log-probs would be wrong in a packed row."""


class Layout:
    """The lengths of the prompt, the chosen and the rejected reply of each pair in a row."""

    def __init__(self, lengths: list[tuple[int, int, int]]) -> None:
        self.spans = [n for pair in lengths for n in pair]


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """In transformers' interface: [1, heads, tokens, width] in, and [1, tokens, heads, width] out."""
    for name, option in (options | {"attention_mask": attention_mask}).items():
        if name not in HARMLESS and (isinstance(option, Tensor) or option):
            raise CannotPack(f"its attention takes the option '{name}'")
    scale = scaling or query.shape[-1] ** -0.5

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        n, before = k.shape[2], k.shape[2] - q.shape[2]  # the queries are the last of the keys
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        if not before and not softcap and n <= (sliding_window or n):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        seen = q.new_ones(n - before, n, dtype=torch.bool).tril(before).triu(before + 1 - (sliding_window or n))
        if not softcap:
            return F.scaled_dot_product_attention(q, k, v, seen, scale=scale)
        scores = softcap * torch.tanh(q @ k.mT * scale / softcap)
        return scores.masked_fill(~seen, -math.inf).softmax(-1, dtype=torch.float32).to(v.dtype) @ v

    spans = list(zip(*(x.split(layout.spans, 2) for x in (query, key, value))))
    out = []
    for prompt, chosen, rejected in zip(spans[::3], spans[1::3], spans[2::3]):
        out.append(attend(*(torch.cat(parts, 2) for parts in zip(prompt, chosen))))
        out.append(attend(rejected[0], *(torch.cat(parts, 2) for parts in zip(prompt[1:], rejected[1:]))))
    return torch.cat([part.transpose(1, 2) for part in out], 1), None
