"""Training through the real scripts, each run once: its folder is named for its flags, and a rerun resumes it."""

import json
from pathlib import Path
from typing import Any

import offline_dpo_cov as offline
import online_dpo_cov as online

Flags = dict[str, Any]


def train(root: Path, name: str, varied: Flags, fixed: Flags, judge: Any = None) -> Path:
    """The folder of a finished run. It is online if `fixed` names a judge."""
    folder = root / "_".join([name, *(f"{flag}={value:g}" for flag, value in varied.items())])
    flags: Flags = varied | fixed | {"output_dir": folder, "resume": True}
    if not (folder / "pairs.jsonl").exists():
        if "judge" in flags:
            online.main(online.OnlineArgs(**flags), judge)
        else:
            offline.main(offline.Args(**flags))
    return folder


def read_lines(path: Path) -> list[Any]:
    return [json.loads(line) for line in path.read_bytes().splitlines()]
