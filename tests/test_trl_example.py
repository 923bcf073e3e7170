"""examples/trl_dpo_cov.py against the installed TRL."""

import re

import pytest
import torch
import transformers as hf
from datasets import Dataset
from helpers import ROOT, make_model, make_rows, make_tokenizer, read_jsonl, write_jsonl
from peft import LoraConfig

import offline_dpo_cov

trl = pytest.importorskip("trl")

from examples.trl_dpo_cov import DPOCOVConfig, DPOCOVTrainer  # noqa: E402 (it needs TRL)

# The leading space keeps a reply's first token from merging with the prompt.
ROWS = [row | {side: " " + row[side] for side in ("chosen", "rejected")} for row in make_rows(6)]
OFF, ON = {"lam": 1.0, "eta": 0.0, "omega": 0.0}, {"lam": 0.45, "eta": 0.02, "omega": 0.1}
LR, BETA, STEPS = 1e-3, 0.1, 4


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("plain"), template=None)


def build(model, folder, knobs=None, lora=False, rows=ROWS, trainer_options=None, **options):
    """Stock TRL if there are no knobs. Each step sees every pair, so the order does not matter."""
    options = {"per_device_train_batch_size": len(rows), "max_steps": STEPS, "beta": BETA, "bf16": False} | options
    options |= {"learning_rate": LR, "lr_scheduler_type": "constant", "logging_steps": 1, "use_cpu": True}
    options |= {"output_dir": str(folder), "save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    trainer, config = (DPOCOVTrainer, DPOCOVConfig) if knobs else (trl.DPOTrainer, trl.DPOConfig)
    return trainer(
        model,
        args=config(**options, **knobs or {}),
        train_dataset=Dataset.from_list(rows),
        eval_dataset=Dataset.from_list(rows[:3]),
        peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear") if lora else None,
        **trainer_options or {},
    )


def train(trainer):
    trainer.train()
    return [line for line in trainer.state.log_history if "loss" in line]


def assert_same_run(ours, stock):
    for line, stock_line in zip(train(ours), train(stock), strict=True):
        assert {key: line[key] for key in stock_line} == pytest.approx(stock_line, rel=1e-4, abs=1e-5)
    assert line["step"] == STEPS and line["rewards/margins"] > 0.01
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), atol=1e-5, rtol=0)
    assert ours.evaluate()["eval_loss"] == pytest.approx(stock.evaluate()["eval_loss"], rel=1e-4)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("precompute", [False, True], ids=["live", "precomputed"])
def test_terms_off_is_stock_trl_in_every_log_and_weight(model, tmp_path, lora, precompute):
    options = {"lora": lora, "precompute_ref_log_probs": precompute}
    assert_same_run(build(model, tmp_path, OFF, **options), build(model, tmp_path, **options))


def test_a_mixture_of_experts_keeps_its_router_loss(tmp_path):
    moe = make_model(tmp_path / "moe", "mixtral", template=None, num_local_experts=4, router_aux_loss_coef=0.1)
    ours = build(moe, tmp_path, OFF)
    assert_same_run(ours, build(moe, tmp_path))
    assert ours.state.log_history[0]["loss"] > 0.8  # ln 2 and the router's part


