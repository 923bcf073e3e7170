"""How much work fits in the device's memory at once."""

from typing import Any

import psutil
import torch


def plan(model: Any, dtype: torch.dtype, limit: int) -> tuple[int, bool]:
    """Tokens per pack, and whether to checkpoint. Both set memory and time, and leave the result alone."""
    config = model.config.get_text_config()
    inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
    per_layer = (12 * config.hidden_size + 3 * inner) * dtype.itemsize
    trainable = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
    room = 0.8 * free_bytes(model.device) - 3 * trainable  # the gradient and AdamW's two moments
    wanted = 1024 if model.device.type == "cpu" else 4096
    fits = int(room / (per_layer * config.num_hidden_layers))
    return (min(wanted, fits), False) if fits >= 2 * limit else (wanted, True)


def sampling_tokens(model: Any) -> int:
    """The most padded tokens, prompt and new, in a sampling batch."""
    return 32768


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available
