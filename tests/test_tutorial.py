"""examples/tutorial.ipynb, run top to bottom at a small size."""

import json
import re
import sys

import matplotlib.pyplot as plt
import pytest
import torch
from helpers import ROOT, reply_logp

NOTEBOOK = ROOT / "examples/tutorial.ipynb"
CELLS = json.loads(NOTEBOOK.read_text("utf-8"))["cells"]
SMALL = {"BANDITS": 4, "SEEDS": [0], "PRETRAIN_STEPS": 100, "PAIRS": 2000, "EPOCHS": 2, "SAMPLES": 500}


@pytest.fixture(scope="module")
def notebook():
    """The names that the cells leave behind, and the figures that they show."""
    names, threads = {"shown": []}, torch.get_num_threads()
    plt.switch_backend("agg")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(NOTEBOOK.parent)
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(plt, "show", lambda: names["shown"].append(plt.gcf()))
        with plt.rc_context():
            for cell in CELLS:
                if cell["cell_type"] == "code":
                    exec("".join(cell["source"]), names)
                if "parameters" in cell["metadata"].get("tags", []):
                    assert SMALL.keys() <= names.keys()
                    names |= SMALL
    torch.set_num_threads(threads)
    yield names
    plt.close("all")


def test_each_knob_helps_against_its_ill_and_hurts_when_strong_on_clean_labels(notebook):
    _, sweeps, _ = notebook["shown"]
    assert len(sweeps.axes) == 3
    for ax in sweeps.axes:
        ill, clean = (line.get_ydata() for line in ax.lines)
        assert min(ill[1:]) < 0.9 * ill[0] and clean[-1] > 3 * clean[0]


def test_dpo_turns_wordy_and_dpo_cov_does_not(notebook):
    reference, dpo, dpo_cov = (notebook["results"][name][0] for name in ("reference", "DPO", "DPO-COV"))
    assert dpo["tokens"] > 1.3 * reference["tokens"] and dpo_cov["tokens"] < 1.1 * reference["tokens"]
    assert dpo_cov["quality"] > reference["quality"] + 0.2


def test_log_prob_scores_the_reply_through_its_first_full_stop(notebook):
    words = ["the", "film", "was", "just", "good", ".", "dull", "."]
    tokens, model = [notebook["WORDS"].index(word) for word in words], notebook["reference"]
    expected = reply_logp(model, tokens[:3], tokens[3:6])
    assert notebook["log_prob"](model, torch.tensor([tokens])).item() == pytest.approx(expected, abs=1e-4)


def test_the_saved_outputs_come_from_one_clean_run():
    code = [cell for cell in CELLS if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in code] == list(range(1, len(code) + 1))
    outputs = [output for cell in code for output in cell["outputs"]]
    assert not [output for output in outputs if output["output_type"] == "error" or output.get("name") == "stderr"]


def test_links_resolve():
    text = "".join(line for cell in CELLS if cell["cell_type"] == "markdown" for line in cell["source"])
    targets = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert targets and [target for target in targets if not (NOTEBOOK.parent / target).exists()] == []
