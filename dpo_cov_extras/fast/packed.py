"""Each reply token's log-prob, with no padding, no prompt twice, and no logits kept."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from dpo_cov_extras.fast import attention
from dpo_cov_extras.fast.attention import Layout
from dpo_cov_extras.fast.kernels import speed_up
from dpo_cov_extras.fast.pairs import Tokens

ATTENTION = "dpo_cov_packed"  # its name in transformers' registry, which the whole process shares


def plain_logps(model: Any, pairs: Sequence[Tokens]) -> Tensor:
    """[pairs, 2, tokens], padded with 0, from the model's own forward pass on one sequence at a time."""
    logps = []
    for pair in pairs:
        for reply in (pair.chosen, pair.rejected):
            ids = torch.tensor([[*pair.prompt, *reply]], device=model.device)
            logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=len(reply)).logits[0, -len(reply) :]
            logps.append(-F.cross_entropy(logits.float(), ids[0, -len(reply) :], reduction="none"))
    return padded(logps)


def prepare(model: Any, dtype: torch.dtype) -> None:
    """Let the model take packed rows. It takes ordinary calls as before."""
    speed_up(model, dtype)
    model.forward = update_wrapper(partial(root_forward, model.forward), model.forward)  # generate reads its signature
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer):
            layer.forward = partial(layer_forward, layer.forward, text_config(model))


def packed_logps(model: Any, pairs: Sequence[Tokens]) -> Tensor:
    """[pairs, 2, tokens], from one row of prompt, chosen, rejected, prompt, ..."""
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


def unpacked_logps(model: Any, pairs: Sequence[Tokens]) -> Tensor:
    """[pairs, 2, tokens], one sequence at a time, for a model that cannot be packed. It still keeps no logits."""

    def run() -> Tensor:
        states = []
        for pair in pairs:
            for reply in (pair.chosen, pair.rejected):
                ids = torch.tensor([[*pair.prompt, *reply[:-1]]], device=model.device)
                states.append(hidden_states(model, input_ids=ids)[-len(reply) :])
        return reply_logps(model, torch.cat(states), pairs)

    return model(instead=run)


def reply_logps(model: Any, states: Tensor, pairs: Sequence[Tokens]) -> Tensor:
    """[pairs, 2, tokens], from the state that predicts each reply token. Logits exist a slice at a time."""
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
    return padded(tokens.split([len(reply) for reply in replies]))


def padded(replies: Sequence[Tensor]) -> Tensor:
    return pad_sequence(list(replies), batch_first=True).unflatten(0, (-1, 2)).clone()  # FSDP warns of a view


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
