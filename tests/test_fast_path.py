import copy
import inspect
import random
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils.checkpoint import checkpoint

from dpo_cov_extras.fast import attention, kernels, packed
from dpo_cov_extras.fast.check import choose_path
from dpo_cov_extras.fast.pairs import Probe

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
PACKED = {
    "llama": {"attention_dropout": 0.3, "attention_bias": True},
    "gpt2": {},
    "qwen3": {},
    "gemma2": {"sliding_window": 6, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.3},
    "mistral": {"sliding_window": 5},
    "mixtral": {"num_local_experts": 4},
}
UNPACKED = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "qwen3_5_text": HYBRID | {"linear_key_head_dim": 8, "linear_value_head_dim": 8},
    "gpt_oss": {"num_local_experts": 4, "sliding_window": 6},
}


def tiny_config(kind, **options):
    size = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 1024}
    if kind != "gpt2":
        size |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    ids = {"vocab_size": 300, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None, "initializer_range": 0.2}
    return hf.AutoConfig.for_model(kind, **size | ids | (PACKED | UNPACKED).get(kind, {}) | options)


def tiny_model(kind="llama", rank=4, dtype=torch.float32, lora=None, **options):
    torch.manual_seed(0)
    own = {"attn_implementation": "eager"} if kind == "gemma2" else {}
    model = hf.AutoModelForCausalLM.from_config(tiny_config(kind, **options), **own)
    if rank:
        targets = ["q_proj", "v_proj"] if kind in ("mixtral", "gpt_oss") else "all-linear"
        shape = {"r": rank, "lora_alpha": 2 * rank, "target_modules": targets, "fan_in_fan_out": kind == "gpt2"}
        model = peft.get_peft_model(model.to(dtype), peft.LoraConfig(task_type="CAUSAL_LM", **shape | (lora or {})))
        for weight in trainable(model):
            weight.data += 0.02 * torch.randn_like(weight)
    return model.to(DEVICE).eval()


