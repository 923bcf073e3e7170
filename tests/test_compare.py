import csv
import json
import math
from collections import Counter
from contextlib import nullcontext
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

import pytest
import torch
from helpers import make_model, read_jsonl, reply_logp
from transformers import AutoModelForCausalLM

from benchmarks import compare, paper_protocol, review_world, runs, small_protocol, small_report
from benchmarks.review_world import Rater, World, prompts
from benchmarks.small_protocol import Row, grid


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("critic"), head="SequenceClassification", num_labels=2, pad_token_id=0)


@pytest.fixture(scope="module")
def terse(tmp_path_factory):
    """A tiny GPT-2 that says "a", "b" or ".", each about a third of the time."""
    folder = make_model(tmp_path_factory.mktemp("terse"), "gpt2", template=None)
    model = AutoModelForCausalLM.from_pretrained(folder)
    vocab = json.loads(Path(folder, "tokenizer.json").read_text())["model"]["vocab"]
    with torch.no_grad():
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, 20
        model.lm_head.weight[:, 0] = 0
        model.lm_head.weight[[vocab[token] for token in "ab."], 0] = 1
        model.transformer.ln_f.weight *= 0.3
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def world(terse, classifier, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    review_world.save_reference(terse, folder)
    return World(folder, classifier)


def test_no_prompt_is_in_two_splits():
    splits = [set(prompts(split, 1000)) for split in ("train", "validation", "test")]
    assert list(map(len, splits)) == [350, 150, 250] and len(set.union(*splits)) == 750


def test_the_rater_has_the_stated_bias_and_flips():
    duels = [{"prompt": "", "replies": ["long", "short"], "rewards": [0.5, 0], "lengths": [15, 5]}] * 20000
    for rater, p in (Rater(0, 0), 1 / (1 + math.exp(-0.5))), (Rater(0.1, 0.25), 0.25 + 0.5 / (1 + math.exp(-1.5))):
        rows = rater.label(duels, 1)
        assert mean(row["chosen"] == "long" for row in rows) == pytest.approx(p, abs=0.01)
        assert mean(row["flipped"] for row in rows) == pytest.approx(rater.flip_rate, abs=0.01)


def test_the_world_samples_from_the_model_itself(world, terse):
    model, openings = AutoModelForCausalLM.from_pretrained(terse), ["the cat", "a"] * 1500
    replies = world.sample(world.reference, openings, "seed")
    for reply, logp in zip(replies[:6], world.reference_logps(replies[:6])):
        expected = pytest.approx(reply_logp(model, reply.prompt, reply.ids), abs=0.1 * len(reply.ids))
        assert reply.logp == expected and logp == expected
    for token, count in Counter(reply.ids[0] for reply in replies[1::2]).items():
        assert count / 1500 == pytest.approx(math.exp(reply_logp(model, replies[1].prompt, [token])), abs=0.05)


def test_student_interval():
    assert small_report.interval([1, 2, 3]) == pytest.approx((2, 4.303 / 3**0.5), abs=1e-3)
    assert small_report.interval([-1, 1] * 4) == pytest.approx((0, 2.365 / 7**0.5), abs=1e-3)


def test_the_gap_is_closed_seed_by_seed():
    dpo, half_way, ceiling = ({"seeds": [{"J": j} for j in js]} for js in ([0, 5, 9], [1, 7, 12], [2, 9, 15]))
    assert small_report.gap_closed(half_way, dpo, ceiling) == (0.5, 0)


def test_the_figure_shows_every_point():
    axes = small_report.Figure().subplots()
    small_report.draw(axes, [{"variant": "DPO", "seeds": [{"KL": k, "reward": 9} for k in (7, 8)]}], {"DPO": "C0"})
    assert axes.get_xlim()[0] < 7.5 < axes.get_xlim()[1] and 8 < axes.get_ylim()[0] < 9 < axes.get_ylim()[1]


def test_every_tuned_row_has_the_same_budget():
    assert {len(row.candidates) for row in small_protocol.plan()} - {0} == {4}


def test_runs_that_share_the_reference_pass_equal_a_run_on_its_own(llama, data, tmp_path, monkeypatch):
    flags = {"model": llama, "dataset": data, "val_fraction": 0, "lr": 0.01}
    runs.offline.main(runs.offline.Args(**flags, flip_rate=0.5, output_dir=tmp_path / "own"))
    runs.train(tmp_path, "first", {}, flags)
    scored, score = [], runs.offline.Policy.score
    monkeypatch.setattr(runs.offline.Policy, "score", lambda self, pairs: scored.extend(pairs) or score(self, pairs))
    second = runs.train(tmp_path, "second", {"flip_rate": 0.5}, flags)
    own, shared = ([line["loss"] for line in read_jsonl(run / "metrics.jsonl")] for run in (tmp_path / "own", second))
    assert shared == pytest.approx(own, abs=1e-4) and len(scored) == 2  # a check before each checkpoint


def test_paper_protocol_on_a_tiny_model(llama, data, reward_model, tmp_path, monkeypatch):
    variants, commands = paper_protocol.variants(1e-2, [0.5], [0.1], [0.1]), []
    few = {"DPO": variants["DPO"][:2], "DPO-COV": variants["DPO-COV"]}
    monkeypatch.setattr(paper_protocol, "variants", lambda *_: few)
    monkeypatch.setattr(paper_protocol, "subprocess", SimpleNamespace(run=lambda words, check: commands.append(words)))
    (tmp_path / "tasks.txt").write_text("the cat\nthe cow\nseven\n")
    flags = f"--baseline {llama} --instructions {tmp_path / 'tasks.txt'} --max-new-tokens 4"
    sizes = {"prompts_per_iteration": 2, "max_new_tokens": 4}
    args = compare.Paper(reward_model, tmp_path, llama, data, reward_model, eval_flags=flags, **sizes)
    compare.main(args)
    for mode in "offline", "online":
        with open(tmp_path / f"{mode}.csv") as file:
            dpo, cov, reference = (row[""] for row in csv.DictReader(file))
        accuracy = {
            run.name: read_jsonl(run / "metrics.jsonl")[-1]["eval/rewards/accuracies"]
            for run in tmp_path.glob(f"{mode}_*lam=1_*")
        }
        assert len(accuracy) == 2 and accuracy[dpo] == max(accuracy.values())
        assert cov == f"{mode}_lr=0.01_lam=0.5_eta=0.1_omega=0.1" and reference == Path(llama).name
        assert (tmp_path / cov / "samples.jsonl").exists() == (mode == "online")
    adapters = [json.loads(command[command.index("--model_args") + 1]).get("peft") for command in commands]
    assert [path and Path(path, "adapter_config.json").exists() for path in adapters] == [True, True, None]
    monkeypatch.setattr(runs.offline, "main", None)
    monkeypatch.setattr(runs.online, "main", None)
    compare.main(args)  # trains nothing again


def test_small_protocol_on_a_tiny_model(terse, classifier, tmp_path, monkeypatch):
    one = grid([(0.01, 0.1)])
    plan = [
        Row("noisy", "DPO", grid([(0.001, 0.1), (0.03, 0.1)])),
        Row("clean", "DPO", one),
        Row("noisy", "audit", terms={"eta": 0.5}, knobs=True, cleaned=True),
        Row("online", "DPO", one),
    ]
    monkeypatch.setattr(small_protocol, "ProcessPoolExecutor", lambda *_: nullcontext(SimpleNamespace(map=map)))
    monkeypatch.setattr(small_protocol, "plan", lambda: plan)
    args = compare.Small(tmp_path, terse, classifier, seeds=2, pairs=16, test_prompts=8)
    compare.main(args)
    results = json.loads((tmp_path / "results.json").read_text())
    dpo, _, audited, _ = results["table"]
    assert [seed["KL"] for seed in results["reference"]] == pytest.approx([0, 0], abs=0.05)
    scores = {path.parent.name: read_jsonl(path)[0]["J"] for path in tmp_path.glob("seed_0/noisy_*/validation.json")}
    assert len(set(scores.values())) == 2 and f"_lr={dpo['flags']['lr']:g}_" in max(scores, key=scores.get)
    assert not [*tmp_path.glob("seed_0/**/test.json"), *tmp_path.glob("seed_[12]/**/validation.json")]

    (trained,) = (json.loads(path.read_text()) for path in tmp_path.glob("seed_1/noisy_cleaned_*/args.json"))
    knobs = json.loads((tmp_path / "seed_1/noisy_audit/audit.json").read_text())["knobs"]
    assert trained == trained | knobs | {"lr": dpo["flags"]["lr"]} and trained["dataset"].endswith("cleaned.jsonl")
    assert audited["seeds"][0]["audit"]["knobs"] == knobs
    assert len(list(tmp_path.glob("seed_*/online_*/samples.jsonl"))) == 3
    assert "| ceiling: DPO on clean labels | lr 0.01, beta 0.1 |" in (tmp_path / "results.md").read_text()

    for module in runs.offline, runs.online, small_protocol.audit_pairs:
        monkeypatch.setattr(module, "main", None)
    compare.main(args)  # does nothing again
    assert json.loads((tmp_path / "results.json").read_text()) == results
    with pytest.raises(SystemExit, match="holds other flags"):
        compare.main(compare.Small(tmp_path, terse, classifier, seeds=2, pairs=32, test_prompts=8))
