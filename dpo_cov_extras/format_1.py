"""Resuming a run of release 0.1.0, which hashed the rows' text but not the tokens, the split or the weights."""

from typing import Any

import torch

from dpo_cov_extras import fail
from dpo_cov_extras.chat import pick_device


def keep_precision(args: Any, saved: dict[str, Any]) -> None:
    """On a GPU without bf16, auto was fp32."""
    if args.dtype == saved["dtype"] == "auto" and pick_device("auto")[1] == torch.float16:
        args.dtype = saved["dtype"] = "fp32"


def check_data(run: Any, saved: dict[str, Any]) -> None:
    if saved["data_sha256"] != run.data.digest.hexdigest():
        fail(f"cannot resume {run.folder}: the data has changed, or its rows are now read differently")
    groups = [pair.group for pair in run.data.train + run.data.held_out]
    if len(set(groups)) < len(groups) and not is_split_by_row(run):
        fail(f"cannot resume {run.folder}: prompts repeat, and the held-out split is now by prompt")


def is_split_by_row(run: Any) -> bool:
    """Whether today's split happens to be the old one: as many pairs held out, and none that shares a prompt."""
    data, count = run.data, len(run.data.train) + len(run.data.held_out)
    return len(data.held_out) == len(data.held_groups) == min(round(run.args.val_fraction * count), count - 1)


def check_reference(run: Any, state: dict[str, Any]) -> None:
    """The policy is still the reference here, so it must give every stored log-prob again."""
    ref_logps = {key: logps for key, logps in state["ref_logps"].items() if logps}
    known = [pair for pair in run.pairs if (pair.source, pair.row) in ref_logps]
    tolerance = 1e-4 if run.data.chat.dtype == torch.float32 else 2e-2
    is_same = len(known) == len(ref_logps)
    for start in range(0, len(known), run.args.batch_size):
        batch = known[start : start + run.args.batch_size]
        stored = torch.tensor([ref_logps[pair.source, pair.row] for pair in batch])
        is_same = is_same and run.policy.score(batch).allclose(stored, tolerance, tolerance)
    if not is_same:
        fail(f"cannot resume {run.folder}: its pairs now have other tokens, or the model other weights")
