"""A run folder never mixes two runs, and never loses one."""

import json
import math
import os
import shutil
import signal

import filelock
import pytest
import torch
from helpers import Killed, alone, interrupt, make_model, make_rows, read_jsonl, snapshot, weights, write_jsonl
from test_offline import run

import offline_dpo_cov as dpo


def losses(metrics):
    return [(line["step"], line["loss"]) for line in metrics]


def step_of(folder):
    return torch.load(folder / "checkpoint.pt", weights_only=True)["step"]


@pytest.fixture(scope="module")
def whole(llama, data, tmp_path_factory):
    run(llama, data, folder := tmp_path_factory.mktemp("whole"))
    return folder


def assert_same_run(folder, whole):
    assert losses(read_jsonl(folder / "metrics.jsonl")) == losses(read_jsonl(whole / "metrics.jsonl"))
    assert torch.equal(weights(folder / "model"), weights(whole / "model"))
    assert read_jsonl(folder / "pairs.jsonl") == read_jsonl(whole / "pairs.jsonl")


@pytest.mark.parametrize("rank", [0, 16])
@pytest.mark.gpu
def test_resume_equals_the_unbroken_run(script, llama, data, tmp_path, monkeypatch, rank):
    dpo = script("offline_dpo_cov")
    run(llama, data, tmp_path / "whole", dpo, lora_rank=rank)
    for owner, name, call in (
        (dpo.Policy, "score", 2),
        (dpo, "train_step", 4),
        (os, "fsync", 5),
        (dpo, "pair_record", 3),
    ):
        with monkeypatch.context() as patch, pytest.raises(Killed):
            interrupt(patch, owner, name, call)
            run(llama, data, tmp_path / name, dpo, lora_rank=rank)
        run(llama, data, tmp_path / name, dpo, lora_rank=rank, resume=True)
        assert_same_run(tmp_path / name, tmp_path / "whole")


def test_a_run_is_never_overwritten_or_resumed_differently(script, tmp_path, monkeypatch):
    dpo, model = script("offline_dpo_cov"), make_model(tmp_path / "m")
    data, folder = write_jsonl(tmp_path / "a.jsonl", make_rows(6)), tmp_path / "run"
    run(model, data, folder, dpo)
    monkeypatch.chdir(tmp_path)
    run("./m", "./a.jsonl", folder, dpo, resume=True)
    before = snapshot(folder)

    def refused(message, **flags):
        with pytest.raises(SystemExit, match=message):
            run(model, data, folder, dpo, **{"resume": True} | flags)
        assert snapshot(folder) == before

    refused("already holds", resume=False)
    refused(r"lam has changed from 0\.7", lam=0.5)
    with filelock.FileLock(folder / ".lock"):
        refused("cannot use")
    write_jsonl(tmp_path / "a.jsonl", make_rows(6, seed=1))
    refused("tokens_and_split")
    write_jsonl(tmp_path / "a.jsonl", make_rows(6))
    make_model(tmp_path / "m", initializer_range=0.2001)
    refused("reference")
    (folder / "checkpoint.pt").unlink()
    before = snapshot(folder)
    refused("no checkpoint")


@pytest.mark.parametrize("name", ["checkpoint.pt", "samples.jsonl", "cache", "iteration_1"])
@pytest.mark.parametrize("resume", [False, True])
def test_leftovers_are_not_inherited(llama, data, tmp_path, name, resume):
    (tmp_path / name).write_text("old")
    with pytest.raises(SystemExit, match=f"already holds.*{name}"):
        run(llama, data, tmp_path, resume=resume)


def test_a_lone_run_goes_on_with_the_add_on(llama, data, tmp_path, monkeypatch, whole):
    lone = alone("offline_dpo_cov")
    interrupt(monkeypatch, lone, "train_step", 4)
    with pytest.raises(Killed):
        run(llama, data, tmp_path, lone)
    run(llama, data, tmp_path, resume=True)
    assert torch.allclose(weights(tmp_path / "model"), weights(whole / "model"), atol=1e-4)
    with pytest.raises(SystemExit, match="needs the add-on"):
        run(llama, data, shutil.copytree(whole, tmp_path / "copy"), lone, resume=True)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.parametrize(("call", "step", "scored"), [(2, 0, 8), (8, 3, 13)], ids=["reference", "training"])
