import inspect
import json
import math
import os
import shutil
import subprocess
import sys

import pytest
import torch

import bandit_check as bc


@pytest.fixture(autouse=True)
def seeded():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def default_run(tmp_path_factory):
    """The script, copied alone and run with no flags."""
    folder = tmp_path_factory.mktemp("alone")
    shutil.copy(bc.__file__, folder)
    env = os.environ | {"MPLCONFIGDIR": str(folder / "matplotlib")}
    done = subprocess.run([sys.executable, "-I", "bandit_check.py"], cwd=folder, env=env, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    (run,) = folder.glob("runs/bandit_check__0__*")
    return done.stdout.decode("ascii"), json.loads((run / "results.json").read_text()), run


def test_default_run_prints_each_check_and_draws_the_figure(default_run):
    printed, results, run = default_run
    lines = [line for line in printed.splitlines() if line.startswith("PASS")]
    assert len(lines) == len(results["checks"]) == 10
    for line, check in zip(lines, results["checks"]):
        assert check["name"] in line and f"{check['value']:.3g}" in line
        assert check["value"] < check["limit"]
    assert (run / "bandit_check.png").read_bytes().startswith(b"\x89PNG")


def test_the_rate_needs_omega_and_a_fixed_budget_of_corruption(default_run):
    slope = {name: rate["slope"] for name, rate in default_run[1]["rates"].items()}
    assert -1.2 < slope["offline"] < -0.5
    assert -1.2 < slope["online"] < -0.5
    assert slope["offline, flipped"] > -0.25 and slope["DPO"] > -0.3


def test_the_two_solvers_meet_on_many_bandits():
    assert all(check["passed"] for check in bc.check_equivalence(bc.make_bandit(30, bc.BIAS)))


@pytest.fixture(scope="module")
def rlhf_cov_once():
    """RLHF-COV does not use the loss, so each broken function is compared with the same two solutions."""
    solve, solved = bc.rlhf_cov, {}

    def cached(bandit, duels, *settings):
        key = (duels.numpy().tobytes(), settings)
        if key not in solved:
            solved[key] = solve(bandit, duels, *settings)
        return solved[key]

    return cached


BOTH = ["Propositions 1", "Proposition 3"]
FAULTS = {  # the function, its right text, the wrong text, and the checks that must fail
    "omega's sign": ("dpo_cov_loss", "+ omega * length", "- omega * length", ["Eqs. 15", "length-regularized", *BOTH]),
    "eta's sign": ("dpo_cov_loss", "-beta * eta", "beta * eta", ["pessimistic", *BOTH]),
    "xi's threshold": ("dpo_cov_loss", "math.log(1 / lam - 1)", "math.log(1 / lam)", ["Eqs. 15", "robust", *BOTH]),
    "free noise": ("dpo_cov_loss", "noise = lam * xi", "noise = 0 * xi", ["robust", *BOTH]),
    "pessimism online": ("fit", "-from_ref if", "from_ref if", ["Proposition 3"]),
    "the policy's reply pushed down": ("fit", "[lost.mT, won]", "[won, lost.mT]", ["Proposition 3"]),
    "labels reversed": ("draw", "< ref_lead.sigmoid()", "> ref_lead.sigmoid()", ["Theorem 1", "Theorem 2"]),
}


@pytest.mark.parametrize("function, right, wrong, failures", FAULTS.values(), ids=FAULTS)
def test_broken_code_fails(default_run, rlhf_cov_once, monkeypatch, tmp_path, capsys, function, right, wrong, failures):
    source = inspect.getsource(getattr(bc, function))
    assert source.count(right) == 1
    namespace = dict(vars(bc))
    exec(source.replace(right, wrong), namespace)
    monkeypatch.setattr(bc, function, namespace[function])
    monkeypatch.setattr(bc, "rlhf_cov", rlhf_cov_once)
    monkeypatch.setattr(bc, "plot", lambda *args: None)
    if "Theorem 1" not in failures:  # the exact checks must catch it unaided, so the rates replay the sound run
        monkeypatch.setattr(bc, "measure_rates", lambda bandit: default_run[1]["rates"])

    with pytest.raises(SystemExit) as stop:
        bc.main(bc.Args(output_dir=tmp_path))
    assert stop.value.code == 1
    failed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("FAIL")]
    assert len(failed) == len(failures)
    assert all(name in line for name, line in zip(failures, failed))
    saved = json.loads((tmp_path / "results.json").read_text())
    assert sum(not check["passed"] for check in saved["checks"]) == len(failures)


def test_nan_and_a_tie_fail():
    assert not bc.check("nan", math.nan, 1.0)["passed"]
    assert not bc.check("a term that does nothing", 0.0, 0.0)["passed"]


