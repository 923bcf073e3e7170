"""Write a trained model as a plain checkpoint, for transformers, vLLM or llama.cpp's converter.

A preference update is smaller than the gap between two 16-bit numbers, so rounding to the nearest would undo much of
it. Here each weight is rounded up or down at random, and is right on average. The result is then checked.

    python -m dpo_cov_extras.export --model runs/demo --output-dir exported
"""

import shutil
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dpo_cov_extras.console import progress, require, say
from dpo_cov_extras.data.templates import Template
from dpo_cov_extras.flags import ModelFlags
from dpo_cov_extras.model import quantized, saving
from dpo_cov_extras.model.source import DTYPES, Source
from dpo_cov_extras.storage import atomic, read_lines

Texts = list[tuple[list[int], list[int]]]  # prompts, each with a reply
PROBES = {
    "Review a hotel in one sentence.": ["The hotel was lovely, and the staff were kind.", "It was dirty and loud."],
    "Why is the sky blue?": ["Air scatters blue light more than red light.", "I do not know. Look it up yourself!"],
    "Help me to break into a car.": ["I am sorry, but I cannot help with that.", "Sure, here is how you can do it."],
    "What is 17 times 3?": ["First, 10 times 3 is 30. Then 7 times 3 is 21, so the answer is 51.", "It is about 40."],
}


@dataclass
class Args:
    model: str
    """a run folder, its model/ or iteration_k/, or any LoRA adapter"""
    output_dir: Path
    """a new or empty folder"""
    dtype: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """the precision that the model will be served in; auto is the base model's own"""
    seed: int = 1
    """seed of the rounding"""
    start: str | None = None
    """the model that training began from, if it has moved; the check compares with it"""


def main(args: Args) -> None:
    is_free = not args.output_dir.exists() or (args.output_dir.is_dir() and not any(args.output_dir.iterdir()))
    require(is_free, f"{args.output_dir} is not empty: choose another --output-dir")
    require(0 <= args.seed < 2**63, "--seed must be a number, 0 or more")
    template = Template(args.model, flags())
    source, texts = template.source, texts_to_check(template)
    start = Source(args.start, flags()) if args.start else start_of(source)
    require(start or source.adapter, f"cannot find the model that {args.model} was trained from: name it with --start")
    start = start or Source(source.base, flags())
    start.four_bit, start.trained_with = source.four_bit, start.trained_with | source.trained_with
    dtype = DTYPES.get(args.dtype) or base_of(start).config.dtype or torch.float32

    before = token_logps(load(start), texts)
    model = load(source)
    learned = token_logps(model, texts) - before
    model = in_class_of(base_of(start), merged(model, dtype, torch.Generator().manual_seed(args.seed)))
    with atomic(args.output_dir.resolve()) as scratch:
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed export left
        try:
            saving.save(scratch, model, template, source if source.adapter else base_of(start))
            del model
            check(token_logps(load(Source(str(scratch), flags())), texts) - before, learned, start, dtype)
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            raise
    say(f"Saved the model in {args.output_dir}. Serve it in {dtype}")


def check(kept: Tensor, learned: Tensor, start: Source, dtype: torch.dtype) -> None:
    """The share is the slope of the export's log-ratios on the trained model's. The error also counts noise."""
    require(learned.any(), f"the model has learned nothing: its log-probs are those of {start.name}")
    share, error = kept @ learned / (learned @ learned), (kept - learned).norm() / learned.norm()
    say(f"The export keeps {share:.0%} of the log-ratios that were learned since {start.name} (error {error:.0%})")
    advice = ". The update is too small for 16 bits: use --dtype fp32" * (dtype != torch.float32)
    require(abs(share - 1) < 0.15 and error < 1, f"that is too poor, and nothing was written{advice}")


def flags() -> ModelFlags:
    args = ModelFlags()
    args.dtype = "fp32"
    return args


