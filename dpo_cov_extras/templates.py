"""Chat templates that need more than the plain rule: tools, reasoning, and turns that move.

The rule stands: the prompt is the generation prompt, and the reply is all of the reply and one terminator.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dpo_cov_extras import Messages, Skip

QUESTION = {"role": "user", "content": "(question)"}
SWITCH = re.compile(r"^\{%- set enable_thinking = \w+ %\}\{%- set thinking = \w+ %\}")
CLOSING = "{{ '\\n</think>\\n\\n' if add_generation_prompt }}"


def choose(chat: Any, file: Path | None, thinking: str) -> None:
    """Write --chat-template and --thinking into the tokenizer's template, so the saved model is asked as it learned."""
    tokenizer = chat.tokenizer
    if chat.template_file and chat.template_file.endswith("tekken.json"):  # Mistral's own format
        from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

        converted = convert_tekken_tokenizer(chat.template_file)
        tokenizer.add_special_tokens({name: getattr(converted, name) for name in ("bos_token", "eos_token")})
        tokenizer.chat_template = converted.chat_template
        if not (tokenizer.chat_template or file):
            raise ValueError("it is made from tekken.json by mistral-common: pip install mistral-common")
    elif chat.template_file:  # a multimodal model keeps it for its processor
        tokenizer.chat_template = json.loads(Path(chat.template_file).read_bytes())["chat_template"]
    if file:
        tokenizer.chat_template = file.read_text("utf-8-sig")
    if thinking == "auto":
        return
    template = tokenizer.get_chat_template() if tokenizer.chat_template else ""
    if "think" not in template:
        raise ValueError("--thinking has nothing to switch in it")
    template = SWITCH.sub("", template).removesuffix(CLOSING)  # a saved model may have been switched before

    def switched(on: bool) -> str:
        return "".join(f"{{%- set {name} = {on} %}}" for name in ("enable_thinking", "thinking")) + template

    tokenizer.chat_template = switched(True)
    if thinking == "off":
        reasoning_prompt, tokenizer.chat_template = chat.render([QUESTION]), switched(False)
        prompt = chat.render([QUESTION])
        if prompt.rstrip().endswith("<think>"):  # it has no switch: close what it opens
            tokenizer.chat_template = switched(False).removesuffix("\n") + CLOSING
        elif prompt == reasoning_prompt and not prompt.rstrip().endswith("</think>"):
            raise ValueError("--thinking has nothing to switch in it")


def shows(text: str, part: str) -> bool:
    """Whether a template's text holds `part`, give or take white space and JSON's escapes."""
    if part.strip() in text:
        return True
    squeezed = "".join(text.split())
    forms = part, json.dumps(part, ensure_ascii=False)[1:-1], json.dumps(part)[1:-1]
    return any("".join(form.split()) in squeezed for form in forms)


def call_parts(turn: dict[str, Any]) -> Iterator[str]:
    for call in turn.get("tool_calls", []):
        arguments = call["function"]["arguments"]
        yield call["function"]["name"]
        if isinstance(arguments, dict):
            yield from arguments
            yield from (value for value in arguments.values() if isinstance(value, str))


def check_prompt(text: str, prompt: Messages, tools: Any) -> None:
    """Skip a row whose generation prompt lacks any of it. Inference drops earlier reasoning too, so that may go."""
    parts = [("the tools", str(tool["function"].get("name", ""))) for tool in tools or []]
    for turn in prompt:
        content = turn["content"].rpartition("</think>")[2] if turn["role"] == "assistant" else turn["content"]
        content = re.sub(r"/(no_)?think\b", "", content) if content not in text else content  # a switch, for some
        parts += [(f"a turn of the {turn['role']}", content), *(("a tool call", part) for part in call_parts(turn))]
    for what, part in parts:
        if not shows(text, part):
            raise Skip(f"the template drops {what}")


def reply_text(chat: Any, reply: dict[str, Any]) -> str:
    """A reply as the model would write it after the generation prompt, with its terminator.

    It is rendered after a stand-in question, since some templates move earlier turns once a reply follows them.
    """
    tail, terminator = chat.ending
    reply = reply | {"content": reply["content"].removesuffix(terminator).removesuffix(chat.tokenizer.eos_token or "")}
    opening, whole = chat.opening, chat.render([QUESTION, reply], ask=False)
    is_open, is_closed = (opening.rstrip().endswith(tag) for tag in ("<think>", "</think>"))
    content, reasoning = reply["content"], reply.get("reasoning_content", "")
    if "</think>" in content and not reasoning:
        reasoning = content.partition("</think>")[0].strip().removeprefix("<think>")
    if is_closed and reasoning.strip():
        raise Skip("the template turns reasoning off, and a reply reasons: pass --thinking on")

    def is_whole(text: str) -> bool:
        text, tags = text.replace(chat.BREAK, ""), content.count("</think>")
        parts = [*re.split("</?think>", content), reasoning, *call_parts(reply)]
        has_its_tags = is_closed or tags <= text.count("</think>") <= max(tags, 1)
        return has_its_tags and all(shows(text, part) for part in parts)

    # The template's own version begins where it parts from the generation prompt, but never inside a tag.
    shared = re.sub(r"<[^>]*$", "", os.path.commonprefix([opening, whole]))  # noqa: RUF071
    text = whole[len(shared) :]
    if is_closed and "</think>" in text:
        text = text.rpartition("</think>")[2].lstrip("\n")
    if QUESTION["content"] in shared and is_whole(text):
        if text.endswith(tail):
            return text.removesuffix(tail) + terminator
        ends = [token.end() for token in chat.control.finditer(text)]  # a tool call may have an end of its own
        return text.rstrip() if ends and not text[ends[-1] :].strip() else text + terminator

    # The template strips reasoning from a finished chat, though the model writes it. So write the reply out.
    if "tool_calls" in reply:
        raise Skip("the template drops a part of a reply that calls a tool")
    if "reasoning_content" in reply:
        if "</think>" not in str(chat.tokenizer.chat_template):
            raise Skip("the template has no place for a reply's reasoning")
        content = f"<think>\n{reasoning.strip()}\n</think>\n\n{content}"
    elif not reasoning and not is_whole(whole) and "</think>" not in content:
        raise Skip("the template drops a part of a reply")
    if is_open:
        content = content.lstrip().removeprefix("<think>").lstrip("\n")
    return str(chat.defuse(content) + terminator)
