import re
import shlex

import peft
import pytest
import torch
import transformers as hf
import tyro
from helpers import ROOT, reply_logp, weights

import audit_pairs
import bandit_check
import eval_alpaca
import offline_dpo_cov
import online_dpo_cov
import zpg_gridworld
from dpo_cov_extras import export

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
FLAGS = {
    module.__name__: module.Args for module in (audit_pairs, bandit_check, eval_alpaca, offline_dpo_cov, zpg_gridworld)
}
FLAGS["online_dpo_cov"] = online_dpo_cov.OnlineArgs


def test_the_recipes_for_a_result_work_and_the_plain_loop_learns(llama, data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    offline_dpo_cov.main(offline_dpo_cov.Args(llama, data, lr=0.01, output_dir=tmp_path / "runs/demo"))
    export.main(export.Args("runs/demo", tmp_path / "exported"))
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/using.md").read_text(), re.DOTALL):
        exec(code.replace(offline_dpo_cov.Args.model, llama), names)
    adapter = peft.AutoPeftModelForCausalLM.from_pretrained("runs/demo/model")
    merged = hf.AutoModelForCausalLM.from_pretrained("exported")
    assert reply_logp(merged, [5], [6, 7]) == pytest.approx(reply_logp(adapter, [5], [6, 7]), abs=1e-3)
    assert not torch.equal(weights("exported"), weights(llama))
    assert names["loss"].mean() < 0.6 and names["parts"]["z"].min() > 0.2


def test_documented_commands_parse():
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    commands = re.findall(r"python (\w+)\.py([^`&\n]*)", text)
    assert len(commands) > 15
    for script, flags in commands:
        assert isinstance(
            tyro.cli(FLAGS[script], args=shlex.split(re.sub(r"\$\w+", "1", flags), comments=True)), FLAGS[script]
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert target.exists() and anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings),
        ]
