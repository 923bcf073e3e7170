import json
import math

import pytest
import torch

from benchmarks import bandit_study as bs


def test_a_run_on_short_grids_prints_saves_and_draws(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(bs, "BETAS", [0.25, 0.5, 1.0])
    monkeypatch.setattr(bs, "GRIDS", {"omega": (0.0, 0.01, 0.02), "lam": (1.0, 0.3)})
    settings = {
        "even noise": bs.SETTINGS["even noise"]._replace(methods=("DPO", "lam")),
        "length bias": bs.SETTINGS["length bias"]._replace(methods=("DPO", "omega")),
    }
    monkeypatch.setattr(bs, "SETTINGS", settings)
    bs.main(bs.Args(seeds=20, output_dir=tmp_path))
    noisy, biased = json.loads((tmp_path / "results.json").read_text())["studies"].values()
    assert (tmp_path / "bandit_study.png").read_bytes().startswith(b"\x89PNG")

    dpo, omega = noisy["tuned"]["DPO"], biased["tuned"]["omega"]
    assert dpo["hyper"] == {"beta": 0.25} and dpo["mean"] < noisy["untuned_dpo"]["mean"] / 2
    assert omega["hyper"] == {"beta": 0.5, "omega": 0.01} and omega["mean"] < biased["tuned"]["DPO"]["mean"] / 4
    assert omega["minus_dpo"]["mean"] == pytest.approx(omega["mean"] - biased["tuned"]["DPO"]["mean"])
    printed = capsys.readouterr().out
    assert "beta 0.25 (on the edge of its grid)\n" in printed and "beta 0.5, omega 0.01\n" in printed


def test_cdpo_smooths_and_rdpo_undoes_flips():
    clean = torch.tensor([90.0, 10.0])
    assert bs.relabel(clean, smoothing=0.25).tolist() == [70, 30]
    assert bs.relabel(torch.tensor([70.0, 30.0]), assumed_flip=0.25).tolist() == clean.tolist()


def test_each_value_of_a_term_gets_its_own_beta():
    def mean_gap(beta, lam, eta):
        """lam = 0.1 is best, but only at five times DPO's beta."""
        return math.log(beta * lam**0.7 / 0.5) ** 2 + abs(lam - 0.1) + abs(eta - 0.03)

    assert bs.tune(mean_gap, ("lam", "eta")) == {"beta": 2.4, "lam": 0.1, "eta": 0.03}


def test_the_strong_end_of_a_grid_is_an_edge_and_off_is_not():
    assert bs.is_on_edge({"beta": 0.5, "eta": 1.0}) and bs.is_on_edge({"beta": 8.0})
    assert not bs.is_on_edge({"beta": 0.5, "eta": 0.0, "lam": 1.0})


def test_tuning_never_sees_the_reported_bandits(monkeypatch):
    setting = bs.Setting(pairs=10, methods=("DPO", "lam"))
    reported, _ = bs.make_problem(setting, 0, 20)

    def fit(bandit, duels, beta=0.5, lam=1.0):
        """Only lam = 0.5 is right on the reported bandits, and only 0.3 on any others."""
        right = 0.5 if torch.equal(bandit.reward, reported.reward) else 0.3
        return bandit.policy(bandit.reward, 0.0) if lam == right else bandit.ref_logp

    monkeypatch.setattr(bs, "fit", fit)
    row = bs.study(setting, 0, 20)["tuned"]["lam"]
    assert row["hyper"]["lam"] == 0.3
    assert row["ci95"] > 0 and row["minus_dpo"] == {"mean": 0, "ci95": 0}  # the difference is taken bandit by bandit


def test_a_folder_that_holds_a_run_is_refused(tmp_path):
    (tmp_path / "results.json").write_text("kept")
    with pytest.raises(SystemExit, match="already holds a run"):
        bs.main(bs.Args(output_dir=tmp_path))
    assert (tmp_path / "results.json").read_text() == "kept"
