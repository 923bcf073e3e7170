"""A row's token ids. Training sees what inference sees: the generation prompt, all of the reply, one terminator."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from dpo_cov_extras.console import say
from dpo_cov_extras.data import shapes
from dpo_cov_extras.data.shapes import Example, Messages, Skip
from dpo_cov_extras.data.templates import BREAK, QUESTION, Template
from dpo_cov_extras.flags import TrainerFlags

TEMPLATED = re.compile(
    r"\s*(<s>|<bos>)?(<\|(im_start|begin_of_text|start_header_id|system|user)\|>|\[INST\]|<start_of_turn>)"
)


class Chat(Template):
    def __init__(self, args: TrainerFlags) -> None:
        super().__init__(args.model, args)
        self.columns, self.has_warned = args.columns, False

    def parse(self, row: dict[str, Any]) -> Example:
        return shapes.parse(row, self.columns)

    def encode(self, row: dict[str, Any]) -> tuple[list[int], list[list[int]]]:
        """The ids of the prompt, and of each reply that the row has. The template is checked, not trusted."""
        example = self.parse(row)
        if self.tokenizer.chat_template and any(TEMPLATED.match(turn["content"]) for turn in example.prompt):
            raise Skip("the template would wrap text that has been through a template; give raw messages")
        text = self.render(example.prompt, tools=example.tools)
        check_prompt(text.replace(BREAK, ""), example.prompt, example.tools)
        written = [reply_text(self, reply) for reply in example.replies]
        if any(not part.isascii() and re.search("[\ud800-\udfff]", part) for part in (text, *written)):
            raise Skip("broken Unicode")
        if not self.has_warned and text.rstrip().endswith("<think>") and not all("</think>" in r for r in written):
            self.has_warned = True
            say("Some replies answer inside the <think> that the prompt opens; --thinking off closes it first")
        return self.tokenize(text), [self.reply_ids(text, reply) for reply in written]

    def reply_ids(self, prompt: str, reply: str) -> list[int]:
        start, ids = self.tokenize(prompt[-32:]), self.tokenize(prompt[-32:] + reply)
        if ids[: len(start)] != start:  # a token merged across the seam; with a noncharacter, none can
            start, ids = self.tokenize("\ufdd1"), self.tokenize("\ufdd1" + reply)
        return ids[len(start) :]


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


def reply_text(chat: Template, reply: dict[str, Any]) -> str:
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
        text, tags = text.replace(BREAK, ""), content.count("</think>")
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
