import gzip
import json
import random
import shlex
from pathlib import Path

import pytest
import torch
import tyro
from helpers import make_rows, read_jsonl, sentence, write_jsonl

import audit_pairs
import offline_dpo_cov
from dpo_cov_extras.audit_probe import Estimate


def audit(model, dataset, folder, **flags):
    audit_pairs.main(audit_pairs.Args(model, str(dataset), folder, **flags))
    return json.loads((folder / "audit.json").read_text())


def distinct_rows(count):
    return [row | {"prompt": f"{i} {row['prompt']}", "id": f"r{i}"} for i, row in enumerate(make_rows(count))]


def flip(row):
    return row | {"chosen": row["rejected"], "rejected": row["chosen"]}


def glad_rows(count):
    rng = random.Random(0)
    return [
        {"prompt": f"{i} {sentence(rng, 1, 3)}", "chosen": f"{sentence(rng, 1, 2)} good good good", "id": f"r{i}"}
        | {"rejected": f"{sentence(rng, 1, 2)} bad bad bad"}
        for i in range(count)
    ]


def test_wrong_labels_come_first_and_the_printed_command_trains_without_them(llama, tmp_path, capsys):
    rows = [flip(row) if i % 5 == 0 else row for i, row in enumerate(glad_rows(200))]
    dataset = write_jsonl(tmp_path / "my pairs.jsonl", [*rows, {"prompt": "same", "chosen": "a", "rejected": "a"}])
    before = Path(dataset).read_bytes()
    report = audit(llama, dataset, tmp_path / "the audit")
    ranked, cleaned = (read_jsonl(tmp_path / "the audit" / name) for name in ("pairs.jsonl", "cleaned.jsonl"))
    assert Path(dataset).read_bytes() == before
    assert sorted(line["row"] for line in ranked) == list(range(200))
    assert [line["margin"] for line in ranked] == sorted(line["margin"] for line in ranked)
    assert all(line[key] == rows[line["row"]][key] for line in ranked for key in ("prompt", "chosen", "rejected"))
    assert sum(line["row"] % 5 == 0 for line in ranked[:40]) >= 36
    dropped = {line["row"] for line in ranked if line["dropped"]}
    assert report["reliable"] and 15 <= report["dropped"] == len(dropped) <= 45
    assert cleaned == [row for i, row in enumerate(rows) if i not in dropped]
    assert (tmp_path / "the audit/audit.png").read_bytes().startswith(b"\x89PNG")

    assert report["command"] in capsys.readouterr().out
    flags = [*shlex.split(report["command"])[2:], "--epochs", "1", "--val-fraction", "0"]
    args = tyro.cli(offline_dpo_cov.Args, args=[*flags, "--output-dir", str(tmp_path / "run")])
    assert {name: getattr(args, name) for name in ("lam", "eta", "omega")} == report["knobs"]
    offline_dpo_cov.main(args)
    assert len(read_jsonl(tmp_path / "run/pairs.jsonl")) == len(cleaned)


def test_random_labels_are_called_near_chance_and_nothing_is_dropped(llama, tmp_path, capsys):
    rng = random.Random(0)
    rows = [flip(row) if rng.random() < 0.5 else row for row in distinct_rows(200)]
    dataset = write_jsonl(tmp_path / "pairs.jsonl", rows)
    report = audit(llama, dataset, tmp_path / "audit")
    assert not report["reliable"] and report["accuracy_interval"][0] < 0.5 and report["knobs"]["lam"] == 1
    assert read_jsonl(tmp_path / "audit/cleaned.jsonl") == rows
    assert "near chance" in capsys.readouterr().out and dataset in report["command"]


@pytest.mark.parametrize("sign", [1, -1])
def test_a_taste_for_length_is_measured(llama, tmp_path, sign):
    rng, rows = random.Random(0), []
    for i in range(300):
        a, b = rng.sample(range(1, 30), 2)
        row = {"prompt": f"prompt {i}", "chosen": "~" * a, "rejected": "~" * b}  # a token for each character
        rows.append(row if rng.random() < torch.tensor(sign * 0.1 * (a - b)).sigmoid() else flip(row))
    report = audit(llama, write_jsonl(tmp_path / "pairs.jsonl", rows), tmp_path / "audit")
    low, high = report["omega_interval"]
    assert low < sign * 0.1 < high and high - low < 0.07
    assert report["dropped"] == 0  # a short winner is not a wrong label
    assert report["knobs"]["omega"] == (pytest.approx(report["omega"], rel=0.05) if sign > 0 else 0)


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


