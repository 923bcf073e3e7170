import json
import random
import sys
from pathlib import Path

import pytest
import torch
from helpers import interrupt, make_rows, read_jsonl, said, sentence, write_jsonl

import audit_pairs
import offline_dpo_cov
from dpo_cov_extras.audit import probe


def audit(model, dataset, folder, **flags):
    audit_pairs.main(audit_pairs.Args(model, str(dataset), folder, **flags))
    return json.loads((folder / "audit.json").read_text())


def distinct_rows(count):
    return [row | {"prompt": f"{i} {row['prompt']}", "id": f"r{i}"} for i, row in enumerate(make_rows(count))]


def flip(row):
    return row | {"chosen": row["rejected"], "rejected": row["chosen"]}


def sentiment_rows(count):
    rng = random.Random(0)
    return [
        {"prompt": f"{i} {sentence(rng, 1, 3)}", "chosen": f"{sentence(rng, 1, 2)} good good good", "id": f"r{i}"}
        | {"rejected": f"{sentence(rng, 1, 2)} bad bad bad"}
        for i in range(count)
    ]


def test_wrong_labels_come_first_and_nothing_is_decided(llama, tmp_path, capsys):
    rows = [flip(row) if i % 5 == 0 else row for i, row in enumerate(sentiment_rows(200))]
    dataset = write_jsonl(tmp_path / "my pairs.jsonl", [*rows, {"prompt": "same", "chosen": "a", "rejected": "a"}])
    before, folder = Path(dataset).read_bytes(), tmp_path / "the audit"
    audit(llama, dataset, folder)
    ranked = read_jsonl(folder / "pairs.jsonl")
    assert Path(dataset).read_bytes() == before
    assert sorted(line["row"] for line in ranked) == list(range(200))
    assert [line["margin"] for line in ranked] == sorted(line["margin"] for line in ranked)
    assert all(line[key] == rows[line["row"]][key] for line in ranked for key in ("prompt", "chosen", "rejected"))
    assert sum(line["row"] % 5 == 0 for line in ranked[:40]) >= 36
    assert sorted(path.name for path in folder.iterdir()) == ["audit.json", "audit.png", "pairs.jsonl"]
    assert (folder / "audit.png").read_bytes().startswith(b"\x89PNG")
    printed = capsys.readouterr().out
    assert "Read the top of pairs.jsonl" in printed and "--" not in printed


@pytest.mark.parametrize(
    ("pairs", "accuracy", "verdict"),
    [
        (48, (0.7, 0.49, 0.84), "too few"),
        (20, (1.0, 0.72, 1.0), "too few"),
        (200, (0.57, 0.47, 0.66), "too few"),
        (2000, (0.51, 0.48, 0.54), "near chance"),
        (400, (0.7, 0.63, 0.76), "Read the top"),
    ],
)
def test_too_few_rows_are_not_called_near_chance(capsys, pairs, accuracy, verdict):
    report = {"pairs": pairs, "longer_wins": 0.5, "repeated": 0, "contradictory": 0, "flip_auroc": None}
    audit_pairs.show(report, probe.Estimate(0.49, -0.1, 1.08), probe.Estimate(*accuracy))
    printed = capsys.readouterr().out
    assert [words for words in ("too few", "near chance", "Read the top") if words in printed] == [verdict]
    assert "No bias is shown (95% interval -0.1 to 1.1" in printed and "0.49" not in printed


@pytest.mark.parametrize("sign", [1, -1])
def test_a_taste_for_length_is_measured(llama, tmp_path, sign, capsys):
    rng, rows = random.Random(0), []
    for i in range(300):
        a, b = rng.sample(range(1, 30), 2)
        row = {"prompt": f"prompt {i}", "chosen": "~" * a, "rejected": "~" * b}  # a token for each character
        rows.append(row if rng.random() < torch.tensor(sign * 0.1 * (a - b)).sigmoid() else flip(row))
    report = audit(llama, write_jsonl(tmp_path / "pairs.jsonl", rows), tmp_path / "audit")
    low, high = report["omega_interval"]
    assert low < sign * 0.1 < high and high - low < 0.07
    assert f"The bias is {report['omega']:.2g} " in capsys.readouterr().out


def test_repeats_and_contradictions_are_named_and_held_out_together(llama, tmp_path):
    rows = distinct_rows(60)
    report = audit(llama, write_jsonl(tmp_path / "pairs.jsonl", [*rows, rows[3], flip(rows[5])]), tmp_path / "audit")
    lines = {line["row"]: line for line in read_jsonl(tmp_path / "audit/pairs.jsonl")}
    assert (report["repeated"], report["contradictory"]) == (1, 2)
    assert (lines[60]["repeats"], lines[3]["repeats"], lines[61]["contradicts"], lines[5]["contradicts"]) == (
        3,
        None,
        5,
        61,
    )
    assert lines[61]["margin"] == pytest.approx(-lines[5]["margin"], abs=1e-3)


