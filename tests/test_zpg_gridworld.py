import json
import os
import shutil
import subprocess
import sys
from collections import deque
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from matplotlib.figure import Figure

import zpg_gridworld as z

BT = z.LINKS["bt"]


def last(iterates):
    return deque(iterates, maxlen=1)[0]


def gap(**flags):
    world = z.Gridworld([0] * 8)
    return world.gap_closed(last(z.train(z.Args(**flags), world))).mean()


def numerical_gradient(f, x):
    steps = 1e-5 * np.eye(x.size).reshape(-1, *x.shape)
    return np.array([(f(x + step) - f(x - step)) / 2e-5 for step in steps]).reshape(x.shape)


def test_dynamic_programming_matches_monte_carlo():
    world, n = z.Gridworld([0, 1, 2]), 50_000
    theta = 2 * np.random.default_rng(0).standard_normal((3, z.DIM))
    returns = world.reward[world.rollout(theta, 0, n).cells].sum(0)
    assert np.all(np.abs(returns.mean(1) - world.value(theta)) < 4 * returns.std(1) / np.sqrt(n))


def test_optimum_without_wind_walks_to_the_reward_and_stays():
    world = z.Gridworld([0])
    world.outcomes[:, :, z.GUSTS :] = world.outcomes[:, :, : z.GUSTS]
    world.reward[:] = np.arange(z.CELLS) == 0  # the corner is four moves from the center
    assert world.value(None) == pytest.approx(z.HORIZON - 3)
    theta = np.zeros((z.SIZE, z.SIZE, z.ACTIONS))
    theta[1:, :, 0] = theta[0, :, 3] = 1000  # up, then left along the top row
    assert world.gap_closed(theta.reshape(1, -1)) == pytest.approx(1)


def test_a_map_depends_only_on_its_seed():
    alone, batch = z.Gridworld([7]), z.Gridworld([3, 7])
    assert np.array_equal(alone.reward, batch.reward[z.CELLS :])
    assert np.array_equal(alone.outcomes, batch.outcomes[z.CELLS :] - z.CELLS)
    assert not np.array_equal(alone.reward, batch.reward[: z.CELLS])
    assert np.count_nonzero(alone.reward) == 12


@pytest.mark.parametrize(("name", "at_one"), [("bt", 1 / (1 + np.exp(-1))), ("weibull", 2 ** -np.exp(-1))])
def test_link_and_its_inverse(name, at_one):
    link, x = z.LINKS[name], np.linspace(-4, 8, 49)
    assert link.inverse(link.prob(x)) == pytest.approx(x)
    with np.errstate(over="raise"):
        assert link.prob(np.array([-1e4, 0, 1, 1e4])) == pytest.approx([0, 0.5, at_one, 1])


@pytest.mark.parametrize("link", z.LINKS.values(), ids=z.LINKS)
@pytest.mark.parametrize("options", [{}, {"block": 2}, {"paired": True}], ids=str)
def test_mean_update_is_the_gradient_with_exact_votes(link, options):
    theta, rng = np.array([1.0, -2.0, 0.5, 0.0]), np.random.default_rng(0)

    def rollout(theta, seed):
        return np.sin(theta).sum(-1, keepdims=True)

    def vote(first, second):
        return link.prob(second - first)

    runs = np.tile(theta, (100_000, 1))
    after = last(z.zpg(runs, rollout, vote, link.inverse, rng, steps=1, lr=0.5, mu=0.01, trim=1e-6, **options))
    assert (after - runs).mean(0) == pytest.approx(0.5 * np.cos(theta), abs=0.01)
    assert np.all(np.count_nonzero(after - runs, axis=1) == options.get("block", 4))


@pytest.mark.parametrize("flags", [{}, {"algo": "zbcpg", "link": "weibull"}, {"paired": True}], ids=str)
def test_mean_update_is_the_exact_policy_gradient_on_the_gridworld(flags):
    one, world = z.Gridworld([0]), z.Gridworld([0] * 2000)
    one.reward /= 4  # small differences in return keep the votes clear of the trim
    world.reward /= 4
    exact = numerical_gradient(lambda theta: one.value(theta)[0], np.zeros(z.DIM))
    args = z.Args(steps=1, pairs=100, raters=10**6, lr=1.0, mu=5.0, **flags)
    mean = np.mean([last(z.train(replace(args, seed=seed), world)) for seed in range(4)], (0, 1))
    assert mean @ exact / (np.linalg.norm(mean) * np.linalg.norm(exact)) > 0.9
    assert mean @ exact / (exact @ exact) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(("raters", "finds_risky"), [(1000, True), (10, False)])
