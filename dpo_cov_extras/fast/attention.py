"""Attention over a tree: by torch's fused kernel on a GPU, and in plain products elsewhere or under a soft cap."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from dpo_cov_extras.fast.kernels import keeps_fp32, suits_onednn
from dpo_cov_extras.fast.tree import Tree

# What a model may hand to its attention without changing the result.
HARMLESS = ("position_ids", "use_cache", "cache_position", "output_attentions", "output_hidden_states", "return_dict")
BLOCK = 64  # queries whose scores exist at once on a CPU

Block = tuple[slice, Tensor, Tensor]  # its queries, its keys, and the mask for the last of those keys
Batch = tuple[Tensor, Tensor, Tensor | None]  # [rows, m] queries, [rows, n] keys, and the mask unless it is causal


class CannotPack(Exception):
    """Why a model's log-probs would be wrong in a packed row."""


def device_kind(device: torch.device) -> str:
    """Every choice between devices asks here, so that a CPU can test and count what a GPU would do."""
    return device.type


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    tree: Tree,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """In transformers' interface: [1, heads, tokens, width] in, and [1, tokens, heads, width] out."""
    for name, option in (options | {"attention_mask": attention_mask}).items():
        if name not in HARMLESS and (isinstance(option, Tensor) or option):
            raise CannotPack(f"its attention takes the option '{name}'")
    scale, kind = scaling or query.shape[-1] ** -0.5, device_kind(query.device)
    window = sliding_window if sliding_window and sliding_window < tree.longest else None
    is_fused = kind == "cuda" and not softcap
    if (is_fused, window) not in tree.plans:
        size = BLOCK if kind == "cpu" else 8 * BLOCK
        plan = plan_batches(tree, window, value.dtype) if is_fused else plan_blocks(tree, window, size)
        tree.plans[is_fused, window] = plan
    q, k, v = (x[0].to(value.dtype) for x in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):
        if is_fused:
            return fused_attention(q, k, v, scale, *tree.plans[is_fused, window])[None], None
        return BlockedAttention.apply(q, k, v, scale, softcap, tree.plans[is_fused, window])[None], None


def plan_batches(tree: Tree, window: int | None, dtype: torch.dtype) -> tuple[list[Batch], Tensor]:
    """The kernel's calls, and where each token's output is among theirs. A GPU pays for calls more than for padding."""
    batches: list[Batch] = []
    if not window and sum(map(len, tree.leaves)) <= 2 * len(tree.ids):
        # Little is shared, so whole sequences go to the causal kernel, the fastest: a call for each halving of length.
        octaves: list[list[list[int]]] = []
        for path in sorted(tree.leaves, key=len, reverse=True):
            if not octaves or 2 * len(path) <= len(octaves[-1][0]):
                octaves.append([])
            octaves[-1].append(path)
        groups = [[pad(path, len(octave[0])) for path in octave] for octave in octaves]
        batches += [(places, places, None) for places in (tree.tensor(rows).clamp(min=0) for rows in groups)]
    else:
        # Blocks this long hold at most three keys for each query, however many sequences share an opening.
        blocks = tree.blocks(max((window or tree.longest) // 2, 2 * BLOCK), window)
        longest = -(-max(len(keys) for _, keys in blocks) // 16) * 16  # the kernel would copy a mask of another width
        groups = [[pad(list(queries), len(blocks[0][0])) for queries, _ in blocks]]
        queries, keys = tree.tensor(groups[0]).clamp(min=0), tree.tensor([pad(keys, longest) for _, keys in blocks])
        queries = queries.cummax(1).values  # padding repeats the last query, which sees something
        batches.append((queries, keys.clamp(min=0), tree.mask(queries, keys, window)[:, None].to(dtype)))
    back = {place: i for i, place in enumerate(place for rows in groups for row in rows for place in row)}
    return batches, tree.tensor([back[place] for place in range(len(tree.ids))])


def pad(places: list[int], length: int) -> list[int]:
    return places + [-1] * (length - len(places))


def fused_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, batches: list[Batch], back: Tensor) -> Tensor:
    """[heads, tokens, width] in, and [tokens, heads, width] out."""

    def gather(x: Tensor, indices: tuple[Tensor, ...]) -> list[Tensor]:
        rows = x.transpose(0, 1).index_select(0, torch.cat([index.flatten() for index in indices]))
        parts = rows.split([index.numel() for index in indices])
        return [part.unflatten(0, index.shape).transpose(1, 2) for part, index in zip(parts, indices)]

    queries, keys, masks = zip(*batches)
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))  # see ungrouped_attention
    out = [
        F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale).transpose(1, 2).flatten(0, 1)
        for q, k, v, mask in zip(gather(q, queries), gather(k, keys), gather(v, keys), masks)
    ]
    return torch.cat(out).index_select(0, back)


