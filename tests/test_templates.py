"""Training sees what inference sees: the generation prompt, then all of the reply and one terminator."""

import random
import re

import pytest
import transformers as hf
from helpers import CHATML, chat_of, load_pairs, load_texts, make_model, make_tokenizer, said, sentence, write_jsonl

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
        {"prompt": "Q", "chosen": chosen, "rejected": "cat sat"} for chosen in ("cat<|im_end|>\n", "a<|im_end|>b</s>c")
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


def sentencepiece_model(folder, template=None):
    """Its tokenizer marks the first word of a text, but not a word that follows a control token."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{i:02X}>" for i in range(256)), "\u2581", *"Iam", "\u2581I"]
    vocabulary, merges = {piece: i for i, piece in enumerate(pieces)}, [("\u2581", "I")]
    hf.LlamaTokenizer(vocabulary, merges, add_bos_token=True, chat_template=template).save_pretrained(folder)
    hf.LlamaConfig().save_pretrained(folder)
    return chat_of(str(folder))


@pytest.mark.parametrize(
    ("prompt", "reply", "text", "rest"),
    [
        ("I am", " I", "I am", " I"),
        ([said("system", "a"), said("user", "m")], "I", "system: a\n\nuser: m\n\nassistant:", " I"),
    ],
)
def test_without_a_template_the_tokens_are_the_tokenizers(gpt2, tmp_path, prompt, reply, text, rest):
    for chat in sentencepiece_model(tmp_path), chat_of(gpt2):
        asked, (answer,) = chat.encode({"prompt": prompt, "chosen": reply})
        assert asked == chat.tokenizer(text).input_ids
        assert asked + answer == [*chat.tokenizer(text + rest).input_ids, chat.tokenizer.eos_token_id]


def test_a_cut_that_another_caller_asked_for_does_not_linger(llama):
    chat = chat_of(llama)
    whole = chat.tokenize("the cat sat on a mat")
    assert len(chat.tokenizer("the cat sat on a mat", truncation=True, max_length=2).input_ids) == 2 < len(whole)
    assert chat.tokenize("the cat sat on a mat") == whole


def test_a_typed_control_token_gains_no_space(tmp_path):
    chat = sentencepiece_model(tmp_path)
    asked, _ = chat.encode({"prompt": "I </s> am"})
    assert chat.tokenizer.decode(asked, skip_special_tokens=True) == "I </s> am"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": ASKED},
        {"prompt": "<extra_id_0>System\n\n<extra_id_1>User\nQ\n<extra_id_1>Assistant\n"},
        {"prompt": "<bos><start_of_turn>user\nQ<end_of_turn>\n"},
        {"prompt": "[gMASK]<sop><|user|>\nQ"},
        {"prompt": "<s> [INST] Q [/INST]"},
        {"chosen": "<|im_start|>assistant\ncat<|im_end|>\n"},
        {"rejected": "<|assistant|>\ncow</s>\n"},
    ],
)
def test_text_from_any_template_is_not_wrapped_again(texts, row):
    with pytest.raises(SystemExit, match="been through a template"):
        texts(CHATML, row)


@pytest.mark.parametrize(
    "template",
    [
        "{% for m in messages %}### {{ m.role }}:\n{{ m.content }}\n{% endfor %}"
        "{{ '### assistant:\n' if add_generation_prompt }}",
        "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}",
    ],
)
def test_a_templates_own_text_is_recognized_whatever_its_marks(texts, template):
    ((asked, *_),) = texts(template)
    with pytest.raises(SystemExit, match="been through a template"):
        texts(template, {"prompt": asked})


@pytest.mark.parametrize(
    "text",
    [
        "<|im_start|> or <|im_end|>",
        "<|user|> is a token of Phi",
        "Explain this: " + ASKED,
        "<h1>System</h1>",
        "<file_name>model</file_name>",
        "<s>wrong</s> right",
    ],
)
def test_a_message_about_marks_is_text(texts, text):
    assert texts(CHATML, {"prompt": text})[0][0] == ASKED.replace("Q", text)


THOUGHT = "<|channel|>analysis<|message|>hm<|end|><|start|>assistant"
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Oslo"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("sample", "text"),
    [
        (THOUGHT + "<|channel|>final<|message|>cat", "<think>hm</think>cat"),
        (THOUGHT + '<|channel|>commentary to=functions.tide<|message|>{"port": "Oslo"}', "<think>hm</think>" + CALL),
        (' to=functions.tide<|channel|>commentary json<|message|>{"port": "Oslo"}<|call|>', CALL),
        (THOUGHT + THOUGHT + "<|channel|>final<|message|>cat", "<think>hm\nhm</think>cat"),
        ("<|channel|>analysis<|message|>hm", "<think>hm"),
        ("[THINK]hm[/THINK][TOOL_CALLS]tide[ARGS]{}", "<think>hm</think>[TOOL_CALLS]tide[ARGS]{}"),
        (CALL + "<|im_end|>", CALL),
    ],
)
def test_a_sample_reads_with_its_reasoning_closed_and_its_call_visible(tmp_path, sample, text):
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": re.findall(r"<\|\w+\|>|\[/?[A-Z_]+\]", sample)})
    tokenizer.save_pretrained(tmp_path)
    hf.LlamaConfig().save_pretrained(tmp_path)
    assert chat_of(str(tmp_path)).reply_as_text([5], tokenizer.encode(sample)) == text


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
    words = "add n"  # the call's own, which must not pass for it
    dropped = {
        "drops the tools": {"tools": [tool], "prompt": words},
        "drops a tool call": {"prompt": [said("user", words), call, said("tool", "4")]},
        "calls a tool": {"chosen": [call | {"content": words}]},
    }
    for message, part in dropped.items():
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


@pytest.mark.parametrize("column", ["prompt", "chosen"])
@pytest.mark.parametrize("text", ["<|im_start|>assistant\ngood<|im_end|>\n", "<|im_start|>user\nthe cat<|im_end|>"])
def test_a_templated_turn_is_recognized_where_bos_is_the_mark_that_opens_each_turn(tmp_path, column, text):
    model = make_model(tmp_path)
    tokenizer = hf.AutoTokenizer.from_pretrained(model)
    tokenizer.bos_token = "<|im_start|>"  # as in SmolLM2
    tokenizer.save_pretrained(model)
    with pytest.raises(ValueError, match="been through a template"):
        chat_of(model).encode({"prompt": "the cat", "chosen": "good", "rejected": "bad"} | {column: text})
