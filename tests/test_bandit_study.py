import json

import pytest
import torch

from benchmarks import bandit_study as bs


def test_a_run_on_short_grids_prints_saves_and_draws(monkeypatch, tmp_path, capsys):
    short = {method: {name: values[-1:] for name, values in grid.items()} for method, grid in bs.METHODS.items()}
    monkeypatch.setattr(bs, "METHODS", short)
    bs.main(bs.Args(output_dir=tmp_path))
    studies = json.loads((tmp_path / "results.json").read_text())["studies"]
    assert list(studies) == list(bs.SETTINGS)
    assert (tmp_path / "bandit_study.png").read_bytes().startswith(b"\x89PNG")

    for term in bs.OFF:  # a strong term hurts on clean data
        off, strongest = studies["clean"]["sweeps"][term]
        assert strongest["mean"] - strongest["ci95"] > 3 * (off["mean"] + off["ci95"])
    clean, flipped, *_ = (line.split() for line in capsys.readouterr().out.splitlines() if line.startswith("  rDPO"))
    assert clean[4:] == ["hurts", "assumed", "flip", "0.25"]
    assert flipped[1] == f"{studies['flipped']['tuned']['rDPO']['mean']:.3f}" and flipped[4] == "helps"


def test_cdpo_smooths_and_rdpo_undoes_flips():
    clean = torch.tensor([90.0, 10.0])
    assert bs.relabel(clean, smoothing=0.25).tolist() == [70, 30]
    assert bs.relabel(torch.tensor([70.0, 30.0]), assumed_flip=0.25).tolist() == clean.tolist()


def test_tuning_never_sees_the_reported_bandits(monkeypatch):
    calls = []

    def fit(bandit, duels, lam=1.0):
        """Only lam = 0.5 is right on the first bandits fitted, the reported ones, and only 0.3 on any others."""
        calls.append(bandit.reward)
        right = 0.5 if torch.equal(bandit.reward, calls[0]) else 0.3
        return bandit.policy(bandit.reward, 0.0) if lam == right else bandit.ref_logp

    monkeypatch.setattr(bs, "fit", fit)
    monkeypatch.setitem(bs.SETTINGS, "toy", (10, 0.0, 0.0, ("lam",)))
    row = bs.study("toy", 0, 20)["tuned"]["lam"]
    assert row["hyper"] == {"lam": 0.3}
    assert row["mean"] > 0.1 and row["minus_dpo"]["mean"] == 0


def test_a_folder_that_holds_a_run_is_refused(tmp_path):
    (tmp_path / "results.json").write_text("kept")
    with pytest.raises(SystemExit, match="already holds a run"):
        bs.main(bs.Args(output_dir=tmp_path))
    assert (tmp_path / "results.json").read_text() == "kept"
