"""Faster layers with the same results, for training and for inference."""

import os
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor
from transformers.pytorch_utils import Conv1D

# oneDNN and torch's wrapper of it each keep a compiled kernel for the last 1,024 shapes, and ours seldom repeat.
# They read these limits at their first product.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "64")
os.environ.setdefault("LRU_CACHE_CAPACITY", "64")


def speed_up(model: Any, dtype: torch.dtype) -> None:
    """Give faster forward passes to the layers that are known here. Weights and their names are left alone."""
    for layer in model.modules():
        if "forward" in vars(layer):  # already replaced, by us or by a library's hook
            continue
        kind = type(layer)
        if kind in (torch.nn.Linear, Conv1D) and dtype == torch.float32 and has_onednn():
            layer.forward = partial(linear_forward, layer)
        elif kind is lora.Linear and type(layer.base_layer) in (torch.nn.Linear, Conv1D):
            layer.forward = partial(lora_forward, layer)


def has_onednn() -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return is_x86 and torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """F.linear for fp32 on a CPU, where torch's default library runs AMD chips at half speed."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class OneDnnLinear(torch.autograd.Function):
    """onednn_linear, for which torch has no gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return onednn_linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        to_x = onednn_linear(grad, weight.T) if ctx.needs_input_grad[0] else None
        rows = grad.flatten(0, -2)
        to_weight = rows.T @ x.flatten(0, -2) if ctx.needs_input_grad[1] else None
        to_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return to_x, to_weight, to_bias


def linear_forward(layer: Any, x: Tensor) -> Tensor:
    weight = layer.weight.T if type(layer) is Conv1D else layer.weight
    is_fp32 = x.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if x.is_cpu and is_fp32 and x.dim() > 1 and x.numel():
        return OneDnnLinear.apply(x, weight, layer.bias)
    return F.linear(x, weight, layer.bias)


def lora_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Plain LoRA, without peft's round trip of x through fp32 and its two extra passes over the output."""
    names = layer.active_adapters
    is_one_adapter = len(names) == 1 and names[0] in layer.lora_A and not (layer.disable_adapters or layer.merged)
    if not is_one_adapter or layer.training or layer.lora_variant or layer.lora_bias[names[0]] or args or kwargs:
        return lora.Linear.forward(layer, x, *args, **kwargs)
    rows = x.reshape(-1, x.shape[-1])
    out = layer.base_layer(rows)
    down, up = layer.lora_A[names[0]], layer.lora_B[names[0]]
    low = F.linear(rows.to(out.dtype), down.weight.to(out.dtype))
    out.addmm_(low, up.weight.to(out.dtype).T, alpha=layer.scaling[names[0]])
    return out.view(*x.shape[:-1], out.shape[-1])
