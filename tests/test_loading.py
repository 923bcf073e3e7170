"""The model that loads is the model that was named."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from helpers import ROOT, chat_of, load_pairs, make_model, make_tokenizer, read_jsonl, reply_logp, said
from safetensors.torch import load_file, save_file
from test_offline import run

TEXT = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 300, "head_dim": 8}
TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}


def with_adapter(model, folder, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained(folder)
    return model


def assert_is_the_reference(model, name, data, folder):
    run(str(name), data, folder, dtype="fp32", epochs=1)
    record = read_jsonl(folder / "pairs.jsonl")[0]
    pair = load_pairs(str(name), data)[0][record["row"]]
    assert record["ref_logp_chosen"] == pytest.approx(reply_logp(model, pair.prompt, pair.chosen), abs=1e-3)


def multimodal(kind, folder):
    if kind == "mistral3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = hf.Mistral3Config(text_config=TEXT, vision_config=vision, image_token_index=299)
    else:
        vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
        linear = {f"linear_{name}_head_dim": 8 for name in ("key", "value")}
        text = TEXT | linear | {"layer_types": ["linear_attention", "full_attention"], "head_dim": 32}
        config = hf.Qwen3_5Config(text_config=text, vision_config=vision)
    torch.manual_seed(0)
    hf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return hf.AutoModelForImageTextToText.from_pretrained(folder)


def test_mistral3_with_its_processors_template(data, tmp_path):
    model, template = multimodal("mistral3", tmp_path / "m"), tmp_path / "m/chat_template.jinja"
    template.with_suffix(".json").write_text(json.dumps({"chat_template": template.read_text()}))
    template.unlink()
    assert chat_of(str(tmp_path / "m")).ending[1] == "<|im_end|>"
    assert_is_the_reference(model, tmp_path / "m", data, tmp_path / "run")


def test_an_adapter_made_on_a_multimodal_class(data, tmp_path):
    model = with_adapter(multimodal("qwen3_5", tmp_path / "m"), tmp_path / "sft")
    assert_is_the_reference(model, tmp_path / "sft", data, tmp_path / "run")


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}])
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`", "ignore:Found unexpected")
def test_an_adapter_with_added_tokens_and_then_its_run_folder(llama, data, tmp_path, options):
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(llama), make_tokenizer()
    tokenizer.add_tokens(["good", "<extra>"])
    model.resize_token_embeddings(len(tokenizer) + 7, mean_resizing=False)
    model = with_adapter(model, tmp_path / "sft", **options)
    tokenizer.save_pretrained(tmp_path / "sft")
    assert_is_the_reference(model, tmp_path / "sft", data, tmp_path / "run")
    trained = chat_of(str(tmp_path / "run/model")).load_model(torch.float32)
    assert_is_the_reference(trained, tmp_path / "run", data, tmp_path / "again")


@pytest.mark.filterwarnings("ignore:Found missing")
def test_an_adapter_whose_keys_do_not_match_stops_the_run(script, llama, tmp_path):
    with_adapter(hf.AutoModelForCausalLM.from_pretrained(llama), tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file({key.replace("layers", "blocks"): value for key, value in load_file(file).items()}, file)
    with pytest.raises(SystemExit, match="does not match its base"):
        chat_of(str(tmp_path), script("offline_dpo_cov")).load_model(torch.float32)


def test_a_base_that_has_moved_is_named(tmp_path):
    with_adapter(hf.AutoModelForCausalLM.from_pretrained(make_model(tmp_path / "base")), tmp_path / "sft")
    shutil.move(tmp_path / "base", tmp_path / "elsewhere")
    with pytest.raises(SystemExit, match=r"cannot find .*base, the base of the adapter .*sft"):
        chat_of(str(tmp_path / "sft"))


def test_a_reward_model_is_no_policy(script, reward_model):
    with pytest.raises(SystemExit, match="is no CausalLM model"):
        chat_of(reward_model, script("offline_dpo_cov")).load_model(torch.float32)


def test_a_tokenizer_in_mistrals_own_format(data, tmp_path):
    shipped = Path(pytest.importorskip("mistral_common").__file__).parent / "data/tekken_240911.json"
    shutil.copy(shipped, tmp_path / "tekken.json")
    hf.MistralConfig().save_pretrained(tmp_path)
    pair, row = load_pairs(str(tmp_path), data, max_samples=1)[0][0], read_jsonl(data)[0]
    official = hf.AutoTokenizer.from_pretrained(tmp_path, mistral_format=True)
    assert list(pair.prompt) == official.apply_chat_template([said("user", row["prompt"])])["input_ids"]
    assert list(pair.chosen) == [*official.encode(row["chosen"], add_special_tokens=False), official.eos_token_id]


def test_no_kernel_is_fetched_from_the_hub(llama):
    pytest.importorskip("bitsandbytes")
    program = f"""
import kernels, offline_dpo_cov as dpo
fetched = []
kernels.get_kernel = lambda *name, **options: fetched.append(name)
dpo.Chat({llama!r}, dpo.Args()).load_model(dpo.torch.float32)
from transformers.integrations import hub_kernels
assert not fetched and not hub_kernels._kernels_enabled()
"""
    environment = {name: value for name, value in os.environ.items() if name != "USE_HUB_KERNELS"}
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, env=environment, check=True)
