import csv
import json
import math
import random
from collections import Counter
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch
from helpers import make_model, read_jsonl, reply_logp, weights
from transformers import AutoModelForCausalLM

import offline_dpo_cov as offline
from benchmarks import compare, paper_protocol, review_world, small_protocol, small_report
from benchmarks.review_world import Rater, World, openings
from benchmarks.small_protocol import AXES, search
from benchmarks.small_report import Row
from examples import baselines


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
    review_world.save_reference(terse, folder, torch.float32)
    return World(folder, classifier)


def test_no_opening_is_in_two_splits():
    splits = [set(openings(split, 1000, 0)) for split in ("train", "validation", "test")]
    assert list(map(len, splits)) == [420, 180, 300] and len(set.union(*splits)) == 900


def test_the_rater_has_the_stated_bias_and_flips_on_half_of_the_prompts():
    def share(rater, texts):
        duel, rng = {"replies": [[0] * 15, [0] * 5], "rewards": [0.5, 0]}, random.Random(0)
        return 1 - fmean(rater.winner(duel | {"opening": text}, rng) for text in texts * (20000 // len(texts)))

    fair = 1 / (1 + math.exp(-0.5))
    assert share(Rater(bias=0.1), ["The film was"]) == pytest.approx(1 / (1 + math.exp(-1.5)), abs=0.01)
    assert share(Rater(flip_rate=1), ["The film was"]) == pytest.approx(fair, abs=0.01)
    assert share(Rater(flip_rate=0.4), ["I think the film is"]) == pytest.approx(0.4 + 0.2 * fair, abs=0.01)
    assert share(Rater(flip_rate=1), openings("train", 420, 0)) == pytest.approx(0.5, abs=0.01)


def test_the_world_samples_from_the_model_itself(world, terse):
    model, prompts = AutoModelForCausalLM.from_pretrained(terse), world.tokenizer(["the cat", "a"] * 1500).input_ids
    replies, logps = world.sample(world.reference, prompts, "seed")
    expected = pytest.approx([reply_logp(model, *both) for both in zip(prompts[:6], replies)], abs=1e-3)
    assert logps[:6].tolist() == expected and world.reference_logps(prompts[:6], replies[:6]).tolist() == expected
    for token, count in Counter(reply[0] for reply in replies[1::2]).items():
        assert count / 1500 == pytest.approx(math.exp(reply_logp(model, prompts[1], [token])), abs=0.05)


def test_the_search_leaves_the_first_grid_to_find_the_peak():
    peak = {"lr": 5.6e-3, "beta": 0.01, "omega": 0.06}
    tried = search(AXES["omega"], lambda flags: -sum(math.log(flags[name] / peak[name]) ** 2 for name in peak))
    assert tried[0] == (peak, 0)
    for name, neighbors in ("lr", (4e-3, 8e-3)), ("beta", (0.003, 0.03)), ("omega", (0.03, 0.12)):
        assert all(peak | {name: value} in [flags for flags, _ in tried] for value in neighbors)


def test_the_table_gives_students_interval_over_paired_seeds():
    assert small_report.interval([-1, 1] * 4) == pytest.approx((0, 2.365 / 7**0.5), abs=1e-3)
    ours, dpo = (
        Row([({"lr": 1}, 0)], [{"reward": 0, "KL": 0, "length": 0, "J": j} for j in js])
        for js in ([1, 12, 23], [0, 10, 20])
    )
    assert small_report.table({"omega": ours, "dpo": dpo}).endswith("| 10.00 \u00b1 24.84 | +2.00 \u00b1 2.48 |")


def test_a_trial_trains_what_the_script_itself_trains(terse, classifier, tmp_path, monkeypatch):
    trials = small_protocol.Trials(compare.Small(tmp_path, terse, classifier, "fp32", pairs=40))
    for method, term in ("omega", {"omega": 0.2}), ("ld_dpo", {"ld_alpha": 0.3}), ("ld_dpo", {"ld_alpha": 0.6}):
        flags, folder = {"lr": 0.01, "beta": 0.5} | term, tmp_path / str(term)
        trials.train("length", method, flags, 3).save_pretrained(folder / "trial")

        monkeypatch.setattr(offline, "split", lambda *_: (trials.label("length", 3, None), []))
        flags |= {"model": str(trials.reference), "seed": 3, "output_dir": folder / "script", "dtype": "fp32"}
        flags |= {"epochs": 1, "batch_size": 16, "lr_schedule": "linear", "max_samples": 1}
        if method == "omega":
            offline.main(offline.Args(**flags, lam=1, eta=0))
        else:
            baselines.main(baselines.Args(**flags, method=method))
        torch.testing.assert_close(weights(folder / "trial"), weights(folder / "script/model"))


def test_small_protocol_on_a_tiny_model(terse, classifier, tmp_path, monkeypatch):
    monkeypatch.setattr(small_protocol, "QUESTIONS", {"noise": (Rater(flip_rate=0.4), ("lam", "rdpo"))})
    monkeypatch.setattr(small_protocol, "search", lambda axes, score: [({"lr": 0.1}, score({"lr": 0.1}))])
    measured, measure = [], World.measure
    monkeypatch.setattr(World, "measure", lambda self, *job: measured.append(job[1::2]) or measure(self, *job))
    args = compare.Small(tmp_path, terse, classifier, "fp32", pairs=20, prompts=32, seeds=2)
    compare.main(args)
    assert Counter(measured) == {("validation", 0): 2, ("validation", 1): 2, ("test", 2): 3, ("test", 3): 3}
    results = json.loads((tmp_path / "results.json").read_text())
    kl = {method: [seed["KL"] for seed in row["seeds"]] for method, row in results["noise"].items()}
    assert kl["reference"] == pytest.approx([0, 0], abs=1e-4) and min(kl["lam"] + kl["rdpo"]) > 1e-3
    assert "| rDPO | lr 0.1 | 1 |" in (tmp_path / "results.md").read_text("utf-8")

    compare.main(args)
    assert len(measured) == 10 and json.loads((tmp_path / "results.json").read_text()) == results
    with pytest.raises(SystemExit, match="holds other flags"):
        compare.main(compare.Small(tmp_path, terse, classifier, "fp32", pairs=32, prompts=32, seeds=2))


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
    monkeypatch.setattr(paper_protocol.offline, "main", None)
    monkeypatch.setattr(paper_protocol.online, "main", None)
    compare.main(args)  # trains nothing again
