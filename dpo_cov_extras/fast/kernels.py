"""Faster layers with the same results, for training and for inference."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import LlamaMLP
from transformers.pytorch_utils import Conv1D

# oneDNN keeps a compiled kernel for each of its last 1,024 shapes, and ours seldom outlive a pack.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "256")  # read at its first product


def speed_up(model: Any, dtype: torch.dtype) -> None:
    """Give faster forward passes to the layers that are known here. Weights and their names are left alone."""
    on_cpu = model.device.type == "cpu"
    if on_cpu and not hasattr(model, "unshard"):  # FSDP's gathered layers would scatter over such a heap
        keep_freed_memory()
    for layer in model.modules():
        if "forward" in vars(layer):  # already replaced, by us or by a library's hook
            continue
        kind = type(layer)
        if kind in (torch.nn.Linear, Conv1D) and on_cpu and dtype == torch.float32 and has_onednn():
            layer.forward = partial(linear_forward, layer)
        elif kind is lora.Linear:
            layer.forward = partial(lora_forward, layer)
        elif has_forward_of(layer, LlamaMLP):
            layer.forward = partial(mlp_forward, layer)


@contextmanager
def decoding(model: Any, dtype: torch.dtype) -> Iterator[None]:
    """For sampling: round the fp32 adapters to `dtype` once, in place of at every token. The numbers are the same.

    Merging them would save more, but in 16 bits it rounds small updates away, so samples would not be the policy's.
    """
    layers = [layer for layer in model.modules() if isinstance(layer, lora.LoraLayer) and not layer.lora_variant]
    weights = [weight for layer in layers for half in (layer.lora_A, layer.lora_B) for weight in half.parameters()]
    exact = [weight.data for weight in weights]
    try:
        for weight in weights:
            weight.data = weight.data.to(dtype)
        yield
    finally:
        for weight, data in zip(weights, exact):
            weight.data = data


def linear_forward(layer: Any, x: Tensor) -> Tensor:
    weight = layer.weight if type(layer) is Conv1D else layer.weight.T
    out = product(x.reshape(-1, x.shape[-1]), weight)
    if layer.bias is not None:
        out += layer.bias
    return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[-1])


def lora_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Plain LoRA, without peft's round trip of x through fp32 and its two extra passes over the output."""
    name = plain_adapter(layer)
    if name is None or args or kwargs:
        return lora.Linear.forward(layer, x, *args, **kwargs)
    rows = x.reshape(-1, x.shape[-1])
    return lora_output(layer, name, rows, lora_down(layer, name, rows)).unflatten(0, x.shape[:-1])


def mlp_forward(mlp: Any, x: Tensor) -> Tensor:
    """Llama's gated MLP, keeping two of its four wide tensors for the backward pass: the others are cheap to redo."""
    name = plain_adapter(mlp.down_proj)
    if name is None or not torch.is_grad_enabled():
        return LlamaMLP.forward(mlp, x)

    def gated(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        inner = mlp.act_fn(gate) * up
        return inner, lora_down(mlp.down_proj, name, inner)

    rows = x.reshape(-1, x.shape[-1])
    inner, low = checkpoint(gated, mlp.gate_proj(rows), mlp.up_proj(rows), use_reentrant=False)
    return lora_output(mlp.down_proj, name, inner, low).unflatten(0, x.shape[:-1])


def has_forward_of(layer: Any, model_class: Any) -> bool:
    """Most model families have a word-for-word copy of Llama's MLP, under a name of their own."""
    own, known = getattr(type(layer).forward, "__code__", None), model_class.forward.__code__
    return own is not None and (own.co_code, own.co_names) == (known.co_code, known.co_names)


def plain_adapter(layer: Any) -> str | None:
    """The name of the layer's adapter, if just now it computes W x + scale B A x and nothing else."""
    if type(layer) is not lora.Linear or type(layer.base_layer) not in (torch.nn.Linear, Conv1D):
        return None
    if layer.training or layer.disable_adapters or layer.merged or layer.lora_variant or any(layer.lora_bias.values()):
        return None
    names = layer.active_adapters
    return names[0] if len(names) == 1 and names[0] in layer.lora_A else None


def lora_down(layer: Any, name: str, rows: Tensor) -> Tensor:
    return product(rows, layer.lora_A[name].weight.to(rows.dtype).T)


def lora_output(layer: Any, name: str, rows: Tensor, low: Tensor) -> Tensor:
    out = layer.base_layer(rows)
    return out.addmm_(low.to(out.dtype), layer.lora_B[name].weight.to(out.dtype).T, alpha=layer.scaling[name])


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b for matrices, or for equally many of them. In fp32 on a CPU it goes through oneDNN where that is exact."""
    is_fp32 = a.dtype == b.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return OneDnnProduct.apply(a, b) if a.is_cpu and is_fp32 and has_onednn() else a @ b


class OneDnnProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a if b.requires_grad else None, b)
        with through_onednn():
            return a @ b

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        a, b = ctx.saved_tensors
        with through_onednn():
            return grad @ b.mT if ctx.needs_input_grad[0] else None, a.mT @ grad if ctx.needs_input_grad[1] else None


@contextmanager
def through_onednn() -> Iterator[None]:
    """torch's default library runs AMD's AVX-512 chips at half speed. It yields to oneDNN only if that may round."""
    settings: Any = torch.backends.mkldnn
    before, settings.matmul.fp32_precision = settings.matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.matmul.fp32_precision = before


@cache
def has_onednn() -> bool:
    """Whether oneDNN is here and, though it may round, does not. It does on Intel's AMX, which has no need of it."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return False
    x = torch.full((512, 512), 1 + 2**-23, device="cpu")  # needs every bit of fp32
    with through_onednn(), torch.autocast("cpu", enabled=False):
        return torch.equal(x @ torch.eye(512, device="cpu"), x)


def keep_freed_memory() -> None:
    """Have glibc reuse freed blocks of up to 32 MB. Else it hands them back, and each pass faults them in."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_threshold, 2**25)
