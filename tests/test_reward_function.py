import pytest
from helpers import ROOT, read_jsonl, said, write_jsonl

import online_dpo_cov as dpo
from dpo_cov_extras.judges.duels import Duel
from dpo_cov_extras.judges.function import FunctionJudge

RULES = """
def parity(prompts, completions, completion_ids, Level, **more):
    assert all(prompt == f"the cat {level}" for prompt, level in zip(prompts, Level, strict=True))
    assert all(isinstance(text, str) for text in completions)
    return [level + ids[0] % 2 for level, ids in zip(Level, completion_ids)]

async def chats(completions):
    return [len(completion[0]["content"]) for completion in completions]

def constant(completions, **more):
    return [1] * len(completions)

def needs(completions, solution):
    return [1]

def too_few(completions, **more):
    return [1]
"""


def run(model, data, judge, folder, dpo=dpo, **flags):
    flags = {"prompts_per_iteration": 5, "max_new_tokens": 6, "batch_size": 20, "epochs": 1, "dtype": "fp32"} | flags
    dpo.main(dpo.Args(model=model, dataset=data, judge=judge, output_dir=folder, **flags))
    return read_jsonl(folder / "samples.jsonl")


@pytest.fixture
def rules(tmp_path):
    (tmp_path / "rules.py").write_text(RULES)
    return f"{tmp_path / 'rules.py'}:"


@pytest.fixture
def prompts(tmp_path):
    return write_jsonl(tmp_path / "a.jsonl", [{"prompt": f"the cat {i}", "Level": i} for i in range(6)])


def test_the_higher_reward_wins_and_a_tie_is_no_label(llama, prompts, rules, tmp_path):
    flags = {"prompts_per_iteration": 20, "iterations": 1}
    samples = run(llama, prompts, rules + "parity", tmp_path / "run", **flags)
    gaps = [s["policy_ids"][0] % 2 - s["ref_ids"][0] % 2 for s in samples]
    assert [s["policy_won"] for s in samples] == [None if gap == 0 else gap > 0 for gap in gaps] and len({*gaps}) == 3
    (report,) = read_jsonl(tmp_path / "run/iterations.jsonl")
    assert report["ties"] == gaps.count(0) == 20 - len(read_jsonl(tmp_path / "run/pairs.jsonl"))
    assert report["ref_reward"] == pytest.approx(sum(s["row"] + s["ref_ids"][0] % 2 for s in samples) / 20)
    assert report["policy_reward"] - report["ref_reward"] == pytest.approx(sum(gaps) / 20)


def test_a_row_that_holds_a_chat_gives_chats(llama, rules, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": [said("user", "the cat")]}])
    for sample in run(llama, path, rules + "chats", tmp_path / "run", iterations=1):
        assert sample["policy_reward"] == len(sample["policy_response"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("constant", "tied on every prompt"),
        ("too_few", "in place of 10"),
        ("nope", "no function"),
        ("needs", "argument: .solution"),
    ],
)
def test_a_rule_that_cannot_teach_stops_the_run(llama, prompts, rules, tmp_path, name, message):
    with pytest.raises(SystemExit, match=message):
        run(llama, prompts, rules + name, tmp_path / "run")
    assert not (tmp_path / "run/model").exists()


def test_the_gsm8k_reward():
    texts = ["So 3 + 4 = 1,200.", "1200.0 dollars", "1,200, or 7", "<think>1200", "none", "-1200", "see 5-1200"]
    duels = [
        Duel([said("user", "Q")], ({"text": text}, {"text": "0"}), {"answer": "2*6\n#### 1,200"}) for text in texts
    ]
    verdicts = FunctionJudge(str(ROOT / "examples/rewards.py"), "gsm8k").compare(duels)
    assert [verdict.rewards[0] for verdict in verdicts] == [1, 1, 0, 0, 0, 0, 1]