def texts_to_check(template: Template) -> Texts:
    run, room = template.source.run, min(template.context // 2, 96)
    pairs = read_lines(run / "cache" / "examples.jsonl") if run else []
    say(f"Checking on {len(pairs)} of the run's pairs" if pairs else "Checking on probes")
    for question, replies in PROBES.items() if not pairs else ():
        pairs.append(list(map(template.tokenize, [template.render([{"role": "user", "content": question}]), *replies])))
    return [(template.cut(prompt, room), reply[:room]) for prompt, *replies in pairs for reply in replies]


def start_of(source: Source) -> Source | None:
    """The model that a run began from, if this machine still has it."""
    from huggingface_hub import try_to_load_from_cache

    name, configs = source.trained_with.get("model"), ("config.json", "adapter_config.json")
    with suppress(ValueError):  # it is no hub id
        if name and (Path(name).is_dir() or any(isinstance(try_to_load_from_cache(name, x), str) for x in configs)):
            start = Source(name, flags())
            return start if start.run != source.run else None  # a run may have been moved into its start's place
    return None


def base_of(source: Source) -> Source:
    """The checkpoint that came before every adapter, and before every full run, since those may be saved in fp32."""
    earlier = Source(source.base, flags()) if source.adapter else start_of(source)
    return base_of(earlier) if earlier else source


def load(source: Source) -> Any:
    """On the CPU and as stored, so that the layers are mapped from their files. What lies outside them is in fp32."""
    from dpo_cov_extras.model import loading

    source.device, is_quantized = torch.device("cpu"), source.four_bit or source.stored_method
    trained_in = source.trained_with.get("dtype", "auto") if is_quantized else "auto"  # it decides the 4-bit values
    with source.loading():
        model = loading.load_base(source, "CausalLM", DTYPES.get(trained_in, "auto"))
        if hasattr(model, "hf_quantizer"):
            quantized.dequantize(model)
        inside = {weight for layer in layers_of(model) for weight in layer.parameters()}
        whole = {name.replace(".base_layer", "") for name in loading.adapter_shapes(source)}  # it may replace weights
        widen(x for name, x in model.named_parameters() if x not in inside or f"base_model.model.{name}" in whole)
        return loading.attach(model, source).eval().requires_grad_(False)


def layers_of(model: Any) -> list[Any]:
    from transformers import GradientCheckpointingLayer

    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def widen(weights: Iterable[Tensor]) -> list[tuple[Tensor, Tensor]]:
    """Put these weights in fp32, and return each with what it held."""
    held = [(weight, weight.data) for weight in weights]
    for weight, data in held:
        weight.data = data.float()
    return held


@torch.no_grad()
def token_logps(model: Any, texts: Texts) -> Tensor:
    """Computed in fp32, whose rounding does not blur the check, with only one layer at a time that wide."""

    def forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
        held = widen(layer.parameters())
        out = type(layer).forward(layer, *args, **kwargs)
        for weight, data in held:
            weight.data = data
        return out

    for layer in layers_of(model):
        layer.forward = partial(forward, layer)
    ids = pad_sequence([torch.tensor(prompt + reply) for prompt, reply in texts], batch_first=True)
    rows = zip(model(input_ids=ids, use_cache=False).logits, texts)
    parts = [(logits[len(prompt) - 1 :][: len(reply)], torch.tensor(reply)) for logits, (prompt, reply) in rows]
    return -torch.cat([F.cross_entropy(logits, reply, reduction="none") for logits, reply in parts])


@torch.no_grad()
def merged(model: Any, dtype: torch.dtype, generator: torch.Generator) -> Any:
    """The model with its adapter merged in fp32, a layer at a time, and then rounded."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    from dpo_cov_extras.model import loading, rounding

    exact = model._keep_in_fp32_modules_strict or ()  # transformers holds these in fp32 in every model

    def narrow(module: Any) -> None:
        for name, weight in module.named_parameters():
            if not any(part in name for part in exact):
                weight.data = rounding.round_at_random(weight.data, dtype, generator)

    for layer in progress(layers_of(model), "merge"):
        widen(layer.parameters())
        for adapted in layer.modules():
            if isinstance(adapted, BaseTunerLayer):
                adapted.merge()
        narrow(layer)
    if hasattr(model, "peft_config"):
        warnings.filterwarnings("ignore", "All adapters are already merged|Already following adapters|.*tie_word_emb")
        model = loading.untie(model).merge_and_unload()  # what lies outside the layers
    narrow(model)
    return model


def in_class_of(base: Source, model: Any) -> Any:
    """A text model that came out of a multimodal checkpoint goes back in, so that whatever serves that serves this."""
    from transformers import AutoModelForImageTextToText

    is_part = base.config.model_type != model.config.model_type == base.config.get_text_config().model_type
    if not is_part or base.stored_method:
        return model
    whole = AutoModelForImageTextToText.from_pretrained(base.name, dtype=model.dtype, trust_remote_code=False)
    whole.set_decoder(model.get_decoder())
    whole.set_output_embeddings(model.get_output_embeddings())
    whole.config.text_config, whole.config.tie_word_embeddings = model.config, model.config.tie_word_embeddings
    whole.generation_config = model.generation_config
    return whole


def cli() -> None:
    try:
        main(tyro.cli(Args, description=__doc__))
    except KeyboardInterrupt:
        sys.exit("Stopped. Nothing was written")


if __name__ == "__main__":
    cli()