def test_a_signal_saves_the_batch_in_hand(llama, data, tmp_path, monkeypatch, whole, number, call, step, scored):
    logps, calls, handler = dpo.Policy.logps, [], signal.getsignal(number)

    def signaled(self, pairs):
        calls.append(torch.is_grad_enabled())
        if len(calls) == call:
            signal.raise_signal(number)
        return logps(self, pairs)

    monkeypatch.setattr(dpo.Policy, "logps", signaled)
    with pytest.raises(SystemExit, match=r"Stopped.*--resume"):
        run(llama, data, tmp_path, save_every=100)
    state = torch.load(tmp_path / "checkpoint.pt", weights_only=True)
    assert (state["step"], sum(map(bool, state["ref_logps"].values()))) == (step, scored)
    assert signal.getsignal(number) == handler
    run(llama, data, tmp_path, resume=True)
    assert sum(calls) == 6  # no step was taken twice
    assert_same_run(tmp_path, whole)


def test_a_long_reference_pass_is_saved_as_it_goes(llama, data, tmp_path, monkeypatch):
    interrupt(monkeypatch, dpo.Policy, "score", 4)
    with pytest.raises(Killed):
        run(llama, data, tmp_path)
    assert sum(map(bool, torch.load(tmp_path / "checkpoint.pt", weights_only=True)["ref_logps"].values())) == 8


def test_running_out_of_memory_ends_in_advice_and_loses_nothing(llama, data, tmp_path, monkeypatch, whole):
    interrupt(monkeypatch, dpo, "train_step", 4, torch.OutOfMemoryError)
    with pytest.raises(SystemExit, match=r"out of memory.*--gradient-checkpointing"):
        run(llama, data, tmp_path, save_every=100)
    assert step_of(tmp_path) == 3
    run(llama, data, tmp_path, resume=True)
    assert_same_run(tmp_path, whole)


def test_a_non_finite_loss_stops_before_the_update(script, llama, data, tmp_path, monkeypatch):
    dpo = script("offline_dpo_cov")
    logps = dpo.Policy.logps
    monkeypatch.setattr(dpo.Policy, "logps", lambda self, p: logps(self, p) * (math.nan if self.step == 3 else 1))
    with pytest.raises(SystemExit, match="not finite at step 4"):
        run(llama, data, tmp_path, dpo)
    assert step_of(tmp_path) == 2


def test_divergence_on_the_last_step_saves_no_model(script, llama, data, tmp_path):
    with pytest.raises(SystemExit, match="not finite after step 1"):
        run(llama, data, tmp_path, script("offline_dpo_cov"), lr=1e30, epochs=1, batch_size=13, val_fraction=0)
    assert step_of(tmp_path) == 0 and not (tmp_path / "model").exists()


def test_disk_trouble_gets_a_message(llama, data, tmp_path, monkeypatch, whole):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="cannot use"):
        run(llama, data, tmp_path / "file/run")
    interrupt(monkeypatch, torch, "save", 3, OSError(28, "No space left on device"))
    with pytest.raises(SystemExit, match=r"cannot write.*No space"):
        run(llama, data, tmp_path / "run")
    (tmp_path / "run/metrics.jsonl").unlink(missing_ok=True)
    run(llama, data, tmp_path / "run", resume=True)
    assert torch.equal(weights(tmp_path / "run/model"), weights(whole / "model"))


def test_a_refused_run_leaves_no_folder(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit, match=r"missing\.jsonl"):
        dpo.main(dpo.Args(model=llama, dataset="missing.jsonl"))
    assert not list(tmp_path.glob("runs/*"))


def test_a_later_format_is_refused(llama, data, tmp_path, whole):
    folder = shutil.copytree(whole, tmp_path / "run")
    (folder / "args.json").write_text(
        json.dumps(json.loads((folder / "args.json").read_text()) | {"format_version": 3})
    )
    with pytest.raises(SystemExit, match="format_version is 3"):
        run(llama, data, folder, resume=True)
