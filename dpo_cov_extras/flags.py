"""The flags that the add-on gives to the scripts, and those of a script's own that it reads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


class ScriptFlags:
    """Every script's Args defines this. As a bare annotation outside a dataclass, it adds no flag."""

    dtype: Literal["auto", "bf16", "fp16", "fp32"]


class TrainerScriptFlags:
    """Likewise, in both trainers."""

    model: str
    dataset: str
    split: str
    max_length: int
    max_samples: int | None
    eval_dataset: str | None
    eval_split: str | None
    lora_rank: int
    seed: int
    output_dir: Path | None


@dataclass(kw_only=True)
class ModelFlags(ScriptFlags):
    chat_template: Path | None = None
    """a Jinja file to use in place of the model's chat template; a judge keeps its own"""
    thinking: Literal["auto", "on", "off"] = "auto"
    """whether a reasoning model reasons; auto leaves it to the template"""
    load_in_4bit: bool = False
    """hold frozen weights, a local judge's too, in 4 bits (QLoRA); needs bitsandbytes"""


@dataclass(kw_only=True)
class JudgeFlags(ModelFlags):
    judge_concurrency: int = 16
    """calls at a time to an endpoint"""


@dataclass(kw_only=True)
class TrainerFlags(ModelFlags, TrainerScriptFlags):
    dataset_config: str | None = None
    """the config of a hub dataset or dataset folder that has several"""
    columns: tuple[str, ...] = ()
    """what your columns hold, such as: prompt=query a=first b=second winner=label"""
    pack_tokens: int | None = None
    """tokens per forward pass, which sets memory and not the result; by default what suits the device"""
    gradient_checkpointing: bool = False
    """recompute each layer in the backward pass: less memory, more time"""
    shard: bool = False
    """offline, under torchrun: divide the weights and the optimizer among the processes"""
    save_every: int = 50
    """steps between checkpoints"""
    resume: bool = False
    """go on with the run in --output-dir, given the same flags"""
    track: bool = False
    """also log to Weights & Biases"""


@dataclass(kw_only=True)
class OnlineFlags(TrainerFlags, JudgeFlags):
    pass