def test_rlhf_cov_does_not_use_the_loss_or_the_closed_form_policy(monkeypatch):
    bandit = bc.make_bandit(1, bc.BIAS)
    duels = bc.draw(bandit, bandit.ref_logp, 1000, flip=0.1)
    direct = bc.fit(bandit, duels, 0.4, 0.1, bc.BIAS, steps=500).exp()
    monkeypatch.delattr(bc, "dpo_cov_loss")
    monkeypatch.delattr(bc.Bandit, "policy")
    assert bc.total_variation(direct, bc.rlhf_cov(bandit, duels, 0.4, 0.1, bc.BIAS, online=False)) < 1e-4


def test_gap_is_beta_times_the_kl_to_the_best_policy():
    bandit = bc.make_bandit(3, bc.BIAS)
    best = bandit.ref_logp.exp() * ((bandit.reward - bc.BIAS * bandit.length) / bc.BETA).exp()
    best /= best.sum(-1, keepdim=True)
    logp = torch.randn_like(best).log_softmax(-1)
    torch.testing.assert_close(bandit.gap(logp), bc.BETA * (logp.exp() * (logp - best.log())).sum(-1).mean(-1))
    assert 0 <= bandit.reward.min() < bandit.reward.max() <= bc.R


@pytest.mark.parametrize("flip", [0.25, (0.4, 0.2, 0.0, 0.0)])
def test_labels_follow_bradley_terry_then_flip(flip):
    bandit = bc.make_bandit(1, 0.0)
    logp = torch.randn_like(bandit.reward).log_softmax(-1)
    won, lost = (bc.draw(bandit, logp, 400_000, flip) / 400_000).unbind(-1)
    drawn = logp.exp()[..., :, None] * bandit.ref_logp.exp()[..., None, :] / bc.PROMPTS
    rate = torch.tensor(flip).view(-1, 1, 1)
    wins = rate + (1 - 2 * rate) * (bandit.reward[..., :, None] - bandit.reward[..., None, :]).sigmoid()
    torch.testing.assert_close(won, drawn * wins, atol=1e-3, rtol=0)
    torch.testing.assert_close(lost, drawn * (1 - wins), atol=1e-3, rtol=0)


def test_corruption_turns_only_the_first_labels_against_the_truth():
    bandit = bc.make_bandit(500, 0.0)
    better = bandit.reward[..., :, None] > bandit.reward[..., None, :]

    def right_labels(n, corrupt):
        won, lost = bc.draw(bandit, bandit.ref_logp, n, corrupt=corrupt).unbind(-1)
        return (won + lost.mT)[better].sum().item() / 500

    assert right_labels(10, corrupt=10) < 0.1
    assert right_labels(20, corrupt=10) == pytest.approx(right_labels(10, corrupt=0), rel=0.05)


@pytest.mark.parametrize("lam, fitted", [(1.0, 0.7), (0.7, 0.7), (0.5, 1 - 0.5 * 0.3 / 0.7)])
def test_lam_sharpens_a_reply_that_wins_70_of_100_once_it_is_below_that_share(lam, fitted):
    bandit = bc.make_bandit(1, 0.0)
    duels = torch.zeros(1, bc.PROMPTS, bc.REPLIES, bc.REPLIES, 2).double()
    duels[0, 0, 0, 1] = torch.tensor([70, 30])
    reward = bc.BETA * (bc.fit(bandit, duels, lam) - bandit.ref_logp)
    assert (reward[0, 0, 0] - reward[0, 0, 1]).sigmoid().item() == pytest.approx(fitted, abs=1e-5)


def test_beta_scales_dpos_step_from_the_reference_and_leaves_its_direction():
    bandit = bc.make_bandit(3, 0.0)
    duels = bc.draw(bandit, bandit.ref_logp, 1000)
    low, high = ((bc.fit(bandit, duels, beta=beta) - bandit.ref_logp).diff() for beta in (0.25, 1.0))
    torch.testing.assert_close(low, 4 * high)


@pytest.mark.parametrize("hyper", [{}, {"lam": 0.1}, {"lam": 0.5, "eta": 0.03, "omega": 0.01}])
def test_default_steps_are_enough(hyper):
    bandit = bc.make_bandit(5, bc.BIAS)
    duels = bc.draw(bandit, bandit.ref_logp, 400, bc.FLIP)
    short, long = (bandit.gap(bc.fit(bandit, duels, **hyper, **steps)).mean() for steps in ({}, {"steps": 600}))
    assert short.item() == pytest.approx(long.item(), rel=0.01)


def test_interval():
    assert bc.interval(torch.arange(20.0)) == pytest.approx({"mean": 9.5, "ci95": 2.093 * math.sqrt(35 / 20)})


@pytest.mark.parametrize(
    "flags, message",
    [
        (["--seeds", "19"], "at least 20"),
        (["--seed", "-1"], "--seed must be"),
        (["--output-dir", "."], "already holds a run"),
        (["--output-dir", "results.json"], "cannot write"),
    ],
)
def test_bad_flags_get_a_short_message(monkeypatch, tmp_path, flags, message):
    (tmp_path / "results.json").write_text("kept")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["bandit_check.py", *flags])
    with pytest.raises(SystemExit, match=message):
        bc.cli()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["kept"]
