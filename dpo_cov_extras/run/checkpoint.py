"""checkpoint.pt. It is whole with --shard too, so that a run may go on with any number of processes."""

from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from dpo_cov_extras.console import blame
from dpo_cov_extras.model.policy import Policy
from dpo_cov_extras.processes import is_main
from dpo_cov_extras.storage import atomic


def save(path: Path, policy: Policy, optimizer: Optimizer, progress: dict[str, Any]) -> None:
    from dpo_cov_extras.model import sharding

    state = {"weights": [weight.detach() for weight in policy.weights], "optimizer": optimizer.state_dict()}
    state = sharding.gathered(state, path.parent) if policy.is_sharded else state
    if is_main():
        with atomic(path) as scratch:
            torch.save(state | progress | {"loss_scale": policy.loss_scale}, scratch)


def read(path: Path, policy: Policy) -> dict[str, Any]:
    with blame(path, Exception):  # a shard maps the file, and reads only its own rows
        return torch.load(path, "cpu", weights_only=True, mmap=policy.is_sharded) if path.exists() else {}


def restore(state: dict[str, Any], policy: Policy, optimizer: Optimizer) -> None:
    from dpo_cov_extras.model import sharding

    state = sharding.divided(state, policy.weights) if policy.is_sharded else state
    with blame("the checkpoint does not fit the model", ValueError):
        optimizer.load_state_dict(state["optimizer"])
        for weight, saved in zip(policy.weights, state["weights"], strict=True):
            weight.detach().copy_(saved)
    policy.loss_scale = state.get("loss_scale", policy.loss_scale)