def test_few_raters_miss_a_rare_large_prize(raters, finds_risky):
    """Safe pays 1; risky pays 8 with probability 0.2, so 1.6. Ten raters cannot report a difference above 2.9."""
    rng = np.random.default_rng(0)

    def rollout(theta, seed):
        arm, prize = np.random.default_rng(seed).random((2, len(theta), 200))
        return np.where(arm < BT.prob(theta), 8.0 * (prize < 0.2), 1.0)

    def vote(first, second):
        return rng.binomial(raters, BT.prob(second - first)) / raters

    theta = last(z.zpg(np.zeros((8, 1)), rollout, vote, BT.inverse, rng, steps=400, lr=1, mu=1, trim=0.5 / raters))
    p_risky = BT.prob(theta)
    assert np.all(p_risky > 0.9 if finds_risky else p_risky < 0.1)


@pytest.mark.parametrize("paired", [False, True])
def test_only_paired_rollouts_share_their_randomness(paired):
    world, pairs = z.Gridworld([0]), []

    def vote(first, second):
        pairs.append(np.array_equal(first.cells, second.cells))
        return np.full((1, 20), 0.5)

    rollout, rng = partial(world.rollout, n=20), np.random.default_rng(0)
    last(z.zpg(np.zeros((1, z.DIM)), rollout, vote, BT.inverse, rng, steps=2, lr=1, mu=1e-9, trim=0.1, paired=paired))
    assert pairs == [paired, paired]


def test_dpo_follows_the_gradient_of_the_dpo_loss(monkeypatch):
    world, rng, gradients = z.Gridworld([0]), np.random.default_rng(0), []
    start, theta = rng.standard_normal((2, 1, z.DIM))
    first, second, share = world.rollout(start, 0, 30), world.rollout(start, 1, 30), rng.random((1, 30))

    def log_likelihood(theta):
        ratio = (z.log_policy(theta) - z.log_policy(start)).ravel()
        margin = 0.3 * (ratio[second.choices].sum(0) - ratio[first.choices].sum(0))
        return -(share * np.logaddexp(0, -margin) + (1 - share) * np.logaddexp(0, margin)).sum()

    def step(self, gradient):
        gradients.append(gradient.reshape(1, -1))
        self.table = theta

    monkeypatch.setattr(z.Adagrad, "step", step)
    batches = iter([first, second] * 2)
    last(z.dpo(start, lambda *_: next(batches), lambda *_: share, BT, z.Args(steps=2), 1.0, 0.3))
    assert 0.3 * gradients[1] == pytest.approx(numerical_gradient(log_likelihood, theta), abs=1e-6)


def test_ppo_follows_the_gradient_of_the_clipped_objective(monkeypatch):
    """The objective is written sample by sample, with no pooling, and at policies far enough apart to clip."""
    world, rng, gradients, beta = z.Gridworld([0]), np.random.default_rng(0), [], 0.3
    start, old, drift = rng.standard_normal((3, 1, z.DIM))
    new, batch = old + 0.3 * drift, world.rollout(old, 0, 40)
    choices, cells = batch.choices[:, 0], batch.cells[:, 0]

    def logp(theta):
        return z.log_policy(theta).ravel()[choices]

    rewards = world.reward[cells] - beta * (logp(old) - logp(start))
    advantage = np.zeros(choices.shape)
    for t, i in np.ndindex(choices.shape):
        same_cell = choices[t] // z.ACTIONS == choices[t, i] // z.ACTIONS
        advantage[t, i] = rewards[t:, i].sum() - rewards[t:, same_cell].sum(0).mean()

    def objective(theta):
        ratio = np.exp(logp(theta) - logp(old))
        return np.minimum(ratio * advantage, ratio.clip(0.8, 1.2) * advantage).sum()

    def step(self, gradient):  # the first iteration ends at `old`; the second moves on to `new`
        gradients.append(gradient.reshape(1, -1))
        self.table = old if len(gradients) <= z.PPO_EPOCHS else new

    monkeypatch.setattr(z.Adagrad, "step", step)
    monkeypatch.setattr(z, "PPO_STEPS", 2)
    last(z.ppo(start, lambda *_: batch, world.reward, 1.0, beta))
    ratio = np.exp(logp(new) - logp(old))
    assert all((side & (sign * advantage > 0)).any() for side in (ratio < 0.8, ratio > 1.2) for sign in (1, -1))
    assert gradients[z.PPO_EPOCHS] == pytest.approx(numerical_gradient(objective, old), abs=1e-6)
    assert gradients[z.PPO_EPOCHS + 1] == pytest.approx(numerical_gradient(objective, new), abs=1e-6)


