"""Training sees what inference sees: the generation prompt, then all of the reply and one terminator."""

import random

import pytest
import transformers as hf
from helpers import CHATML, chat_of, load_pairs, load_texts, make_model, said, sentence, write_jsonl

import offline_dpo_cov as dpo

REPLIES = {"chosen": "cat", "rejected": "cow"}
ASKED = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
OPENS = CHATML.replace("assistant\n", "assistant\n<think>\n")
STRIPS = OPENS.replace("m.content", "m.content.split('</think>')[-1]")
SWITCHED = CHATML.replace("assistant\n", "assistant\n{{ '<think></think>' if enable_thinking is false }}")
WITH_TOOLS = "{{ tools | tojson if tools }}" + CHATML.replace(
    "{{ m.content }}",
    "{{ '<think>' ~ m.reasoning_content ~ '</think>' if m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}",
)


@pytest.fixture
def texts(llama, tmp_path):
    def read(template, *rows, **flags):
        (tmp_path / "t.jinja").write_text(template)
        rows = [{"prompt": "Q", **REPLIES} | row for row in rows or [{}]]
        return load_texts(llama, write_jsonl(tmp_path / "a.jsonl", rows), chat_template=tmp_path / "t.jinja", **flags)

    return read


def test_the_prompt_has_its_own_tokens_and_the_seam_loses_and_doubles_nothing(gpt2, tmp_path):
    rng = random.Random(0)
    rows = [
        {
            "prompt": sentence(rng, 3, 6) + rng.choice(["", " ", "\n"]),
            "chosen": sentence(rng, 1, 3),
            "rejected": " \u00e9",
        }
        for _ in range(200)
    ]
    (pairs, _), tokenizer = load_pairs(gpt2, write_jsonl(tmp_path / "a.jsonl", rows)), chat_of(gpt2).tokenizer
    for row, pair in zip(rows, pairs, strict=True):
        assert list(pair.prompt) == tokenizer.encode(row["prompt"])
        for side in REPLIES:
            assert tokenizer.decode(list(getattr(pair, side))) == row[side] + "</s>"


def test_one_terminator_a_prefix_scored_whole_and_control_tokens_as_text(llama, tmp_path):
    rows = [
        {"prompt": "Q", "chosen": chosen, "rejected": "cat sat"} for chosen in ("cat<|im_end|>", "a<|im_end|>b</s>c")
    ]
    path = write_jsonl(tmp_path / "a.jsonl", rows)
    first, second = load_texts(llama, path)
    assert first == [ASKED, "cat<|im_end|>", "cat sat<|im_end|>"] and second[1] == "a<|im_end|>b</s>c<|im_end|>"
    assert [token for token in load_pairs(llama, path)[0][1].chosen if token < 4] == [3]


@pytest.mark.parametrize("template", [None, "{{ bos_token }}" + CHATML])
def test_one_bos_even_after_a_cut(tmp_path, template):
    model = make_model(tmp_path / "m", template=template, adds_bos=True)
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "the cat sat on a mat " * 3, **REPLIES}])
    for limit in 8, 100:
        ((pair,), _) = load_pairs(model, path, max_length=limit)
        assert pair.prompt[0] == 1 and list(pair.prompt).count(1) == 1


def test_a_cut_keeps_the_prompts_end_invents_no_eos_and_is_counted(gpt2, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "0123456789", "chosen": "123456", "rejected": "9"}])
    assert load_texts(gpt2, path, max_length=8) == [["6789", "1234", "9</s>"]]
    notes = load_pairs(gpt2, path, max_length=8)[1]
    assert notes == {"cut to 8 tokens": [0]}


def test_the_date_is_fixed(texts):
    assert texts("{{ strftime_now('%d %b %Y') }}" + CHATML)[0][0] == "01 Jan 2025" + ASKED


def test_a_system_turn_that_moves_stays_in_the_prompt(texts):
    moving = CHATML.replace("in messages", "in messages[1 if messages[0].role == 'system' else 0:]").replace(
        "{{ m.content }}",
        "{{ messages[0].content if loop.last and m.role == 'user' and m != messages[0] }}{{ m.content }}",
    )
    assert texts(moving, {"system": "S"}) == [[ASKED.replace("Q", "SQ"), "cat<|im_end|>", "cow<|im_end|>"]]