def trainable(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def plain_logps(model, pairs):
    logps = []
    for pair in pairs:
        for reply in (pair.chosen, pair.rejected):
            ids = torch.tensor([[*pair.prompt, *reply]], device=model.device)
            logits = model(input_ids=ids[:, :-1], use_cache=False).logits[0, -len(reply) :]
            logps.append(-F.cross_entropy(logits.float(), ids[0, -len(reply) :], reduction="none"))
    return torch.nn.utils.rnn.pad_sequence(logps, batch_first=True).unflatten(0, (-1, 2))


def random_pairs(shapes=((13, 9, 17), (1, 1, 2), (4, 20, 1))):
    rng = random.Random(0)
    return [Probe(*(rng.choices(range(290), k=n) for n in shape)) for shape in shapes]


def values_and_gradient(logps, model, dtype=torch.float32, pairs=None):
    with torch.autocast(DEVICE, dtype, enabled=dtype != torch.float32):
        values = logps(model, pairs or random_pairs())
    model.zero_grad()
    (values.flatten() @ torch.linspace(-2, 3, values.numel(), device=DEVICE)).backward()
    return values.detach(), torch.cat([weight.grad.flatten() for weight in trainable(model)])


def assert_same(found, expected):
    assert torch.allclose(found[0], expected[0], atol=1e-3)
    assert (found[1] - expected[1]).norm() < 1e-4 * expected[1].norm()


def saved_numbers(logps, model, pairs):
    """How many numbers, weights apart, are kept for the backward pass."""
    saved, weights = [], {weight.data_ptr() for weight in model.parameters()}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        logps(model, pairs)
    storages = {x.untyped_storage(): x.element_size() for x in saved if x.data_ptr() not in weights}
    return sum(storage.nbytes() // size for storage, size in storages.items())


def turn_on_checkpointing(model):
    for layer in model.modules():
        if isinstance(layer, hf.modeling_layers.GradientCheckpointingLayer):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)


@pytest.mark.gpu
@pytest.mark.parametrize("rank", [4, 0], ids=["lora", "full with checkpointing"])
@pytest.mark.parametrize("kind", PACKED | UNPACKED)
def test_logps_and_gradients_equal_the_plain_forward(kind, rank):
    model = tiny_model(kind, rank)
    expected = values_and_gradient(plain_logps, model)
    logps, _, phrase = choose_path(model, torch.float32, 64)
    assert logps is (packed.packed_logps if kind in PACKED else packed.unpacked_logps), phrase
    assert phrase.startswith("fast path" if kind in PACKED else "plain path, since")
    if not rank:
        turn_on_checkpointing(model)
    assert_same(values_and_gradient(logps, model), expected)
    assert_same(values_and_gradient(plain_logps, model), expected)


def test_a_multimodal_class_is_packed():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = hf.Gemma3Config(text_config=tiny_config("gemma3_text").to_dict(), vision_config=vision)
    model = hf.Gemma3ForConditionalGeneration(config).to(DEVICE).eval()
    expected = plain_logps(model, random_pairs())
    logps, _, phrase = choose_path(model, torch.float32, 64)
    assert phrase == "fast path" and torch.allclose(logps(model, random_pairs()), expected, atol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rank", [0, 4])
def test_half_precision_is_close_to_fp32(rank, dtype):
    model = tiny_model(rank=rank, dtype=dtype)
    expected = values_and_gradient(plain_logps, copy.deepcopy(model).float())
    logps, _, phrase = choose_path(model, dtype, 64)
    values, gradient = values_and_gradient(logps, model, dtype)
    assert phrase == "fast path" and values.dtype == gradient.dtype == torch.float32
    assert torch.allclose(values, expected[0], atol=0.3)
    assert torch.cosine_similarity(gradient, expected[1], 0) > 0.99


def test_the_check_leaves_no_gradient_and_draws_no_random_number():
    model = tiny_model()
    state = torch.get_rng_state()
    choose_path(model, torch.float32, 64)
    assert all(weight.grad is None for weight in model.parameters()) and torch.equal(state, torch.get_rng_state())


def test_the_shortest_limit_is_packed():
    assert choose_path(tiny_model("gpt2", max_position_embeddings=2), torch.float32, 2).name == "fast path"


def test_a_leak_is_caught_even_in_bf16():
    model = tiny_model("lfm2", dtype=torch.bfloat16, initializer_range=0.02)
    assert "carry state" in choose_path(model, torch.bfloat16, 64).name


def test_positions_that_depend_on_the_row_are_caught_even_in_bf16():
    model = tiny_model(dtype=torch.bfloat16, initializer_range=0.02)
    rotary = model.base_model.model.model.rotary_emb
    own = rotary.forward
    rotary.forward = lambda x, position_ids: own(x, torch.arange(x.shape[1], device=DEVICE)[None])
    assert "ignores position_ids" in choose_path(model, torch.bfloat16, 64).name


@pytest.mark.parametrize("limit, phrase", [(32, "fast path"), (33, "changes with the longest sequence")])
def test_longrope_is_packed_only_within_its_first_range(limit, phrase):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    model = tiny_model("phi3", rope_parameters=rope, original_max_position_embeddings=32)
    assert phrase in choose_path(model, torch.float32, limit).name


def test_sinks_are_refused_by_name():
    assert "'s_aux'" in choose_path(tiny_model("gpt_oss"), torch.float32, 64).name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("fault", [{"scaling": 1.2 * 8**-0.5}, {"scaling": 0.8 * 8**-0.5}, {"sliding_window": None}])
def test_a_wrong_scale_or_window_is_caught(monkeypatch, fault, dtype):
    right = attention.packed_attention
    monkeypatch.setattr(attention, "packed_attention", lambda *args, **options: right(*args, **options | fault))
    model = tiny_model("mistral", dtype=dtype, sliding_window=40, initializer_range=0.02)
    assert "attention would be off" in choose_path(model, dtype, 512).name


def test_an_unknown_change_to_the_logits_leaves_the_scripts_own_function():
    model = tiny_model("falcon_h1", 0, lm_head_multiplier=3.0, mamba_d_ssm=32, mamba_n_heads=4, mamba_d_state=8)
    logps, _, phrase = choose_path(model, torch.float32, 64)
    assert logps is packed.plain_logps and "held whole" in phrase


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
@pytest.mark.parametrize("rank", [0, 4])
def test_logits_are_neither_held_whole_nor_kept_for_the_backward_pass(monkeypatch, kind, rank):
    monkeypatch.setattr(packed, "logits_at_once", lambda device: 50 * 20_000)
    model, pairs = tiny_model(kind, rank, vocab_size=20_000), random_pairs([(4, 200, 200)])
    logps, *_ = choose_path(model, torch.float32, 512)
    assert saved_numbers(logps, model, pairs) < 400 * 20_000 / 4
    assert saved_numbers(plain_logps, model, pairs) > 400 * 20_000
    rows = []
    model.get_output_embeddings().register_forward_hook(lambda module, inputs, out: rows.append(len(out)))
    values = logps(model, pairs)
    assert rows == [50] * 8 and torch.allclose(values, plain_logps(model, pairs), rtol=1e-5)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_everything_runs_inside_one_call_of_the_root(kind):
    model, events = tiny_model(kind), []
    logps, *_ = choose_path(model, torch.float32, 64)
    model.register_forward_pre_hook(lambda *_: events.append("enter"))
    model.get_output_embeddings().register_forward_hook(lambda *_: events.append("head"))
    model.register_forward_hook(lambda *_: events.append("leave"))
    logps(model, random_pairs())
    assert events == ["enter", "head", "leave"]


@pytest.mark.parametrize("kind, rank", [("llama", 4), ("gpt2", 0)])
def test_generating_and_saving_work_between_a_forward_and_its_backward(kind, rank, tmp_path):
    model = tiny_model(kind, rank)
    ids = torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]], device=DEVICE)
    options = {"input_ids": ids, "attention_mask": ids > 0, "max_new_tokens": 8, "pad_token_id": 0}
    expected, replies = values_and_gradient(plain_logps, model), model.generate(**options)
    model.save_pretrained(tmp_path / "before")
    logps, *_ = choose_path(model, torch.float32, 64)
    turn_on_checkpointing(model)

    def interrupted(model, pairs):
        values = logps(model, pairs)
        assert torch.equal(model.generate(**options), replies)
        model.save_pretrained(tmp_path / "after")
        return values

    assert_same(values_and_gradient(interrupted, model), expected)
    for file in (tmp_path / "before").iterdir():
        assert file.read_bytes() == (tmp_path / "after" / file.name).read_bytes()