@pytest.fixture(scope="module")
def our_run(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ours")
    flags = {"beta": BETA, "lr": LR, "epochs": STEPS, "batch_size": len(ROWS), "lora_rank": 0, "val_fraction": 0.0}
    data = write_jsonl(folder / "pairs.jsonl", ROWS)
    offline_dpo_cov.main(
        offline_dpo_cov.Args(model=model, dataset=data, dtype="fp32", output_dir=folder / "run", **flags, **ON)
    )
    return read_jsonl(folder / "run" / "metrics.jsonl")


@pytest.mark.parametrize(
    "options",
    [{}, {"precompute_ref_log_probs": True}, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}],
    ids=["live", "precomputed", "accumulated"],
)
def test_terms_on_follows_offline_dpo_cov_step_by_step(model, our_run, tmp_path, options):
    keys = ["loss", "loss/preference", "loss/noise", "loss/regularizer", "xi_share", "rewards/margins", "grad_norm"]
    assert our_run[0]["loss/noise"] > 0.01 and our_run[0]["loss/regularizer"] > 0.01
    for line, our_line in zip(train(build(model, tmp_path, ON, **options)), our_run, strict=True):
        assert [line[key] for key in keys] == pytest.approx([our_line[key] for key in keys], rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("precompute, passes", [(False, 2), (True, 1)])
def test_a_step_costs_no_extra_forward_pass(model, tmp_path, precompute, passes):
    trainer, calls = build(model, tmp_path, ON, lora=True, precompute_ref_log_probs=precompute), []
    trainer.model.register_forward_hook(lambda *_: calls.append(1))
    trainer.train()
    assert len(calls) == passes * STEPS and trainer.precompute_ref_logps == precompute


@pytest.mark.filterwarnings("ignore:`return_outputs=True`")
def test_compute_metrics_still_gets_logits(model, tmp_path):
    options = {"compute_metrics": lambda result: {"vocabulary": result.predictions.shape[-1]}}
    result = build(model, tmp_path, ON, trainer_options=options).evaluate()
    assert result["eval_vocabulary"] == len(make_tokenizer())
    parts = [result[f"eval_loss/{name}"] for name in ("preference", "noise", "regularizer")]
    assert result["eval_loss"] == pytest.approx(sum(parts), rel=1e-5) and min(parts) > 0.01


def test_images(tmp_path):
    from PIL import Image

    template = (
        "{% for m in messages %}{% for part in m.content %}{{ part.text or '<image>' }}{% endfor %}</s>{% endfor %}"
    )
    tokenizer = make_tokenizer(None)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    images = hf.CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    hf.LlavaProcessor(images, tokenizer, patch_size=4, chat_template=template).save_pretrained(tmp_path / "llava")
    size = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(image_size=8, patch_size=4, **size),
        text_config=hf.LlamaConfig(vocab_size=len(tokenizer), **size),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    hf.LlavaForConditionalGeneration(config).save_pretrained(tmp_path / "llava")
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = [
        {key: [{"role": role, "content": row[key]}] for key, role in roles.items()}
        | {"images": [Image.new("RGB", (8, 8), (40 * i, 0, 0))]}
        for i, row in enumerate(ROWS)
    ]
    llava = str(tmp_path / "llava")
    assert_same_run(build(llava, tmp_path, OFF, rows=rows), build(llava, tmp_path, rows=rows))
    first, *_, final = train(build(llava, tmp_path, ON, rows=rows))
    assert first["loss/noise"] > 0.01 and final["loss"] < first["loss"]


@pytest.mark.parametrize(
    "name, value",
    [
        ("lam", 0.0),
        ("lam", float("nan")),
        ("eta", -1.0),
        ("omega", float("inf")),
        ("loss_type", ["ipo"]),
        ("loss_weights", [2.0]),
        ("f_divergence_type", "js_divergence"),
        ("ld_alpha", 0.5),
        ("use_weighting", True),
    ],
)
def test_what_would_give_another_loss_is_refused(tmp_path, name, value):
    with pytest.raises(ValueError, match=name):
        DPOCOVConfig(str(tmp_path), use_cpu=True, **{name: value})


def test_a_stock_config_is_refused_before_the_model_loads(tmp_path):
    with pytest.raises(TypeError, match="DPOCOVConfig"):
        DPOCOVTrainer(str(tmp_path / "missing"), args=trl.DPOConfig(str(tmp_path), use_cpu=True))


def test_the_documented_snippet_trains(model, tmp_path, monkeypatch):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/trl.md").read_text(), re.DOTALL)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    write_jsonl(tmp_path / "pairs.jsonl", ROWS)
    names = {}
    exec(code.replace("HuggingFaceTB/SmolLM2-135M-Instruct", model), names)
    assert names["trainer"].evaluate(Dataset.from_list(ROWS))["eval_rewards/margins"] > 0
    assert (tmp_path / "runs/trl/adapter_model.safetensors").exists()
