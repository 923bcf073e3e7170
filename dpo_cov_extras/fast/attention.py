"""Attention over one row of prompt, chosen, rejected, prompt, ...: a reply sees its own prompt and itself.

The row is gathered into ordinary causal sequences, prompt and reply, and the outputs are put back in its order.
"""

import math
from functools import cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from dpo_cov_extras.fast.kernels import has_onednn, product

# What a model may hand to its attention without changing the result.
HARMLESS = ("position_ids", "use_cache", "cache_position", "output_attentions", "output_hidden_states", "return_dict")
BLOCK = 128  # queries whose scores exist at once
MOST_KEYS_KEPT = 512  # a block with more keys is worked out again in the backward pass


class CannotPack(Exception):
    """Why a model's log-probs would be wrong in a packed row."""


class Sequence(NamedTuple):
    places: list[int]  # in the row
    known: int  # leading tokens whose outputs another sequence gives: the prompt, for a rejected reply


class Layout:
    """Where a row's tokens go, worked out once for all layers from the lengths of (prompt, chosen, rejected)."""

    def __init__(self, lengths: list[tuple[int, int, int]], device: torch.device) -> None:
        self.kind = device_kind(device)
        sequences, end = [], 0
        for prompt, chosen, rejected in lengths:
            start, end = end, end + prompt + chosen + rejected
            sequences.append(Sequence([*range(start, end - rejected)], 0))
            sequences.append(Sequence([*range(start, start + prompt), *range(end - rejected, end)], prompt))

        queries: list[int] = []
        keys: list[int] = []
        back = [0] * end
        self.shapes = []  # of each batch: sequences, queries in each, keys in each
        for batch in [[one] for one in sequences] if self.kind == "cpu" else by_octave(sequences):
            longest, skip = max(len(one.places) for one in batch), min(one.known for one in batch)
            self.shapes.append((len(batch), longest - skip, longest))
            for places, known in batch:
                for i in range(known, len(places)):
                    back[places[i]] = len(queries) + i - skip
                padded = places + places[-1:] * (longest - len(places))  # at the end, where no real token looks
                queries += padded[skip:]
                keys += padded
        self.queries, self.keys, self.back = (torch.tensor(index, device=device) for index in (queries, keys, back))
        self.longest = max(shape[2] for shape in self.shapes)
        self.mask = cache(partial(causal_mask, device=device))


def device_kind(device: torch.device) -> str:
    """Every choice between devices asks here, so that a CPU can test and count what a GPU would do."""
    return device.type


def by_octave(sequences: list[Sequence]) -> list[list[Sequence]]:
    """A GPU pays for calls more than for padding: it gets one batch for each halving of length, however many pairs."""
    octaves: list[list[Sequence]] = []
    for sequence in sorted(sequences, key=lambda one: -len(one.places)):
        if not octaves or 2 * len(sequence.places) <= len(octaves[-1][0].places):
            octaves.append([])
        octaves[-1].append(sequence)
    return octaves


def causal_mask(m: int, n: int, window: int | None, repeats: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """[m * repeats, n], to add to the scores of queries that are the last m of n keys."""
    seen = torch.ones(m, n, dtype=torch.bool, device=device).tril(n - m).triu(n - m + 1 - (window or n))
    return torch.where(seen, 0.0, -math.inf).to(dtype).repeat_interleave(repeats, 0)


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

    def gather(x: Tensor, index: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
        parts = x[0].transpose(0, 1).to(value.dtype).index_select(0, index).split([a * b for a, b in shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes)]

    queries = gather(query, layout.queries, [(count, m) for count, m, _ in layout.shapes])
    keys, values = (gather(x, layout.keys, [(count, n) for count, _, n in layout.shapes]) for x in (key, value))
    # torch's kernel has no cap, holds all scores on Apple's GPU, and on a CPU makes no use of oneDNN.
    in_blocks = softcap or layout.kind == "mps" or (layout.kind == "cpu" and has_onednn())
    attend = partial(blocked_attention, cap=softcap) if in_blocks else fused_attention
    out = [attend(q, k, v, layout, scale, sliding_window).flatten(0, 1) for q, k, v in zip(queries, keys, values)]
    return torch.cat(out).to(value.dtype).index_select(0, layout.back)[None], None


def fused_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int | None) -> Tensor:
    """[sequences, tokens, heads, width] in and out, by torch's own kernel. The queries are the last of the keys."""
    m, n, repeats = q.shape[1], k.shape[1], q.shape[2] // k.shape[2]
    mask = None if m == n <= (window or n) else layout.mask(m, n, window, 1, q.dtype)
    k, v = (x.repeat_interleave(repeats, 2) for x in (k, v))  # without flash attention, enable_gqa holds all scores
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale).transpose(1, 2)


def blocked_attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Layout, scale: float, window: int | None, cap: float | None
) -> Tensor:
    """fused_attention in plain products, a block of queries at a time, each with just the keys that it can see."""
    size = 4 * BLOCK if layout.kind == "cuda" else BLOCK
    repeats, end = q.shape[2] // k.shape[2], k.shape[1] - q.shape[1]
    # The heads that share a key become further queries of one head: [sequences, key heads, tokens * repeats, width].
    q = (q * scale).unflatten(2, (-1, repeats)).transpose(1, 2).flatten(2, 3)
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    widest_mask = layout.mask(size, layout.longest, window, repeats, torch.float32)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mask = widest_mask[-q.shape[2] :, -k.shape[2] :]
        scores = (cap * torch.tanh(product(q, k.mT) / cap)).add_(mask) if cap else Scores.apply(q, k, mask)
        return product(scores.softmax(-1), v)

    out = []
    with torch.autocast(q.device.type, enabled=False):
        for block in q.split(size * repeats, 2):
            start = max(end + 1 - window, 0) if window else 0
            end += block.shape[2] // repeats
            inputs = block, k[:, :, start:end], v[:, :, start:end]
            again = cap or end - start > MOST_KEYS_KEPT
            out.append(checkpoint(attend, *inputs, use_reentrant=False) if again else attend(*inputs))
    return torch.cat([part.unflatten(2, (-1, repeats)).transpose(1, 2) for part in out], 1).flatten(2, 3)


class Scores(torch.autograd.Function):
    """q k' + mask, for a softmax. Some models' scores are in the thousands, where 16 bits would lose their differences.

    So they are worked out in fp32 and rounded only once their largest is 0, a shift that the softmax does not see.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, mask: Tensor) -> Tensor:
        ctx.save_for_backward(q, k)
        scores = product(q.float(), k.float().mT).add_(mask)
        return scores if q.dtype == torch.float32 else scores.sub_(scores.amax(-1, keepdim=True)).to(q.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        q, k = ctx.saved_tensors
        return product(grad, k), product(grad.mT, q), None
