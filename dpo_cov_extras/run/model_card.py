"""The README.md of a saved model: what it was trained from, on what and how, and how to load it."""

from pathlib import Path
from typing import Any

from dpo_cov_extras.model.policy import Policy
from dpo_cov_extras.model.quantized import nf4_settings
from dpo_cov_extras.model.source import Source
from dpo_cov_extras.run.record import MAY_CHANGE

UNLISTED = MAY_CHANGE | {"lr", "format_version"}


def write(folder: Path, flags: dict[str, Any], log: list[dict[str, float]], policy: Policy, accuracy: str) -> None:
    """A card is meant for sharing, so a local path is given by its last part alone."""
    from huggingface_hub import ModelCardData

    is_adapter, base = (folder / "adapter_config.json").exists(), policy.source.base
    has_terms = flags["lam"] < 1 or flags["eta"] > 0 or flags["omega"] > 0
    header = ModelCardData(
        base_model=None if Path(base).exists() else base,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["dpo", "dpo-cov"] if has_terms else ["dpo"],
    )
    rows = {"start and reference": shown(flags["model"]), "data": shown(flags["dataset"])}
    rows["script"] = f"{flags['script']}, SHA-256 {flags['script_sha256']}"
    rows["trained"] = f"{'an adapter' if is_adapter else 'every weight'}, for {log[-1]['step'] if log else 0} steps"
    rows["lr"] = shown(flags["lr"] or max((line["lr"] for line in log if "lr" in line), default="the default"))
    listed = [name for name, value in flags.items() if name not in UNLISTED and value not in (None, [])]
    rows |= {name: shown(flags[name]) for name in listed if not name.endswith("sha256")}
    table = "\n".join(f"| {name} | {value} |" for name, value in rows.items())

    figures = f"Preference accuracy {accuracy}." if accuracy else "No pairs were held out."
    card = f"""---
{header.to_yaml()}
---

# {shown(flags["model"])}, trained with {flags["script"]}

DPO-COV is DPO with three extra terms: `lam` against corrupted labels, `eta` against overoptimization and `omega`
against verbosity. See Chen, Li, Yu and Huang, [arXiv 2510.05526](https://arxiv.org/abs/2510.05526).
{"" if has_terms else "All three were off in this run, so its loss is plain DPO's or the one that the table names."}

| Setting | Value |
|---|---|
{table}

## Held-out pairs

{figures}

## Use

```python
{loading_code(policy.model, policy.source, is_adapter)}
```
"""
    (folder / "README.md").write_text(card, "utf-8")


def loading_code(model: Any, source: Source, is_adapter: bool) -> str:
    """An adapter that was trained on 4-bit weights is loaded on the same ones."""
    kind = type(model.get_base_model() if is_adapter else model).__name__.removeprefix("FSDP")
    lines = ["from peft import PeftModel"] if is_adapter else []
    names = ["AutoTokenizer", *["BitsAndBytesConfig"] * source.four_bit, *["GenerationConfig"] * is_adapter, kind]
    lines += [f"from transformers import {', '.join(names)}", ""]
    lines.append('tokenizer = AutoTokenizer.from_pretrained("THIS_FOLDER")')
    where = f'"{shown(source.base) if is_adapter else "THIS_FOLDER"}"'
    if source.four_bit:
        dtype = str(source.dtype).removeprefix("torch.")
        settings = nf4_settings(source.adapter) | {"bnb_4bit_compute_dtype": dtype}
        lines += ["nf4 = BitsAndBytesConfig(", *(f"    {name}={value!r}," for name, value in settings.items()), ")"]
        where += f', dtype="{dtype}", quantization_config=nf4'
    lines.append(f"model = {kind}.from_pretrained({where})")
    if is_adapter:  # peft would leave the base's own stop tokens in place
        lines.append('model.generation_config = GenerationConfig.from_pretrained("THIS_FOLDER")')
        lines.append('model = PeftModel.from_pretrained(model, "THIS_FOLDER")')
    return "\n".join(lines)


def shown(value: Any) -> str:
    is_local = isinstance(value, str) and (Path(value).exists() or Path(value).is_absolute())
    return Path(value).resolve().name if is_local else str(value)
