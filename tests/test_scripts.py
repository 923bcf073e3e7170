"""What holds for every script: it stands alone, and its copies of shared blocks are current."""

import ast
import pickle
import re
import shutil
import subprocess
import sys

import pytest
import sync_blocks
import tyro
from helpers import ROOT, read_jsonl

import eval_alpaca
import offline_dpo_cov
import online_dpo_cov

SCRIPTS = sorted(path.name for path in ROOT.glob("*.py") if path.name != "audit_pairs.py")


def test_shared_blocks_are_in_sync():
    assert not list(sync_blocks.stale()), "run: python tools/sync_blocks.py"
    for script in SCRIPTS:
        marked = set(re.findall(r"^# --- begin (\w+)", (ROOT / script).read_text(), re.MULTILINE))
        assert marked == {block for block, scripts in sync_blocks.BLOCKS.items() if script in scripts}


def test_an_edited_copy_is_noticed_and_mended(tmp_path):
    (tmp_path / "examples").mkdir()
    for script in {script for scripts in sync_blocks.BLOCKS.values() for script in scripts}:
        shutil.copy(ROOT / script, tmp_path / script)
    text = (ROOT / "online_dpo_cov.py").read_text()
    (tmp_path / "online_dpo_cov.py").write_text(text.replace("+ omega * length", "- omega * length"))
    assert sync_blocks.stale(tmp_path) == {"online_dpo_cov.py": text}


def alone(script, folder, *flags):
    shutil.copy(ROOT / script, folder)
    return subprocess.run([sys.executable, "-I", script, *flags], cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("script", SCRIPTS)
def test_source_is_ascii_and_every_flag_has_help(script, tmp_path):
    text = (ROOT / script).read_text()
    assert text.isascii()
    shown = alone(script, tmp_path, "--help").stdout
    for node in ast.parse(text).body:
        if isinstance(node, ast.ClassDef) and node.name.endswith("Args"):
            for field, after in zip(node.body, [*node.body[1:], None]):
                if isinstance(field, ast.AnnAssign):
                    assert isinstance(after, ast.Expr) and "--" + field.target.id.replace("_", "-") in shown


def test_the_demo_runs_from_a_lone_copy(llama, tmp_path):
    done = alone("offline_dpo_cov.py", tmp_path, "--model", llama, "--lam", "0.7", "--max-samples", "20")
    assert all(
        part in done.stdout for part in ("DEMO DATA", "without the add-on", "Held-out preference accuracy", "after:")
    )
    (folder,) = tmp_path.glob("runs/offline_dpo_cov__1__*")
    assert len(read_jsonl(folder / "pairs.jsonl")) == 18


@pytest.mark.parametrize("flags", [offline_dpo_cov.Args, online_dpo_cov.OnlineArgs, eval_alpaca.Args])
def test_the_add_ons_flags_have_help_and_survive_pickling(flags, capsys):
    with pytest.raises(SystemExit):
        tyro.cli(flags, args=["--help"])
    shown = " ".join(re.sub(r"[^\w\s-]", " ", capsys.readouterr().out).split())
    assert all(text in shown for text in ("--load-in-4bit", "hold frozen weights", "seed of"))
    assert pickle.loads(pickle.dumps(flags(thinking="on"))) == flags(thinking="on")


def test_the_add_on_imports_no_script():
    imports = re.compile(rf"^\s*(from|import) ({'|'.join(script[:-3] for script in SCRIPTS)})\b", re.MULTILINE)
    assert not [file.name for file in ROOT.glob("dpo_cov_extras/*.py") if imports.search(file.read_text())]


def test_a_bad_flag_gets_one_line(tmp_path):
    done = alone("online_dpo_cov.py", tmp_path, "--temperature", "nan")
    assert (done.returncode, done.stderr) == (1, "error: --temperature must be a number above 0\n")