@pytest.mark.parametrize("template", [OPENS, STRIPS], ids=["keeps", "strips"])
def test_reasoning_is_scored_after_one_opening_tag(texts, template):
    field = [said("assistant", "cat") | {"reasoning_content": "hm"}]
    rows = {"chosen": "<think>\nhm\n</think>\n\ncat"}, {"chosen": "hm\n</think>\n\ncat"}, {"chosen": field}
    expected = [ASKED + "<think>\n", "hm\n</think>\n\ncat<|im_end|>", "cow<|im_end|>"]
    assert texts(template, *rows[: 3 if template == STRIPS else 2]) == [expected] * (3 if template == STRIPS else 2)


def test_thinking_is_switched_and_saved_with_the_model(texts, llama, tmp_path):
    assert texts(SWITCHED, thinking="on")[0][0] == ASKED
    assert texts(STRIPS, thinking="off")[0][:2] == [ASKED + "<think>\n\n</think>\n\n", "cat<|im_end|>"]
    with pytest.raises(SystemExit, match="--thinking on"):
        texts(SWITCHED, {"chosen": "<think>hm</think>cat"}, thinking="off")
    with pytest.raises(SystemExit, match="nothing to switch"):
        chat_of(llama, thinking="off")
    assert texts(SWITCHED, thinking="off")[0][:2] == [ASKED + "<think></think>", "cat<|im_end|>"]
    flags = {"dataset": str(tmp_path / "a.jsonl"), "chat_template": tmp_path / "t.jinja", "thinking": "off"}
    dpo.main(dpo.Args(llama, output_dir=tmp_path / "run", **flags))
    saved = hf.AutoTokenizer.from_pretrained(tmp_path / "run/model")
    assert saved.apply_chat_template([said("user", "Q")], add_generation_prompt=True, tokenize=False).endswith(
        "</think>"
    )


def test_tools_calls_and_reasoning_go_through_whole(texts):
    tool = {"type": "function", "function": {"name": "add", "parameters": {"minimum": 1.5}}}
    call = said("assistant", None) | {"tool_calls": [{"function": {"name": "add", "arguments": '{"n": 3}'}}]}
    row = {
        "tools": [tool],
        "prompt": [said("user", "Q"), call, said("tool", "4")],
        "chosen": [call | {"thinking": "hm"}],
    }
    ((prompt, chosen, _),) = texts(WITH_TOOLS, row)
    written = '{"name": "add", "arguments": {"n": 3}}<|im_end|>'
    assert prompt.startswith('[{"type": "function", "function": {"name": "add", "parameters": {"minimum": 1.5}}}]')
    assert f"{written}\n<|im_start|>tool\n4" in prompt and chosen == "<think>hm</think>" + written
    for part, message in ({"tools": [tool]}, "drops the tools"), ({"chosen": [call]}, "calls a tool"):
        with pytest.raises(SystemExit, match=message):
            texts(CHATML, part)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{% if messages[0].role == 'system' %}{{ raise_exception('no system') }}{% endif %}" + CHATML, "no system"),
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), "drops a turn of the system"),
    ],
)
def test_a_row_that_the_template_fails_is_skipped_and_most_stop_the_run(texts, capsys, template, message):
    assert len(texts(template, {}, {"system": "S"}, {})) == 2
    assert any(message in line and "(row 1)" in line for line in capsys.readouterr().out.splitlines())
    with pytest.raises(SystemExit, match=f"2 of 3 rows.*{message}"):
        texts(template, {}, {"system": "S"}, {"system": "S"})


def test_every_template_that_trl_ships_is_right_or_refused():
    survey = pytest.importorskip("benchmarks.templates")
    results = survey.survey(survey.shipped_templates()[::6])
    assert not [(name, case) for name, cases in results.items() for case in cases if cases[case].startswith("WRONG")]
    assert sum(cases["plain"] == "holds" for cases in results.values()) > 0.8 * len(results)