def test_pairs_that_all_share_one_prompt_can_still_be_ranked(llama, tmp_path):
    rows = [row | {"prompt": "the cat"} for row in glad_rows(80)]
    assert audit(llama, write_jsonl(tmp_path / "pairs.jsonl", rows), tmp_path / "audit")["accuracy"] > 0.9


def test_the_drill_finds_its_own_flips_and_offers_nothing_to_train_on(llama, tmp_path):
    rows = glad_rows(100)
    report = audit(llama, write_jsonl(tmp_path / "pairs.jsonl", rows), tmp_path / "audit", flip_rate=0.2)
    flipped = [line for line in read_jsonl(tmp_path / "audit/pairs.jsonl") if line["flipped"]]
    assert len(flipped) == 20 and all(line["chosen"] == rows[line["row"]]["rejected"] for line in flipped)
    assert report["flip_auroc"] > 0.9 and report["command"] is None
    assert not (tmp_path / "audit/cleaned.jsonl").exists()


def test_a_table_with_its_own_columns_stays_readable_once_cleaned(llama, tmp_path):
    lines = [f"{r['prompt']},{r['chosen']},{r['rejected']},{'ab'[i % 5 == 0]}" for i, r in enumerate(glad_rows(120))]
    (tmp_path / "votes.csv.gz").write_bytes(gzip.compress("\n".join(["q,x,y,vote", *lines]).encode()))
    columns = "prompt=q", "a=x", "b=y", "winner=vote"
    report = audit(
        llama, tmp_path / "votes.csv.gz", tmp_path / "audit", columns=columns, max_samples=100, max_length=99
    )
    args = tyro.cli(offline_dpo_cov.Args, args=shlex.split(report["command"])[2:])
    assert (args.columns, args.max_samples, args.max_length) == (columns, None, 99) and report["dropped"]
    assert len(audit_pairs.read(args, offline_dpo_cov.Chat(llama, args))[1]) == 100 - report["dropped"]


def test_a_reply_that_is_a_number_keeps_its_spelling_once_cleaned(llama, tmp_path):
    line = '{"prompt": "the cat", "chosen": 1.50, "rejected": 1.5, "scores": [{"first": 1e3}, null]}\n'
    (tmp_path / "sums.jsonl").write_text(line)
    audit(llama, tmp_path / "sums.jsonl", tmp_path / "audit")
    assert (tmp_path / "audit/cleaned.jsonl").read_text() == line


def test_an_adapter_is_part_of_the_reference(llama, data, tmp_path):
    offline_dpo_cov.main(offline_dpo_cov.Args(llama, data, lr=0.05, output_dir=tmp_path / "run"))
    margins = []
    for name, model in ("base", llama), ("tuned", str(tmp_path / "run/model")):
        audit(model, data, tmp_path / name)
        margins.append([line["margin"] for line in read_jsonl(tmp_path / name / "pairs.jsonl")])
    assert margins[0] != pytest.approx(margins[1], abs=1e-3)


@pytest.mark.parametrize("count", [1, 2, 3])
def test_a_handful_of_pairs_proves_nothing(gpt2, tmp_path, count):
    report = audit(gpt2, write_jsonl(tmp_path / "pairs.jsonl", make_rows(count)), tmp_path / "audit")
    assert not report["reliable"] and report["knobs"] == {"lam": 1, "eta": 0, "omega": 0}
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
    ("accuracy", "surest", "lam", "omega", "dropped"),
    [(0.52, 0.6, 1, 0.02, 0), (0.62, 0.7, 0.5, 0.04, 30), (0.8, 0.9, 1, 0.025, 10), (0.9, 1, 1, 0.02, 0)],
)
def test_the_rule(accuracy, surest, lam, omega, dropped):
    estimates = [Estimate(value, value - 0.01, value + 0.01) for value in (0.02, accuracy, surest)]
    found = audit_pairs.Findings(torch.arange(-40.0, 60), *estimates)
    assert audit_pairs.choose_knobs(found) == {"lam": lam, "eta": 0, "omega": omega}
    assert audit_pairs.choose_dropped(found).tolist() == [True] * dropped + [False] * (100 - dropped)
