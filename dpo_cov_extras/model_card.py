"""The README.md of a saved model: what it was trained from, on what and how, and how to load it."""

from pathlib import Path
from typing import Any

from dpo_cov_extras.quantized import nf4_settings

SETTINGS = "beta", "lam", "eta", "omega", "lr_schedule", "epochs", "batch_size", "max_length", "seed"
ONLINE_SETTINGS = "judge", "iterations", "temperature", "offline_fraction"


def write(folder: Path, run: Any) -> None:
    """`run` is a script's Run. A card is meant for sharing, so a local path is given by its last part alone."""
    from huggingface_hub import ModelCardData

    flags, data, last = run.record, run.data, run.lines[-1] if run.lines else {}
    is_adapter, base = (folder / "adapter_config.json").exists(), data.chat.base
    header = ModelCardData(
        base_model=None if Path(base).exists() else base,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["dpo", "dpo-cov"],
    )
    rows = {"start and reference": shown(flags["model"]), "data": shown(flags["dataset"]), "steps": run.policy.step}
    rows["trained"] = "an adapter" if is_adapter else "every weight"
    rows["lr"] = flags["lr"] or max((line["lr"] for line in run.lines if "lr" in line), default="the default")
    rows |= {name: shown(flags[name]) for name in SETTINGS + ONLINE_SETTINGS if flags.get(name) is not None}
    rows |= {name: flags[name] for name in ("flip_rate", "load_in_4bit") if flags[name]}
    table = "\n".join(f"| {name} | {value} |" for name, value in rows.items())

    figures = "No pairs were held out."
    if "eval/loss" in last:
        figures = f"Preference accuracy {run.accuracy()}."
        figures += f" Plain DPO loss {last['eval/dpo_loss']:.3f}." if "eval/dpo_loss" in last else ""
    card = f"""---
{header.to_yaml()}
---

# {shown(flags["model"])}, trained with {"online" if "iterations" in flags else "offline"} DPO-COV

DPO-COV is DPO with three extra terms: `lam` against corrupted labels, `eta` against overoptimization and `omega`
against verbosity. See Chen, Li, Yu and Huang, [arXiv 2510.05526](https://arxiv.org/abs/2510.05526).

| Setting | Value |
|---|---|
{table}

## Held-out pairs

{figures}

## Use

```python
{loading_code(run.policy.model, data.chat, is_adapter)}
```
"""
    (folder / "README.md").write_text(card, "utf-8")


def loading_code(model: Any, chat: Any, is_adapter: bool) -> str:
    """An adapter that was trained on 4-bit weights is loaded on the same ones."""
    kind = type(model.get_base_model() if is_adapter else model).__name__.removeprefix("FSDP")
    lines = ["from peft import PeftModel"] if is_adapter else []
    lines += [f"from transformers import AutoTokenizer, {'BitsAndBytesConfig, ' if chat.four_bit else ''}{kind}", ""]
    lines.append('tokenizer = AutoTokenizer.from_pretrained("THIS_FOLDER")')
    source = f'"{shown(chat.base) if is_adapter else "THIS_FOLDER"}"'
    if chat.four_bit:
        dtype = str(chat.dtype).removeprefix("torch.")
        settings = nf4_settings(chat.adapter) | {"bnb_4bit_compute_dtype": dtype}
        lines += ["nf4 = BitsAndBytesConfig(", *(f"    {name}={value!r}," for name, value in settings.items()), ")"]
        source += f', dtype="{dtype}", quantization_config=nf4'
    lines.append(f"model = {kind}.from_pretrained({source})")
    if is_adapter:
        lines.append('model = PeftModel.from_pretrained(model, "THIS_FOLDER")')
    return "\n".join(lines)


def shown(value: Any) -> str:
    is_local = isinstance(value, str) and (Path(value).exists() or Path(value).is_absolute())
    return Path(value).resolve().name if is_local else str(value)
