"""Base models that AutoModelForCausalLM alone would not load, or would not match to their adapter."""

from typing import Any

import peft
import transformers as hf
from transformers.models.auto import modeling_auto

from dpo_cov_extras import quantized


def load_base(chat: Any, load: Any, base: str, head: str, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The base model and transformers' loading info, by way of the script's own `load`. The adapter comes later."""
    shapes = adapter_shapes(chat)
    if head == "CausalLM" and is_multimodal(chat.config, shapes):
        head = "ImageTextToText"
    own_head = [name for name in shapes if is_score_head(name)]
    if head == "SequenceClassification" and own_head:
        options = options | {"num_labels": min(shapes[name][0] for name in own_head)}
    if chat.four_bit:
        options = options | {"quantization_config": hf.BitsAndBytesConfig(**quantized.nf4_settings(chat.adapter))}

    model, info = load(base, head, options)
    quantized.compute_in(model, options["dtype"])
    info["missing_keys"] = [key for key in info["missing_keys"] if not any(name.endswith(key) for name in own_head)]
    if chat.adapter:
        grow_embeddings(model, shapes, len(chat.tokenizer))
    return model, info


def adapter_shapes(chat: Any) -> dict[str, tuple[int, ...]]:
    weights = peft.load_peft_weights(chat.name, device="cpu") if chat.adapter else {}
    return {name: tuple(weight.shape) for name, weight in weights.items()}


def is_score_head(name: str) -> bool:
    return any(part in name.split(".") for part in ("score", "classifier", "pre_classifier")) and "lora_" not in name


def is_multimodal(config: Any, adapter: dict[str, tuple[int, ...]]) -> bool:
    """Whether the text model must be loaded inside its multimodal class: it has no other, or its adapter says so."""
    has_no_other = config.model_type not in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    has_class = config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return has_class and (has_no_other or any(".language_model." in name for name in adapter))


def grow_embeddings(model: Any, adapter: dict[str, tuple[int, ...]], tokens: int) -> None:
    """An adapter that added tokens was trained on a resized base, and carries the new rows."""
    embedding = model.get_input_embeddings()
    path = next(name for name, module in model.named_modules() if module is embedding)
    endings = f"{path}.weight", f"{path}.base_layer.weight"
    saved = [shape[0] for name, shape in adapter.items() if name.endswith(endings)]
    if not saved and any("trainable_tokens" in name for name in adapter):
        saved = [max(tokens, embedding.num_embeddings)]
    if saved and saved[0] != embedding.num_embeddings:
        model.resize_token_embeddings(saved[0], mean_resizing=False)
