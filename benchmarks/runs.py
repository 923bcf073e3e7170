"""Training through the real scripts, each run once: its folder is named for its flags, and a rerun resumes it."""

import json
from pathlib import Path
from typing import Any
from unittest import mock

import offline_dpo_cov as offline
import online_dpo_cov as online

Flags = dict[str, Any]
REFERENCE_LOGPS: dict[tuple[str, bytes, bytes], float] = {}  # by model, prompt and reply


class SweptRun(offline.Run):
    """Runs in one process share what the reference said of each reply, which is a third of an epoch's work."""

    def score_reference(self, reference: Any, batches: list[list[offline.Pair]]) -> None:
        pairs, model = self.data.train, self.policy.reference_sha256
        keys = [[(model, bytes(pair.prompt), bytes(reply)) for reply in (pair.chosen, pair.rejected)] for pair in pairs]
        for pair, both in zip(pairs, keys):
            if all(key in REFERENCE_LOGPS for key in both):
                pair.ref_logp = [REFERENCE_LOGPS[key] for key in both]
        super().score_reference(reference, batches)
        for pair, both in zip(pairs, keys):
            REFERENCE_LOGPS.update(zip(both, pair.ref_logp))


def train(root: Path, name: str, varied: Flags, fixed: Flags, judge: Any = None) -> Path:
    """The folder of a finished run. It is online if `fixed` names a judge."""
    folder = root / "_".join([name, *(f"{flag}={value:g}" for flag, value in varied.items())])
    flags: Flags = varied | fixed | {"output_dir": folder, "resume": True}
    if not (folder / "pairs.jsonl").exists():
        if "judge" in flags:
            online.main(online.OnlineArgs(**flags), judge)
        else:
            with mock.patch.object(offline, "Run", SweptRun):
                offline.main(offline.Args(**flags))
    return folder


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]