def test_the_map_shows_the_start_and_arrows_that_match_the_moves():
    world, ax = z.Gridworld([3]), Figure().subplots()
    theta = 2 * np.random.default_rng(0).standard_normal((1, z.DIM))
    z.draw_map(ax, world, theta)
    (start,) = (line for line in ax.lines if line.get_label() == "start")
    assert start.get_xydata().tolist() == [[2, 2]]

    assert len(ax.collections) == 8  # four directions, for the wind and for the policy
    drawn = sum(np.stack([-arrows.V, arrows.U], -1) for arrows in ax.collections) / 2  # V points up, and rows go down
    position = np.stack(np.divmod(np.arange(z.CELLS), z.SIZE), -1)
    mean_move = (np.exp(z.log_policy(theta))[..., None] * position[world.outcomes].mean(2)).sum(1) - position
    inner = ((position > 0) & (position < z.SIZE - 1)).all(1)  # no wall in the way
    assert drawn[inner] == pytest.approx(mean_move[inner])


@pytest.mark.parametrize("link", z.LINKS.values(), ids=z.LINKS)
def test_reward_model_recovers_the_rewards_up_to_a_constant(link):
    world, seeds = z.Gridworld([0]), iter(range(10**6))

    def sample(theta, n):
        return world.rollout(theta, next(seeds), n)

    def vote(first, second):
        return link.prob(z.difference(world.reward, first.cells, second.cells))

    learned = z.fit_reward(np.zeros((1, z.DIM)), sample, vote, link, z.Args(steps=500))
    assert np.ptp(learned - world.reward) < 0.05


@pytest.mark.parametrize(
    ("flags", "floor"),
    [
        ({"algo": "zpg", "steps": 2000}, 0.88),
        ({"algo": "zbcpg", "steps": 2000, "link": "weibull"}, 0.85),
        ({"algo": "rm-ppo", "steps": 200}, 0.9),
        ({"algo": "dpo", "steps": 200}, 0.3),
        ({"algo": "online-dpo", "steps": 500}, 0.7),
    ],
    ids=str,
)
def test_every_method_learns(flags, floor):
    assert floor < gap(**flags) <= 1


@pytest.mark.parametrize("algo", ["zpg", "zbcpg", "rm-ppo", "dpo", "online-dpo"])
def test_every_method_spends_the_votes_it_reports(algo, monkeypatch, tmp_path):
    spent = []

    class Counting(np.random.Generator):
        def binomial(self, n, p):
            spent.append(n * p.size)
            return super().binomial(n, p)

    monkeypatch.setattr(np.random, "default_rng", lambda seed: Counting(np.random.PCG64(seed)))
    monkeypatch.setattr(z, "plot", lambda *_: None)
    results = z.main(z.Args(algo=algo, seeds=1, steps=7, pairs=5, raters=3, output_dir=tmp_path))
    assert sum(spent) == results["votes"] == 105


@pytest.mark.parametrize("algo", ["zpg", "rm-ppo", "dpo"])
def test_assumed_link_defaults_to_the_true_one_and_can_differ(algo):
    run = partial(gap, algo=algo, steps=10, link="weibull")
    assert run() == run(assumed_link="weibull") != run(assumed_link="bt")


@pytest.mark.parametrize(
    "flags",
    [
        "--seeds 0",
        "--steps -1",
        "--pairs 0",
        "--raters 0",
        "--map-seed -1",
        "--mu 0",
        "--lr nan",
        "--lr 1e308",
        "--reward-lr inf",
        "--trim 0.5",
        "--trim 0",
        "--block 101",
        "--beta 0 --algo dpo",
        "--paired --algo dpo",
        "--output-dir file",
        "--output-dir used",
    ],
)
def test_bad_flags_get_one_line(flags, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    (tmp_path / "used").mkdir()
    (tmp_path / "used" / "results.json").touch()
    monkeypatch.setattr(sys, "argv", ["zpg_gridworld.py", *flags.split()])
    with pytest.raises(SystemExit, match=rf"^error: .*{flags.split()[0]}.*$"):
        z.cli()
    assert not (tmp_path / "runs").exists()


def test_script_runs_when_copied_alone(tmp_path):
    command = [sys.executable, "-I", shutil.copy(z.__file__, tmp_path)]
    assert subprocess.check_output([*command, "--steps", "101", "--seeds", "8"], cwd=tmp_path).isascii()
    (folder,) = (tmp_path / "runs").iterdir()
    results = json.loads((folder / "results.json").read_text())
    assert results["gap_closed"] == pytest.approx(gap(steps=101))
    assert results["gap_closed"] == pytest.approx(np.mean(results["gap_closed_per_seed"]))
    assert len(set(results["gap_closed_per_seed"])) == 8
    start, value, optimum = (results[key] for key in ("start_value", "value", "optimal_value"))
    assert results["gap_closed"] == pytest.approx((value - start) / (optimum - start))
    assert (folder / "results.png").read_bytes().startswith(b"\x89PNG")


def test_help_prints_on_an_ascii_terminal():
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert b"--assumed-link" in subprocess.check_output([sys.executable, z.__file__, "--help"], env=env)
