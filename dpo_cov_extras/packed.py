"""The log-probs of a script's plain_logps, faster: no padding, no prompt twice, and no logits kept."""

import inspect
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.masking_utils import eager_mask
from transformers.modeling_layers import GradientCheckpointingLayer

from dpo_cov_extras import attention
from dpo_cov_extras.attention import CannotPack, Layout
from dpo_cov_extras.kernels import speed_up

Logps = Callable[[Any, list[Any]], Tensor]  # (model, pairs) -> [pairs, 2]
ATTENTION = "dpo_cov_packed"  # its name in transformers' registry, which the whole process shares


def fast_logps(model: Any, plain_logps: Logps, dtype: torch.dtype, limit: int) -> tuple[Logps, str]:
    """The fastest function that agrees with plain_logps on this model, and a phrase that says which it is.

    `limit` is the most tokens in a prompt plus a reply. The model must be unpatched: it is the check's yardstick.
    """
    autocast = partial(torch.autocast, model.device.type, dtype, enabled=dtype != torch.float32)
    probes = probe_pairs(model, limit)
    with torch.no_grad(), autocast():
        expected = plain_logps(model, probes)
    unpatched = [layer for layer in model.modules() if "forward" not in vars(layer)]
    prepare(model, dtype)

    def check_values(logps: Logps) -> None:
        with torch.no_grad(), autocast():
            gap = ((logps(model, probes) - expected).norm() / expected.norm()).item()
        if not gap < (2e-5 if dtype == torch.float32 else 2e-2):
            raise CannotPack(f"its log-probs would be off by {gap:.3%}")

    try:
        with autocast():
            check_isolation(model, limit)
        with torch.no_grad(), autocast():
            check_positions(model, limit)
            check_attention(model, probes[0], dtype)
        check_values(packed_logps)
        return packed_logps, "fast path"
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model's own code may fail in any way on a row that it was not written for
        reason = str(error) if isinstance(error, CannotPack) else f"packed rows raise {type(error).__name__}"
    try:
        check_values(unpacked_logps)
        return unpacked_logps, f"plain path, since {reason}"
    except (CannotPack, AttributeError, TypeError):
        for layer in unpatched:  # the fault may lie in a faster layer
            vars(layer).pop("forward", None)
        return plain_logps, f"plain path, since {reason}; a reply's logits are held whole"


def prepare(model: Any, dtype: torch.dtype) -> None:
    """Let the model take packed rows. It takes ordinary calls as before."""
    speed_up(model, dtype)
    model.forward = update_wrapper(partial(root_forward, model.forward), model.forward)  # generate reads its signature
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = partial(layer_forward, layer.forward, text_config(model))


def packed_logps(model: Any, pairs: list[Any]) -> Tensor:
    """[pairs, 2], from one row of prompt, chosen, rejected, prompt, ... Both replies count on from their prompt."""
    ids: list[int] = []
    positions: list[int] = []
    sources: list[int] = []  # for each reply token, the place in the row that predicts it
    for pair in pairs:
        ids += pair.prompt
        positions += range(len(pair.prompt))
        prompt_end = len(ids) - 1
        for reply in (pair.chosen, pair.rejected):
            sources += [prompt_end, *range(len(ids), len(ids) + len(reply) - 1)]
            positions += range(len(pair.prompt), len(pair.prompt) + len(reply))
            ids += reply
    tensor = partial(torch.tensor, device=model.device)
    layout = Layout([(len(pair.prompt), len(pair.chosen), len(pair.rejected)) for pair in pairs], model.device)

    def run() -> Tensor:
        with using_attention(text_config(model), ATTENTION):
            states = hidden_states(model, input_ids=tensor([ids]), position_ids=tensor([positions]), layout=layout)
        return reply_logps(model, states[tensor(sources)], pairs)

    return model(instead=run)


def unpacked_logps(model: Any, pairs: list[Any]) -> Tensor:
    """[pairs, 2], one sequence at a time, for a model that cannot be packed. It still keeps no logits."""

    def run() -> Tensor:
        states = []
        for pair in pairs:
            for reply in (pair.chosen, pair.rejected):
                ids = torch.tensor([[*pair.prompt, *reply[:-1]]], device=model.device)
                states.append(hidden_states(model, input_ids=ids)[-len(reply) :])
        return reply_logps(model, torch.cat(states), pairs)

    return model(instead=run)


def reply_logps(model: Any, states: Tensor, pairs: list[Any]) -> Tensor:
    """[pairs, 2], from the state that predicts each reply token. Logits exist a slice at a time."""
    head, config = model.get_output_embeddings(), text_config(model)
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    cap = getattr(config, "final_logit_softcapping", None)

    def score(states: Tensor, targets: Tensor) -> Tensor:
        logits = head(states * scale).float()
        if cap:
            logits = cap * torch.tanh(logits / cap)
        return -F.cross_entropy(logits, targets, reduction="none")

    replies = [reply for pair in pairs for reply in (pair.chosen, pair.rejected)]
    targets = torch.tensor([token for reply in replies for token in reply], device=states.device)
    size = max(1, logits_at_once(states.device) // config.vocab_size)
    slices = zip(states.split(size), targets.split(size))
    tokens = torch.cat([checkpoint(score, *inputs, use_reentrant=False) for inputs in slices])
    sums = torch.stack([span.sum() for span in tokens.split([len(reply) for reply in replies])])
    return sums.view(-1, 2).clone()  # FSDP warns of an output that is a view


def logits_at_once(device: torch.device) -> int:
    return 7 * 2**20 if attention.device_kind(device) == "cpu" else 2**26  # on a CPU, a block that malloc reuses


def hidden_states(model: Any, **row: Any) -> Tensor:
    """[tokens, width]: what the model's head would be given."""
    language_model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return language_model.base_model(**row, use_cache=False)[0][0]


def text_config(model: Any) -> Any:
    return model.config.get_text_config()


def root_forward(forward: Any, *args: Any, instead: Callable[[], Tensor] | None = None, **kwargs: Any) -> Any:
    """model(instead=f) runs f as the model's forward pass, since a sharded model has its weights only in there."""
    return instead() if instead else forward(*args, **kwargs)


def layer_forward(forward: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
    """A layer knows a packed row by its layout, also when checkpointing runs it again in the backward pass."""
    if "layout" not in kwargs:
        return forward(*args, **kwargs)
    with using_attention(config, ATTENTION):
        return forward(*args, **kwargs)


@contextmanager
def using_attention(config: Any, name: str) -> Iterator[None]:
    own, config._attn_implementation = config._attn_implementation, name
    try:
        yield
    finally:
        config._attn_implementation = own


hf.AttentionInterface.register(ATTENTION, lambda *args, **options: attention.packed_attention(*args, **options))


# The rest is the check at start-up. A fast path that is silently wrong is worse than none.


class Probe(NamedTuple):
    prompt: Sequence[int]
    chosen: Sequence[int]
    rejected: Sequence[int]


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
            logp = packed_logps(model, [Probe([3], [4], [5]), Probe([6], [7], [8, 9][: limit - 1])])[1, 1]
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