def test_pairs_that_differ_only_after_the_cut_are_no_copies(llama, tmp_path):
    rows = [{"prompt": "the cat", "chosen": "good " * 40 + end, "rejected": "bad"} for end in ("dog", "cat")]
    assert audit(llama, write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "audit", max_length=30)["repeated"] == 0


def test_a_prompt_of_several_turns_is_shown_whole(llama, tmp_path):
    prompt = [said("user", "the cat"), said("assistant", "the dog"), said("user", "good")]
    row = {"prompt": prompt, "chosen": [said("assistant", "good")], "rejected": [said("assistant", "bad")]}
    audit(llama, write_jsonl(tmp_path / "in.jsonl", [row]), tmp_path / "audit")
    (line,) = read_jsonl(tmp_path / "audit/pairs.jsonl")
    assert (line["prompt"], line["chosen"], line["rejected"]) == (prompt, "good", "bad")


def test_pairs_that_all_share_one_prompt_can_still_be_ranked(llama, tmp_path):
    rows = [row | {"prompt": "the cat"} for row in sentiment_rows(80)]
    assert audit(llama, write_jsonl(tmp_path / "pairs.jsonl", rows), tmp_path / "audit")["accuracy"] > 0.9


def test_it_finds_the_labels_that_it_flipped(llama, tmp_path):
    rows = sentiment_rows(100)
    report = audit(llama, write_jsonl(tmp_path / "pairs.jsonl", rows), tmp_path / "audit", flip_rate=0.2)
    flipped = [line for line in read_jsonl(tmp_path / "audit/pairs.jsonl") if line["flipped"]]
    assert len(flipped) == 20 and all(line["chosen"] == rows[line["row"]]["rejected"] for line in flipped)
    assert report["flip_auroc"] > 0.9


def test_the_trainers_flags_for_data_apply(llama, tmp_path):
    (tmp_path / "votes.csv").write_text("q,x,y,vote\nthe cat,good,bad,a\nthe dog,good,bad,b\nthe end,good,bad,a\n")
    columns = "prompt=q", "a=x", "b=y", "winner=vote"
    audit(llama, tmp_path / "votes.csv", tmp_path / "audit", columns=columns, max_samples=2)
    assert {line["row"]: line["chosen"] for line in read_jsonl(tmp_path / "audit/pairs.jsonl")} == {0: "good", 1: "bad"}


def test_an_adapter_is_part_of_the_reference(llama, data, tmp_path):
    offline_dpo_cov.main(offline_dpo_cov.Args(llama, data, lr=0.05, output_dir=tmp_path / "run"))
    margins = []
    for name, model in ("base", llama), ("tuned", str(tmp_path / "run/model")):
        audit(model, data, tmp_path / name)
        margins.append([line["margin"] for line in read_jsonl(tmp_path / name / "pairs.jsonl")])
    assert margins[0] != pytest.approx(margins[1], abs=1e-3)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_handful_of_pairs_proves_nothing(gpt2, tmp_path, count, capsys):
    report = audit(gpt2, write_jsonl(tmp_path / "pairs.jsonl", make_rows(count)), tmp_path / "audit")
    printed = capsys.readouterr().out
    assert "too few" in printed and "The bias is" not in printed
    json.dumps(report, allow_nan=False)


def test_an_input_in_the_output_folder_is_never_overwritten(llama, tmp_path):
    dataset = write_jsonl(tmp_path / "pairs.jsonl", make_rows(5))
    with pytest.raises(SystemExit, match=r"already holds pairs\.jsonl"):
        audit(llama, dataset, tmp_path)
    assert read_jsonl(dataset) == make_rows(5)


def test_bad_input_leaves_no_folder(llama, data, tmp_path):
    with pytest.raises(SystemExit, match="--flip-rate"):
        audit(llama, data, tmp_path / "audit", flip_rate=2)
    with pytest.raises(SystemExit, match="no usable rows"):
        audit(llama, write_jsonl(tmp_path / "odd.jsonl", [{"text": "the cat"}]), tmp_path / "audit")
    assert not (tmp_path / "audit").exists()


@pytest.mark.parametrize(
    ("error", "message"), [(KeyboardInterrupt, "^Stopped"), (torch.OutOfMemoryError, "out of memory.*--pack-tokens")]
)
def test_ctrl_c_and_too_little_memory_get_a_message(llama, data, tmp_path, monkeypatch, error, message):
    monkeypatch.setattr(sys, "argv", ["", "--model", llama, "--dataset", data, "--output-dir", str(tmp_path)])
    interrupt(monkeypatch, probe, "read_pairs", 1, error)
    with pytest.raises(SystemExit, match=message):
        audit_pairs.cli()
    audit_pairs.cli()  # the same command then works
    assert (tmp_path / "audit.json").exists()
