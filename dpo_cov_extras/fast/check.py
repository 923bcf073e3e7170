"""The choice of a path at start-up. A fast path that is silently wrong is worse than none."""

import inspect
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers as hf
from torch import Tensor
from transformers.masking_utils import eager_mask

from dpo_cov_extras.fast import attention, packed
from dpo_cov_extras.fast.attention import CannotPack, Layout
from dpo_cov_extras.fast.packed import (
    ATTENTION,
    hidden_states,
    packed_logps,
    plain_logps,
    prepare,
    text_config,
    using_attention,
)
from dpo_cov_extras.fast.pairs import Probe, Tokens

Logps = Callable[[Any, Sequence[Tokens]], Tensor]


class Path(NamedTuple):
    token_logps: Logps  # (model, pairs) -> fp32 [pairs, 2, tokens], padded with 0
    is_packed: bool  # whether the layers run once for a whole pack, and compute each shared opening once
    name: str


def choose_path(model: Any, dtype: torch.dtype, limit: int) -> Path:
    """The fastest function that agrees with plain_logps on this model.

    `limit` is the most tokens in a prompt plus a reply. The model must be unpatched: it is the check's yardstick.
    """
    autocast = partial(torch.autocast, model.device.type, dtype, enabled=dtype != torch.float32)
    probes = probe_pairs(model, limit)
    with torch.no_grad(), autocast():
        expected = plain_logps(model, probes).sum(-1)
    unpatched = [layer for layer in model.modules() if "forward" not in vars(layer)]
    prepare(model, dtype)

    def check_values(logps: Logps) -> None:
        with torch.no_grad(), autocast():
            gap = ((logps(model, probes).sum(-1) - expected).norm() / expected.norm()).item()
        if not gap < (2e-5 if dtype == torch.float32 else 2e-2):
            raise CannotPack(f"its log-probs would be off by {gap:.3%}")

    try:
        with autocast():
            check_isolation(model, limit)
        with torch.no_grad(), autocast():
            check_positions(model, limit)
            check_attention(model, probes[0], dtype)
        check_values(packed_logps)
        return Path(packed_logps, True, "fast path")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model's own code may fail in any way on a row that it was not written for
        reason = str(error) if isinstance(error, CannotPack) else f"packed rows raise {type(error).__name__}"
    try:
        check_values(packed.unpacked_logps)
        return Path(packed.unpacked_logps, False, f"plain path, since {reason}")
    except (CannotPack, AttributeError, TypeError):
        for layer in unpatched:  # the fault may lie in a faster layer
            vars(layer).pop("forward", None)
        return Path(plain_logps, False, f"plain path, since {reason}; a reply's logits are held whole")


def probe_pairs(model: Any, limit: int) -> list[Probe]:
    """Two pairs of random tokens. The first is longer than any attention window that `limit` lets matter."""
    config, rng = text_config(model), random.Random(0)
    windows = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size", "window_size")]
    reach = max((2 * window for window in windows if window and window < limit), default=0)
    reply = min(4, limit // 2)
    shapes = [(min(max(reach, 8), limit - reply), reply, reply), (1, reply, 1)]
    return [Probe(*(rng.choices(range(config.vocab_size), k=n) for n in shape)) for shape in shapes]


def check_isolation(model: Any, limit: int) -> None:
    """Rounding could hide a small leak between sequences, but the gradient across them must be exactly 0."""
    embedded: list[Tensor] = []
    hook = model.get_input_embeddings().register_forward_hook(lambda _, __, out: embedded.append(out.requires_grad_()))
    try:
        with torch.enable_grad():
            logp = packed_logps(model, [Probe([3], [4], [5]), Probe([6], [7], [8, 9][: limit - 1])])[1, 1].sum()
    finally:
        hook.remove()
    (gradient,) = torch.autograd.grad(logp, embedded[0])
    if gradient[0, [0, 1, 2, 4]].any():
        raise CannotPack("its layers carry state from one packed sequence to the next")


def check_positions(model: Any, limit: int) -> None:
    """A token's position must come from position_ids alone, and not from its place in the row or the row's length."""
    rope = getattr(text_config(model), "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" and limit > rope["original_max_position_embeddings"]:
        raise CannotPack("its position encoding changes with the longest sequence in a row")
    tensor = partial(torch.tensor, device=model.device)
    row = {"input_ids": tensor([[3, 4, 5]]), "layout": Layout([(1, 1, 1)], model.device)}
    with using_attention(text_config(model), ATTENTION):
        run = partial(hidden_states, model, **row)
        first, second = (model(instead=partial(run, position_ids=tensor([p]))) for p in ([0, 1, 1], [1, 0, 0]))
    if torch.equal(first, second):
        raise CannotPack("it ignores position_ids")


def check_attention(model: Any, probe: Probe, dtype: torch.dtype) -> None:
    """Compare packed attention with the model's own, layer by layer, under the model's own mask and options.

    In 16 bits the log-probs' rounding hides a wrong scale or window. Here it cannot, since each layer gets fresh
    random inputs that make its attention sharp.
    """
    prompt, reply = len(probe.prompt), len(probe.chosen)
    row = [*range(prompt + reply), *range(prompt, prompt + reply)]  # the one reply stands for both
    layout, generator = Layout([(prompt, reply, reply)], model.device), torch.Generator().manual_seed(0)

    def compare(module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor, **options: Any) -> Any:
        q, k, v = (torch.randn(x.shape, generator=generator).to(x.device, dtype) for x in (query, key, value))
        q *= 2 / (options.get("scaling") or q.shape[-1] ** -0.5) / q.shape[-1] ** 0.5  # scores of deviation 2
        own = vars(inspect.getmodule(module))["eager_attention_forward"]
        expected = own(module, q[:, :, -reply:], k, v, attention_mask[:, :, -reply:], **options)[0].float()
        q, k, v = (x[:, :, row] for x in (q, k, v))
        packed = attention.packed_attention(module, q, k, v, None, layout=layout, **options)
        gap = ((packed[0][:, prompt:] - expected.repeat(1, 2, 1, 1)).norm() / expected.norm() / 2**0.5).item()
        if not gap < 0.04:
            raise CannotPack(f"its attention would be off by {gap:.0%}")
        return packed[0][:, : prompt + reply].to(query.dtype), None

    hf.AttentionInterface.register("compared", compare)
    hf.AttentionMaskInterface.register("compared", eager_mask)
    ids = torch.tensor([[*probe.prompt, *probe.chosen]], device=model.device)
    with using_attention(text_config(model), "compared"):
        model(instead=lambda: hidden_states(model, input_ids=ids))