def plan_blocks(tree: Tree, window: int | None, size: int) -> list[Block]:
    blocks = []
    for queries, keys in tree.blocks(size, window):
        seen_by_all = 0 if window else min(tree.positions[queries.start : queries.stop])
        index = tree.tensor(keys)
        mask = tree.mask(index[-len(queries) :], index[seen_by_all:], window)
        blocks.append((slice(queries.start, queries.stop), index, mask[:, None]))
    return blocks


class BlockedAttention(torch.autograd.Function):
    """fused_attention, a block of queries at a time. Neither scores nor copies of keys are kept for the backward pass.

    The heads that share a key become further queries of one head: [key heads, tokens, heads for each, width].
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scale: float, cap: float | None, blocks: list[Block]) -> Any:
        q = q.unflatten(0, (len(k), -1)).transpose(1, 2).clone(memory_format=torch.contiguous_format).mul_(scale)
        k, v = k.contiguous(), v.contiguous()
        ctx.save_for_backward(q, k, v)
        ctx.options = scale, cap, blocks
        out = q.new_empty(q.shape[1], len(k), q.shape[2], v.shape[2])
        with through_onednn(suits_onednn(q, k) and onednn_is_exact()):
            for queries, keys, mask in blocks:
                weights, _ = attention_weights(q[:, queries].flatten(1, 2), k.index_select(1, keys), mask, cap)
                out[queries] = (weights @ v.index_select(1, keys)).unflatten(1, (len(mask), -1)).transpose(0, 1)
        return out.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v), (scale, cap, blocks) = ctx.saved_tensors, ctx.options
        grad = grad.unflatten(1, (len(k), -1)).transpose(0, 1)
        dq, dk, dv = torch.empty_like(q), *(torch.zeros_like(x, dtype=torch.float32) for x in (k, v))
        with through_onednn(suits_onednn(q, k) and onednn_is_exact()), torch.autocast(q.device.type, enabled=False):
            for queries, keys, mask in blocks:
                q_part, d_out = q[:, queries].flatten(1, 2), grad[:, queries].flatten(1, 2)
                k_part = k.index_select(1, keys)
                weights, squashed = attention_weights(q_part, k_part, mask, cap)
                d_scores = torch._softmax_backward_data(d_out @ v.index_select(1, keys).mT, weights, -1, weights.dtype)
                if squashed is not None:
                    d_scores *= 1 - squashed**2
                dq[:, queries] = (d_scores @ k_part).unflatten(1, (len(mask), -1))
                dk.index_add_(1, keys, (d_scores.mT @ q_part).float())
                dv.index_add_(1, keys, (weights.mT @ d_out).float())
        return dq.mul_(scale).transpose(1, 2).flatten(0, 1), dk, dv, None, None, None


def attention_weights(q: Tensor, k: Tensor, mask: Tensor, cap: float | None) -> tuple[Tensor, Tensor | None]:
    """Without a cap, some models' scores are in the thousands, where 16 bits would lose their differences."""
    squashed = (q @ k.mT).float().div_(cap).tanh_() if cap else None
    scores = squashed * cap if cap and squashed is not None else q.float() @ k.float().mT
    scores.unflatten(1, (len(mask), -1))[..., -mask.shape[-1] :].add_(mask)
    return scores.softmax(-1).to(q.dtype), squashed


@contextmanager
def through_onednn(is_wanted: bool) -> Iterator[None]:
    """torch hands a batch of fp32 products to oneDNN only if that may round them to bf16."""
    settings: Any = torch.backends.mkldnn
    before = settings.matmul.fp32_precision
    settings.matmul.fp32_precision = "bf16" if is_wanted else before
    try:
        yield
    finally:
        settings.matmul.fp32_precision = before


@cache
def onednn_is_exact() -> bool:
    """Whether, though it may round, it does not. It does on Intel's AMX."""
    with through_onednn(True):
        return keeps_fp32(torch.device("cpu"))


def ungrouped_attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Any:
    """transformers' own attention, with a copy of its key for each head.

    In fp32 or on a GPU before Ampere, the only kernel that takes fewer keys than heads keeps all its scores.
    """
    if device_kind(q.device) == "cuda" and q.shape[1] > k.shape[1] and q.shape[2] > 1:
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        module = SimpleNamespace(is_causal=getattr(module, "is_causal", True))
    return sdpa_attention_forward(module, q, k, v, *args, **options)
