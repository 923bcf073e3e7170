"""What release 0.1.0 stored goes on working. Its scripts come from git, and write the runs here."""

import subprocess

import pytest
import torch
from fake_server import likes_length, serve
from helpers import (
    CHATML,
    ROOT,
    Killed,
    interrupt,
    load_source,
    make_model,
    make_rows,
    read_jsonl,
    snapshot,
    weights,
    write_jsonl,
)

import eval_alpaca
import offline_dpo_cov
import online_dpo_cov
from dpo_cov_extras import format_1

FLAGS = {"batch_size": 4, "lr": 1e-3, "save_every": 2, "val_fraction": 0.15, "flip_rate": 0.2, "dtype": "fp32"}
ONLINE = FLAGS | {"prompts_per_iteration": 5, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder, scripts = tmp_path_factory.mktemp("release"), {}
    for name in "offline_dpo_cov", "online_dpo_cov", "eval_alpaca":
        shown = subprocess.run(["git", "show", f"3fd2dd4:{name}.py"], cwd=ROOT, capture_output=True)
        if shown.returncode:
            pytest.skip("this checkout lacks the release's commit")
        (folder / f"{name}.py").write_bytes(shown.stdout)
        scripts[name] = load_source(f"{name}_0_1_0", folder / f"{name}.py")
    return scripts


def offline(dpo, model, data, folder, **flags):
    dpo.main(dpo.Args(model=model, dataset=data, output_dir=folder, resume=True, **FLAGS | flags))


def killed_offline(old, monkeypatch, *where, **flags):
    interrupt(monkeypatch, old.Trainer, "update", 4, Killed)
    with pytest.raises(Killed):
        offline(old, *where, **flags)


@pytest.mark.parametrize("rank", [0, 4])
def test_an_offline_run_resumes_to_the_same_weights(release, llama, data, tmp_path, monkeypatch, rank):
    old = release["offline_dpo_cov"]
    offline(old, llama, data, tmp_path / "whole", lora_rank=rank)
    killed_offline(old, monkeypatch, llama, data, tmp_path / "run", lora_rank=rank)
    interrupt(monkeypatch, offline_dpo_cov, "train_step", 3)
    with pytest.raises(Killed):
        offline(offline_dpo_cov, llama, data, tmp_path / "run", lora_rank=rank)
    offline(offline_dpo_cov, llama, data, tmp_path / "run", lora_rank=rank)
    assert torch.allclose(weights(tmp_path / "run/model"), weights(tmp_path / "whole/model"), atol=5e-5)
    for name, key in ("metrics.jsonl", "loss"), ("pairs.jsonl", "margin"):
        ours, theirs = ([line[key] for line in read_jsonl(tmp_path / run / name)] for run in ("run", "whole"))
        assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.parametrize("change", ["split", "tokens", "weights", "data"])
def test_a_run_that_would_now_differ_is_refused_untouched(release, tmp_path, monkeypatch, change):
    rows, template = make_rows(13), CHATML.replace("m.content", "m.content.split('</think>')[-1]")
    if change == "split":
        rows = [row | {"prompt": f"the cat {i % 3}"} for i, row in enumerate(rows)]
    if change == "tokens":
        rows[7]["chosen"] = "<think>very</think>good"
    model, data = make_model(tmp_path / "m", template=template), write_jsonl(tmp_path / "a.jsonl", rows)
    killed_offline(release["offline_dpo_cov"], monkeypatch, model, data, tmp_path / "run")
    if change == "weights":
        make_model(tmp_path / "m", template=template, initializer_range=0.21)
    if change == "data":
        write_jsonl(tmp_path / "a.jsonl", make_rows(13, seed=1))
    before = snapshot(tmp_path / "run")
    with pytest.raises(SystemExit, match=f"cannot resume.*{change}"):
        offline(offline_dpo_cov, model, data, tmp_path / "run")
    assert snapshot(tmp_path / "run") == before


@pytest.mark.parametrize(("name", "call"), [("left_padded", 4), ("require_answers", 2), ("update", 10)])
def test_an_online_run_resumes_and_pays_for_nothing_twice(release, llama, data, tmp_path, monkeypatch, name, call):
    def run(dpo, folder):
        dpo.main(dpo.OnlineArgs(llama, data, judge="openai:fake", output_dir=tmp_path / folder, resume=True, **ONLINE))
        return [
            (s["policy_ids"], s["ref_ids"], s["policy_won"]) for s in read_jsonl(tmp_path / folder / "samples.jsonl")
        ]

    old = release["online_dpo_cov"]
    with serve(monkeypatch, likes_length) as requests:
        whole = run(old, "whole")
        interrupt(monkeypatch, old.Trainer if name == "update" else old, name, call)
        with pytest.raises(Killed):
            run(old, "run")
        assert run(online_dpo_cov, "run") == whole == run(online_dpo_cov, "run")
    assert len(requests) == 60
    assert sum(len(read_jsonl(file)) for file in tmp_path.glob("run/cache/replies.*")) == 30
    for folder in "iteration_1", "iteration_2", "model":
        assert torch.allclose(weights(tmp_path / "run" / folder), weights(tmp_path / "whole" / folder), atol=1e-4)


def score(ev, llama, tmp_path, judge):
    (tmp_path / "tasks.txt").write_text("the cat\nthe cow\nseven\n")
    write_jsonl(
        tmp_path / "base.jsonl", [{"instruction": task, "output": "a"} for task in ("the cat", "the cow", "seven")]
    )
    flags = {"instructions": tmp_path / "tasks.txt", "baseline": str(tmp_path / "base.jsonl"), "max_new_tokens": 6}
    ev.main(ev.Args(model=(llama,), judge=judge, output_dir=tmp_path / "out", **flags))


def test_the_scorers_replies_and_rewards_are_reused(release, llama, reward_model, tmp_path):
    score(release["eval_alpaca"], llama, tmp_path, reward_model)
    before = snapshot(tmp_path / "out/cache")
    score(eval_alpaca, llama, tmp_path, reward_model)
    assert snapshot(tmp_path / "out/cache") == before and len(before) == 2


@pytest.mark.parametrize(
    ("answer", "models", "again"),
    [
        (likes_length, ["fake"], 0),
        (likes_length, ["some.gguf"], 6),
        (lambda request: (f"**{likes_length(request)}**", {"**": -0.01, "A": -14.0}), ["fake"], 6),
    ],
    ids=["sound", "the name is no model's", "the letter was unlikely"],
)
def test_an_endpoints_answers_are_reused_only_where_sound(release, llama, tmp_path, monkeypatch, answer, models, again):
    with serve(monkeypatch, answer, models) as requests:
        score(release["eval_alpaca"], llama, tmp_path, "openai:fake")
        before = snapshot(tmp_path / "out/cache")
        score(eval_alpaca, llama, tmp_path, "openai:fake")
    assert len(requests) == 6 + again and before.items() <= snapshot(tmp_path / "out/cache").items()


def test_auto_stays_fp32_where_it_would_now_be_fp16(release, llama, data, tmp_path, monkeypatch, capsys):
    killed_offline(release["offline_dpo_cov"], monkeypatch, llama, data, tmp_path, dtype="auto")
    monkeypatch.setattr(format_1, "pick_device", lambda dtype: (torch.device("cuda"), torch.float16))
    args = offline_dpo_cov.Args(llama, data, output_dir=tmp_path, resume=True, **FLAGS | {"dtype": "auto"})
    offline_dpo_cov.main(args)
    assert args.dtype == "fp32" and "Resuming after step 2" in capsys.readouterr().out
