from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from test_fast_path import (
    random_pairs,
    saved_numbers,
    tiny_model,
    turn_on_checkpointing,
    values_and_gradient,
)

from dpo_cov_extras import memory
from dpo_cov_extras.fast.check import choose_path

GB = 2**30


def llama_8b(**options):
    shape = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**shape), dtype=torch.bfloat16, **options)
    return model.requires_grad_(False)


def give(monkeypatch, total, free):
    monkeypatch.setattr(memory, "capacity", lambda device: (total * GB, free * GB))


@pytest.mark.parametrize("kind", ["llama", "gemma2", "mixtral", "qwen3_5_text"])
def test_two_short_passes_foretell_what_a_long_pair_keeps(kind):
    model = tiny_model(kind, hidden_size=256, head_dim=64, intermediate_size=768)
    logps, *_ = choose_path(model, torch.float32, 1024)
    fixed, per_token = memory.saved_bytes(model, torch.float32, 1024)
    kept = 4 * saved_numbers(logps, model, random_pairs([(10, 1000, 1000)]))
    assert kept / 1.4 < fixed + 2010 * per_token < 2 * kept
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    "total, free, limit, expected",
    [
        (80, 64, 2048, (4096, False)),
        (24, 8, 2048, (4096, True)),
        (80, 8, 2048, (4096, True)),  # another program holds most of the card: the packs stay as they were
        (24, 9, 256, (1024, False)),  # short pairs: smaller packs cost less than checkpointing
        (80, 64, 8192, (4096, True)),  # one pair alone may be too long
        (80, 3, 256, (1024, True)),
    ],
)
def test_the_plan_for_an_8b_model(monkeypatch, total, free, limit, expected):
    give(monkeypatch, total, free)
    monkeypatch.setattr(memory, "saved_bytes", lambda *_: (0, 4.7e6))
    assert memory.plan(llama_8b(), torch.bfloat16, limit) == expected


@pytest.mark.gpu
def test_a_tiny_model_is_checkpointed_only_when_memory_is_short_and_no_bit_changes(monkeypatch):
    model = tiny_model()
    logps, *_ = choose_path(model, torch.float32, 512)
    tokens, checkpointing = memory.plan(model, torch.float32, 512)
    assert tokens >= 1024 and not checkpointing
    expected = values_and_gradient(logps, model)
    give(monkeypatch, 16, 0.1)
    assert memory.plan(model, torch.float32, 512)[1]
    turn_on_checkpointing(model)
    assert all(map(torch.equal, values_and_gradient(logps, model), expected))


def test_the_sampling_budget_follows_the_total_memory_and_not_the_free(monkeypatch):
    model, budgets = llama_8b(), {}
    for total, free in [(24, 8), (24, 1), (80, 1)]:
        give(monkeypatch, total, free)
        budgets[total, free] = memory.sampling_tokens(model)
    assert budgets[24, 8] == budgets[24, 1] < budgets[80, 1]
    assert budgets[24, 8] * 2 * 32 * 1024 * 2 < 8 * GB / 2  # its keys and values
    assert memory.sampling_tokens(llama_8b(attn_implementation="eager")) < budgets[80, 1]
    assert memory.sampling_tokens(tiny_model().cpu()) == 32768


def test_processes_on_one_machine_share_its_memory_and_a_container_limits_it(monkeypatch, tmp_path):
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: SimpleNamespace(total=640 * GB, available=400 * GB))
    for text, limit in [("max\n", float("inf")), (f"{80 * GB}\n", 80 * GB)]:
        (tmp_path / "memory.max").write_text(text)
        assert memory.container_limit(tmp_path / "memory.max") == limit
    monkeypatch.setattr(memory, "container_limit", lambda: 80 * GB)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    total, free = memory.capacity(torch.device("cpu"))
    assert total == 40 * GB and 20 * GB < free < total
