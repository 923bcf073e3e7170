"""The flags that the add-on gives to the scripts."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass
class ModelFlags:
    chat_template: Path | None = None
    """a Jinja file to use in place of the model's chat template; a judge keeps its own"""
    thinking: Literal["auto", "on", "off"] = "auto"
    """whether a reasoning model reasons; auto leaves it to the template"""
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """auto is bf16 on a CUDA GPU that has it, fp16 on one that does not, and fp32 elsewhere"""
    load_in_4bit: bool = False
    """hold frozen weights, a local judge's too, in 4 bits (QLoRA); needs bitsandbytes"""


@dataclass
class Args(ModelFlags):
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """linear and cosine warm up for a tenth of the steps, then fall toward 0"""
    dataset_config: str | None = None
    """the config of a hub dataset or dataset folder that has several"""
    columns: tuple[str, ...] = ()
    """what your columns hold, such as: prompt=query a=first b=second winner=label"""
    eval_dataset: str | None = None
    """take the held-out pairs from here, in place of --val-fraction"""
    eval_split: str | None = None
    """or from this split"""
    shard: bool = False
    """offline, under torchrun: divide the weights and the optimizer among the processes"""


@dataclass
class OnlineArgs:
    judge_concurrency: int = 16
    """calls at a time to an endpoint"""
