"""Copy each shared block from the script that owns it to the scripts that hold a copy."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
OFFLINE, ONLINE, EVAL, BANDIT = "offline_dpo_cov.py", "online_dpo_cov.py", "eval_alpaca.py", "bandit_check.py"
BLOCKS = {  # block: its owner, then the holders of a copy
    "add_on": [OFFLINE, ONLINE, EVAL],
    "flags": [OFFLINE, ONLINE],
    "loss": [OFFLINE, ONLINE, BANDIT, "examples/trl_dpo_cov.py"],
    "step": [OFFLINE, ONLINE],
    "basics": [OFFLINE, ONLINE, EVAL],
    "training": [OFFLINE, ONLINE],
    "judging": [ONLINE, EVAL],
}


def find(text: str, block: str, script: str) -> str:
    """The block with its two marker lines."""
    found = re.findall(rf"^# --- begin {block} .*?^# --- end {block} ---$", text, re.DOTALL | re.MULTILINE)
    if len(found) != 1:
        raise SystemExit(f"{script} needs exactly one '# --- begin {block} ---' ... '# --- end {block} ---'")
    return found[0]


def stale(root: Path = ROOT) -> dict[str, str]:
    """The right text of every script whose copies differ from their owners'."""
    before = {script: (root / script).read_text("utf-8") for scripts in BLOCKS.values() for script in scripts}
    after = dict(before)
    for block, (owner, *holders) in BLOCKS.items():
        for script in holders:
            after[script] = after[script].replace(find(after[script], block, script), find(before[owner], block, owner))
    return {script: text for script, text in after.items() if text != before[script]}


if __name__ == "__main__":
    for script, text in stale().items():
        (ROOT / script).write_text(text, "utf-8", newline="\n")
        print("updated", script)
