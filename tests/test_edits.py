"""Each edit in docs/changing.md takes effect, in both trainers, with the add-on's fast path and alone."""

import hashlib
import json
import math
import re

import pytest
import torch
import transformers as hf
from helpers import ROOT, Killed, interrupt, load_copy, load_pairs, make_rows, read_jsonl, reply_logp, write_jsonl

SECTIONS = re.findall(
    r"^## ([^\n]*)\n(?:(?!^## ).)*?```diff\n(.*?)```", (ROOT / "docs/changing.md").read_text(), re.S | re.M
)
ROWS = [row | {"prompt": f"the cat {i}", "weight": 1 + i % 3} for i, row in enumerate(make_rows(6))]
FLAGS = {"lam": 1, "eta": 0, "omega": 0, "epochs": 1, "batch_size": 99, "val_fraction": 0, "dtype": "fp32"}


def edited(name, title, folder, is_alone):
    text = (ROOT / f"{name}.py").read_text()
    for hunk in dict(SECTIONS)[title].split("@@\n") if title else ():
        old, new = ("\n" + "".join(line[1:] for line in hunk.splitlines(True) if line[0] != mark) for mark in "+-")
        assert text.count(old) == 1
        text = text.replace(old, new)
    (folder / "mine.py").write_text(text)
    return load_copy("mine", folder / "mine.py", is_alone)


@pytest.fixture(params=["offline add-on", "offline alone", "online add-on", "online alone"])
def train(request, llama, reward_model, tmp_path, capsys):
    """Gives an edited copy's log, and the (prompt, chosen, rejected, row) that its one step trained on."""
    kind, how = request.param.split()

    def train(title, folder="run", **flags):
        dpo, seen = edited(f"{kind}_dpo_cov", title, tmp_path, how == "alone"), []
        if kind == "online":
            flags |= {"judge": reward_model, "iterations": 1, "max_new_tokens": 4, "offline_fraction": 1}
        batches = dpo.shuffled_batches
        dpo.shuffled_batches = lambda pairs, args: seen.extend(pairs) or batches(pairs, args)
        data = write_jsonl(tmp_path / "rows.jsonl", ROWS)
        dpo.main(dpo.Args(llama, data, output_dir=tmp_path / folder, **FLAGS | flags))
        printed = capsys.readouterr().out
        assert ("without the add-on" if how == "alone" else "with the add-on") in printed.splitlines()[0]
        assert ("fast path" in printed) == (how == "add-on")
        return read_jsonl(tmp_path / folder / "metrics.jsonl")[0], seen

    return train


def mean(values):
    return pytest.approx(torch.tensor(list(values)).double().mean().item(), abs=2e-4)


def test_another_loss_is_the_one_trained_on_and_logged(train, tmp_path):
    line, _ = train("Another loss, with a flag of its own", hinge=0.25)
    assert line["loss"] == pytest.approx(0.25)
    assert line["grad_norm"] == pytest.approx(
        2 * train(None, "plain")[0]["grad_norm"], rel=1e-3
    )  # 1, against DPO's 1/2
    assert json.loads((tmp_path / "run/args.json").read_text())["hinge"] == 0.25


def test_a_weight_on_each_token(train, llama):
    line, pairs = train("A weight on each token")
    model = hf.AutoModelForCausalLM.from_pretrained(llama)

    def weighted(prompt, reply):
        return sum(0.9**i * reply_logp(model, prompt + reply[:i], [token]) for i, token in enumerate(reply))

    assert line["logps/chosen"] == mean(weighted(pair.prompt, pair.chosen) for pair in pairs)
    assert line["rewards/chosen"] == 0  # the reference has the same weights


def test_a_weight_from_a_column(train):
    assert train("A weight from a column")[0]["loss"] == pytest.approx(2 * math.log(2))


def test_a_row_filter(train):
    assert {pair.row for pair in train("A row filter")[1]} == {1, 2, 4, 5}


def test_a_system_prompt(train, llama):
    line, pairs = train("A system prompt")
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(llama), hf.AutoTokenizer.from_pretrained(llama)
    opening = "<|im_start|>system\nAnswer in one sentence.<|im_end|>\n<|im_start|>user\nthe cat "
    assert all(tokenizer.decode(pair.prompt).startswith(opening) for pair in pairs)
    assert line["logps/chosen"] == mean(reply_logp(model, pair.prompt, pair.chosen) for pair in pairs)


def test_another_lora_alpha(train):
    assert train("Another LoRA alpha")[0]["grad_norm"] == pytest.approx(4 * train(None, "plain")[0]["grad_norm"], 1e-3)


def test_a_new_metric_reaches_the_log_and_the_script_is_on_record(train, llama, tmp_path):
    line, pairs = train("A new metric", val_fraction=0.2)
    assert line["extra_tokens"] == mean(len(pair.chosen) - len(pair.rejected) for pair in pairs)
    (held,) = (p for p in load_pairs(llama, tmp_path / "rows.jsonl")[0] if p.row not in {pair.row for pair in pairs})
    assert line["eval/extra_tokens"] == len(held.chosen) - len(held.rejected)
    saved, digest = (
        json.loads((tmp_path / "run/args.json").read_text()),
        hashlib.sha256((tmp_path / "mine.py").read_bytes()),
    )
    assert (saved["script"], saved["script_sha256"]) == ("mine.py", digest.hexdigest())
    if "format_version" in saved:  # the card is the add-on's
        assert f"mine.py, SHA-256 {digest.hexdigest()}" in (tmp_path / "run/model/README.md").read_text()


def test_a_run_is_not_resumed_by_an_edited_script(llama, tmp_path, monkeypatch):
    def run(title):
        dpo = edited("offline_dpo_cov", title, tmp_path, is_alone=False)
        dpo.main(dpo.Args(llama, write_jsonl(tmp_path / "a.jsonl", ROWS), output_dir=tmp_path / "run", resume=True))

    interrupt(monkeypatch, torch.optim.AdamW, "step", 2)
    with pytest.raises(Killed):
        run(None)
    with pytest.raises(SystemExit, match=r"script_sha256 has changed.*delete that key"):
        run("A weight from a column")
    saved = json.loads((tmp_path / "run/args.json").read_text())
    (tmp_path / "run/args.json").write_text(json.dumps({k: v for k, v in saved.items() if k != "script_sha256"}))
    run("A new metric")
    assert "extra_tokens" in read_jsonl(tmp_path / "run/metrics.jsonl")[-1]
