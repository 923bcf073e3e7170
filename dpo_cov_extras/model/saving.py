"""The files of a saved model, which are the same for a run's model/ and for its export."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

import torch

from dpo_cov_extras.data.templates import Template
from dpo_cov_extras.model.source import DTYPES, NOTE, Source

COPIED = "preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json", "tokenizer.model"


def save(folder: Path, model: Any, template: Template, origin: Source) -> None:
    """The weights, the template, the tokens that end a reply, and those of `origin`'s files that servers also read."""
    model.save_pretrained(folder, max_shard_size="5GB")
    if model.dtype != origin.dtype != torch.float32 and not hasattr(model, "peft_config"):  # see rounding.dither
        config = copy.deepcopy(model.config)
        config.dtype = origin.dtype
        config.save_pretrained(folder)
    template.tokenizer.save_pretrained(folder)
    generation = copy.deepcopy(model.generation_config)
    generation.eos_token_id = template.stop_tokens(model)
    generation.to_json_file(folder / "generation_config.json")
    for name in COPIED:
        if file := origin.find(name) or origin.find(name, origin.base):
            shutil.copyfile(file, folder / name)
    if origin.four_bit and hasattr(model, "peft_config"):  # the adapter fits only the weights that it was trained on
        dtype = next(name for name, dtype in DTYPES.items() if dtype == origin.dtype)
        (folder / NOTE).write_text(json.dumps({"load_in_4bit": True, "dtype": dtype}))