@pytest.mark.parametrize("lora", [{}, {"use_dora": True}, {"lora_bias": True}, {"use_rslora": True}], ids=str)
@torch.no_grad()
def test_peft_can_still_disable_and_merge_an_adapter(lora):
    model, pairs = tiny_model(lora=lora, mlp_bias=True), random_pairs()
    adapted = plain_logps(model, pairs)
    with model.disable_adapter():
        bare = plain_logps(model, pairs)
    logps, *_ = choose_path(model, torch.float32, 64)
    assert (adapted - bare).abs().max() > 0.05 and torch.allclose(logps(model, pairs), adapted, atol=1e-3)
    with model.disable_adapter():
        assert torch.allclose(logps(model, pairs), bare, atol=1e-3)
    model.merge_adapter()
    assert torch.allclose(logps(model, pairs), adapted, atol=1e-3)
    assert torch.allclose(plain_logps(model.merge_and_unload(), pairs), adapted, atol=1e-3)


@pytest.mark.parametrize("rank", [0, 4])
def test_swapped_weights_take_effect_at_once(rank):
    model = tiny_model(rank=rank)
    untouched = copy.deepcopy(model)
    logps, *_ = choose_path(model, torch.float32, 64)
    for weight, twin in zip(trainable(model), trainable(untouched)):
        weight.data = twin.data = 1.5 * weight.data
    assert_same(values_and_gradient(logps, model), values_and_gradient(plain_logps, untouched))


def test_a_torch_without_onednn_takes_the_fast_path(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    monkeypatch.setattr(kernels, "through_onednn", None)
    for module in (kernels, attention):
        monkeypatch.setattr(module, "has_onednn", inspect.unwrap(kernels.has_onednn))
    model = tiny_model()
    expected = values_and_gradient(plain_logps, model)
    logps, _, phrase = choose_path(model, torch.float32, 64)
    assert phrase == "fast path"
    assert_same(values_and_gradient(logps, model), expected)


def test_products_keep_every_digit_of_fp32_and_leave_torchs_settings_alone():
    a, b = torch.randn(3, 300, 200, requires_grad=True), torch.randn(3, 200, 400, requires_grad=True)
    before, weights = torch.backends.mkldnn.matmul.fp32_precision, torch.randn(3, 300, 400)
    found, exact = kernels.product(a, b), a.double() @ b.double()
    gradients = [torch.autograd.grad((out * weights).sum(), (a, b)) for out in (found, exact)]
    for ours, theirs in [(found, exact), *zip(*gradients)]:
        assert (ours - theirs).norm() < 1e-6 * theirs.norm()
    assert torch.backends.mkldnn.matmul.fp32_precision == before


def test_onednn_is_shunned_where_it_rounds(monkeypatch):
    exact = torch.Tensor.__matmul__
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: exact(a.bfloat16().float(), b))
    assert not inspect.unwrap(kernels.has_onednn)()


