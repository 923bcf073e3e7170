"""A second opinion on each label, from a linear probe on the frozen reference that has not seen that label.

Everything here is a difference, chosen minus rejected, so every target is 1 and no fit has an intercept.
"""

import math
import random
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpo_cov_extras.console import progress
from dpo_cov_extras.model.policy import Pair
from dpo_cov_extras.model.source import Source
from dpo_cov_extras.run.report import wilson_interval

CUE, GOOD, BAD = " That was very", (" good", " great", " excellent"), (" bad", " poor", " terrible")
DEPTH = 0.8  # of the layer that is read: the last ones say more about the next token and less about the text
FOLDS = 10
PENALTIES = (0.1, 1, 3, 10, 30, 100, 300)  # ridge, in units of a row's mean square


class Estimate(NamedTuple):
    value: float
    low: float  # of its 95% interval
    high: float


@torch.no_grad()
def read_pairs(model: Any, source: Source, pairs: Sequence[Pair], budget: int) -> Tensor:
    """[pairs, features], in passes of about `budget` tokens. A reply's features are its mean hidden state, the state
    after CUE, and the model's verdict: how much more it expects a word of GOOD there than a word of BAD."""
    cue = source.tokenizer.encode(CUE, add_special_tokens=False)
    good, bad = ([source.tokenizer.encode(w, add_special_tokens=False)[-1] for w in words] for words in (GOOD, BAD))
    replies = [(pair.prompt, reply) for pair in pairs for reply in (pair.chosen, pair.rejected)]
    texts = [[*prompt, *reply, *cue][-source.context :] for prompt, reply in replies]
    order, batches, features = sorted(range(len(texts)), key=lambda i: len(texts[i])), [], {}
    while order:  # the longest first, so that too little memory shows at once
        batches.append([order.pop() for _ in range(min(max(budget // len(texts[order[-1]]), 1), len(order)))])
    for batch in progress(batches, "probe"):
        # Padding on the right needs no mask, since a causal model cannot see it.
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(texts[i]) for i in batch], batch_first=True)
        out = model.base_model(input_ids=ids.to(model.device), output_hidden_states=True, use_cache=False)
        states = out.hidden_states[round(DEPTH * (len(out.hidden_states) - 1))].float()
        ends = [len(texts[i]) - 1 for i in batch]
        logits = model.get_output_embeddings()(out.last_hidden_state[range(len(batch)), ends]).float()
        verdicts = logits[:, good].mean(1, keepdim=True) - logits[:, bad].mean(1, keepdim=True)
        for i, state, end, verdict in zip(batch, states, ends, verdicts):
            said = state[: end + 1 - len(cue)][-len(replies[i][1]) :]
            features[i] = torch.cat([said.mean(0), state[end], verdict]).cpu()
    return torch.stack([features.pop(i) - features.pop(i + 1) for i in range(0, len(texts), 2)])


def fit_logistic(x: Tensor, groups: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Bradley-Terry weights for the few columns of x, and their standard errors. Rows of a group may be dependent."""
    scale = x.double().square().mean(0).sqrt().clamp(min=1e-12)
    prior = 0.1 * torch.eye(x.shape[1], dtype=torch.double)  # keeps a weight finite if its column decides every label
    x, weights = x.double() / scale, prior.new_zeros(x.shape[1])
    for _ in range(30):  # Newton's method
        pull = torch.sigmoid(-x @ weights)
        inverse = torch.linalg.inv(x.T @ (x * (pull * (1 - pull))[:, None]) + prior)
        weights = weights + inverse @ (x.T @ pull - prior @ weights)
    slopes = x * pull[:, None]
    if groups is not None:
        slopes = slopes.new_zeros(int(groups.max()) + 1, x.shape[1]).index_add(0, groups, slopes)
    errors = torch.maximum((slopes @ inverse).norm(dim=0), inverse.diag().sqrt())  # with few rows the first is too low
    return (weights / scale).float(), (errors * x.any(0) / scale).float()


def fit_probe(features: Tensor, length: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    """(w, c) such that features @ w - c * length is a margin in logits that has no linear trend in length."""
    along = length / length.square().sum().clamp(min=1e-12)
    trend = along @ features
    x, target = features - length[:, None] * trend, 1 - length * along.sum()
    scale = x.square().mean(0).sqrt().clamp(min=1e-6)
    scale[:-1] *= math.sqrt(len(scale) - 1)  # the verdict counts for as much as all the states together
    u, s, vt = torch.linalg.svd(x / scale, full_matrices=False)
    members = [rows for rows in groups.argsort().split(groups.bincount().tolist()) if len(rows) > 1]
    fits = []
    for penalty in PENALTIES:
        shrink = s**2 / (s**2 + 2 * penalty)
        # The error that each row would have if its group were left out, which ridge regression gives in closed form.
        residual = target - u @ (shrink * (target @ u))
        error = residual / (1 - u.square() @ shrink)
        for rows in members:
            error[rows] = torch.linalg.solve(torch.eye(len(rows)) - (u[rows] * shrink) @ u[rows].T, residual[rows])
        fits.append((error.square().sum().item(), penalty, target - error))
    _, penalty, left_out = min(fits, key=lambda fit: fit[0])
    to_logits = fit_logistic(torch.stack([left_out, length], 1))[0][0].clamp(min=0.1)
    w = to_logits * (s / (s**2 + 2 * penalty) * (target @ u)) @ vt / scale
    return w, trend @ w


def group(pairs: Sequence[Pair]) -> Tensor:
    """Number the pairs by prompt. If a prompt fills more than a fold, only copies (in either order) go together."""
    keys: list[object] = [pair.group for pair in pairs]
    if max(Counter(keys).values()) > len(pairs) / FOLDS:
        keys = [(pair.group, frozenset(map(tuple, (pair.chosen, pair.rejected)))) for pair in pairs]
    numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return torch.tensor([numbers[key] for key in keys])


def out_of_fold_margins(features: Tensor, length: Tensor, groups: Tensor, seed: int) -> Tensor:
    """Each pair's margin under a probe for which no label of its group was used, not even to choose the penalty."""
    count = int(groups.max()) + 1
    folds = torch.tensor(random.Random(seed).sample(range(count), count))[groups] % FOLDS
    margins = torch.zeros(len(features))
    for fold in folds.unique() if count > 1 else []:
        held = folds == fold
        w, c = fit_probe(features[~held], length[~held], groups[~held])
        margins[held] = features[held] @ w - c * length[held]
    return margins


def length_bias(margins: Tensor, length: Tensor, groups: Tensor) -> Estimate:
    """The logits that the labels give for each extra token."""
    weights, errors = fit_logistic(torch.stack([margins, length], 1), groups)
    value, half = weights[1].item(), 1.96 * errors[1].item()
    return Estimate(value, value - half, value + half)


def agreement(margins: Tensor, groups: Tensor) -> Estimate:
    """The share of labels that the margins agree with, a tie being half. Wilson's interval, widened for groups."""
    agrees = (margins.sign() + 1) / 2
    p, n = agrees.mean().item(), float(len(agrees))
    spread = torch.zeros(int(groups.max()) + 1).index_add(0, groups, agrees - p).square().sum().item()
    n = min(n, n * n * p * (1 - p) / spread) if spread else len(groups.unique())
    # Count half the rows: each label both trains and is tested, which on random labels doubles the variance.
    return Estimate(p, *wilson_interval(p, max(round(n / 2), 1)))


def auroc(margins: Tensor, flipped: Tensor) -> float | None:
    """The chance that a flipped pair has a lower margin than one that is not, a tie being half."""
    others = margins[~flipped].sort().values
    below = sum(torch.searchsorted(others, margins[flipped], right=right).double().mean() for right in (False, True))
    return 1 - float(below) / (2 * len(others)) if 0 < len(others) < len(margins) else None