@pytest.mark.parametrize("device", ["cpu", "cuda", "mps"])
@pytest.mark.parametrize("kind", ["llama", "gemma2", "mistral", "gpt2"])
def test_each_devices_way_through_attention_equals_the_plain_forward(monkeypatch, kind, device):
    monkeypatch.setattr(attention, "device_kind", lambda _: device)
    monkeypatch.setattr(attention, "BLOCK", 3)
    monkeypatch.setattr(attention, "MOST_KEYS_KEPT", 10)
    model, pairs = tiny_model(kind), random_pairs([(13, 9, 17), (1, 1, 2), (4, 40, 1), (20, 3, 2), (2, 2, 30)])
    expected = values_and_gradient(plain_logps, model, pairs=pairs)
    logps, _, phrase = choose_path(model, torch.float32, 64)
    assert phrase == "fast path"
    assert_same(values_and_gradient(logps, model, pairs=pairs), expected)


def test_a_gpus_attention_calls_do_not_grow_with_the_pairs(monkeypatch):
    monkeypatch.setattr(attention, "device_kind", lambda _: "cuda")
    model, calls, kernel = tiny_model(num_hidden_layers=1), [], F.scaled_dot_product_attention
    logps, *_ = choose_path(model, torch.float32, 64)
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *a, **k: calls.append(k) or kernel(*a, **k))
    logps(model, random_pairs([(4, n, 60 - n) for n in range(5, 55)]))
    assert len(calls) == 3 and all(call["is_causal"] and not call.get("enable_gqa") for call in calls)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_capped_attention_keeps_no_scores(monkeypatch, device):
    monkeypatch.setattr(attention, "device_kind", lambda _: device)
    model = tiny_model("gemma2", sliding_window=4096)
    logps, *_ = choose_path(model, torch.float32, 1024)
    short, long = (saved_numbers(logps, model, random_pairs([(4, n, n)])) for n in (200, 400))
    assert long < 2.05 * short


def test_an_mlp_keeps_two_wide_tensors_and_an_unknown_one_is_left_alone():
    model, pairs = tiny_model(intermediate_size=4096, num_hidden_layers=1), random_pairs([(10, 20, 20)])
    logps, *_ = choose_path(model, torch.float32, 64)
    assert 2 * 50 * 4096 < saved_numbers(logps, model, pairs) < 3 * 50 * 4096
    other = tiny_model("phi3")
    kernels.speed_up(other, torch.float32)
    assert "forward" not in vars(other.base_model.model.model.layers[0].mlp)


def test_a_faster_layer_that_is_wrong_is_taken_out_again(monkeypatch):
    right, model = kernels.lora_down, tiny_model()
    monkeypatch.setattr(kernels, "lora_down", lambda *inputs: 2 * right(*inputs))
    expected = values_and_gradient(plain_logps, model)
    logps, _, phrase = choose_path(model, torch.float32, 64)
    assert "off by" in phrase
    assert_same(values_and_gradient(logps, model), expected)


@torch.no_grad()
def test_decoding_changes_no_number_and_gives_the_fp32_adapters_back():
    model = tiny_model(dtype=torch.bfloat16)
    kernels.speed_up(model, torch.bfloat16)
    before, expected = [weight.clone() for weight in trainable(model)], plain_logps(model, random_pairs())
    with pytest.raises(KeyboardInterrupt), kernels.decoding(model, torch.bfloat16):
        assert {weight.dtype for weight in trainable(model)} == {torch.bfloat16}
        assert torch.equal(plain_logps(model, random_pairs()), expected)
        raise KeyboardInterrupt
    assert all(map(torch.equal, trainable(model), before)) and trainable(model)[0].dtype == torch.float32


def test_large_scores_keep_their_differences_in_bf16(monkeypatch):
    monkeypatch.setattr(attention, "device_kind", lambda _: "mps")  # which always works in blocks
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 2, 40, 16).bfloat16() for _ in range(3))
    q[..., 0] = k[..., 0] = 100  # as large biases do
    layout = attention.Layout([(20, 19, 1)], q.device)
    found, _ = attention.packed_attention(None, q, k, v, None, layout=layout)
    exact = F.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=True).transpose(1, 2)
    assert (found - exact)[:, :39].norm() < 0.01 * exact.norm()
