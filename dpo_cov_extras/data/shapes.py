"""Other shapes of row, turned into TRL's: a prompt, a chosen and a rejected reply, and perhaps tools.

Every field that could be part of the prompt is used, or stays in the row, and is then named as unused.
"""

import ast
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dpo_cov_extras.data.files import MAX_ROW

Row = dict[str, Any]
Messages = list[dict[str, Any]]

QUESTION_PARTS = "instruction", "prompt", "question", "context", "input"  # joined in this order
REPLY_NAMES = {
    "chosen": ("chosen", "chosen_response", "preferred_output", "chosen_messages"),
    "rejected": ("rejected", "rejected_response", "non_preferred_output", "rejected_messages"),
}
ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "observation": "tool", "developer": "system"}
TIES = re.compile(r"(tie|draw|equal|same|both|neither|none)\b.*|0\.5")


class Skip(ValueError):
    """A row that is well formed and cannot be used. It is counted, where any other ValueError stops the run."""


@dataclass
class Example:
    prompt: Messages
    replies: Messages  # the chosen one first; fewer than two if the row lacks them
    tools: list[Row] | None
    unused: set[str]  # columns


def parse(columns: Row, renamed: Sequence[str] = ()) -> Example:
    """The turns that both sides of a row share, and the last turn of each. `renamed` is --columns."""
    row = {key.strip().lower(): value for key, value in columns.items() if value not in (None, "", [])}
    row = standard_row(row, renamed)
    chats = [row[side] for side in ("chosen", "rejected") if side in row]
    if any(chat[-1]["role"] != "assistant" for chat in chats):
        raise Skip("a chat does not end with the assistant")
    if any(chat[:-1] != chats[0][:-1] for chat in chats):
        raise Skip("the chats differ before the last turn")
    turns = chats[0] if chats else row["prompt"]
    if not any(turn["content"].strip() for turn in turns if turn["role"] == "user"):
        raise Skip("no prompt")
    prompt = turns[:-1] if turns[-1]["role"] == "assistant" else turns
    replies = [chat[-1] for chat in chats if chat[-1]["content"].strip() or "tool_calls" in chat[-1]]
    if sum(len(turn["content"]) for turn in prompt + replies) > MAX_ROW:
        raise ValueError(f"over {MAX_ROW:,} characters")
    return Example(prompt, replies, row.get("tools"), row.keys() - {"prompt", "chosen", "rejected", "tools"})


def standard_row(row: Row, columns: Sequence[str] = ()) -> Row:
    """`row` has lower-case keys and no empty values. The result's chats are whole, each ending in its reply."""
    row = rename(row, columns) if columns else dict(row)
    if isinstance(row.get("input"), dict) and "messages" in row["input"]:  # OpenAI's preference format
        request = row.pop("input")
        row |= {key: value for key, value in request.items() if value}
    if row.keys() & {"image", "images", "video", "videos", "audio", "audios"}:
        raise Skip("it holds more than text")
    sides = {}
    for side, names in REPLY_NAMES.items():
        if name := next((name for name in names if name in row), None):
            sides[side] = row.pop(name)

    has_chats = isinstance(sides.get("chosen"), list) and len(sides["chosen"]) > 1
    lead = as_messages(row.pop("system", None) or row.pop("system_prompt", []), "system") + take_history(row)
    question = take_question(row, use_messages=not has_chats)
    replies = {side: as_reply(value, has_prompt=bool(question)) for side, value in sides.items()}
    if question and question[-1]["role"] == "assistant" and all(len(turns) == 1 for turns in replies.values()):
        if "chosen" not in replies and "rejected" in replies:  # ms-swift: the chat ends in the chosen reply
            replies["chosen"] = [question.pop()]
        elif question[-1:] in replies.values():
            question.pop()

    prompt = [turn for turn in lead if turn not in question] + question
    row["prompt"] = prompt
    for side, turns in replies.items():
        asks_again = question and question[-1]["role"] == "user" and turns[0]["role"] in ("system", "user")
        if prompt and (asks_again or prompt[-1] in turns[:-1]):  # a whole chat, which is trusted over the prompt
            row[side] = [turn for turn in prompt[:-1] if turn not in turns] + turns
            if prompt[-1] not in turns:
                row["prompt (beside whole chats)"] = True
        else:
            row[side] = prompt + turns
    if tools := unpack(row.pop("tools", None) or []):
        if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
            raise ValueError(f"'tools' holds {str(tools)[:80]} in place of a list of schemas")
        row["tools"] = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return row


def rename(row: Row, columns: Sequence[str]) -> Row:
    """Apply --columns."""
    meanings = "prompt", "system", "history", "tools", "chosen", "rejected", "a", "b", "winner"
    names = {}
    for entry in (entry.strip() for text in columns for entry in text.split(",")):
        meaning, _, name = entry.lower().partition("=")
        if meaning not in meanings or not name:
            raise ValueError(f"--columns takes MEANING=COLUMN, where MEANING is one of {meanings}, not '{entry}'")
        names[meaning] = name
    if 0 < len(names.keys() & {"a", "b", "winner"}) < 3:
        raise ValueError("--columns needs all of a=, b= and winner=, or none of them")
    if "winner" in names:
        names["winner"], _, labels = names["winner"].partition(":")
        first_won = read_winner(row.get(names["winner"]), labels, names["a"], names["b"])
        names["chosen"], names["rejected"] = (names["a"], names["b"]) if first_won else (names["b"], names["a"])
    renamed = {key: value for key, value in row.items() if key not in names.values() and key not in names}
    renamed |= {f"{key} (replaced)": True for key in names if key in row and key not in names.values()}
    kept = {meaning: name for meaning, name in names.items() if meaning not in ("a", "b", "winner")}
    return renamed | {meaning: row[name] for meaning, name in kept.items() if name in row}


def read_winner(value: Any, labels: str, a: str, b: str) -> bool:
    """Whether the label names column a. A number counts only if the columns' names end in it: 1 means either."""
    if value is None:
        raise Skip("no winner is given")
    label = str(value).strip().lower().removesuffix(".0")
    if labels:
        meanings = dict(zip(labels.split("/"), (True, False)))
    else:
        meanings = {"a": True, "b": False, last_word(a): True, last_word(b): False} | {a: True, b: False}
        label = label if label in meanings or TIES.fullmatch(label) else last_word(label)
    if label in meanings:
        return meanings[label]
    if TIES.fullmatch(label) or label in labels.split("/"):
        raise Skip("a tie")
    raise ValueError(f"the winner '{value}' is neither {a} nor {b}; list the labels, as in winner=COLUMN:A/B/TIE")


def last_word(name: str) -> str:
    return (re.findall(r"[a-z]+|-?\d+", name) or [name])[-1]


def unpack(value: Any) -> Any:
    """Text that is a list written out, as JSON or by Python, becomes that list. Anything else is left."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for parse in json.loads, ast.literal_eval:
            try:
                return parse(value.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"role", "from"})


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def as_chat_or_text(value: Any) -> Any:
    """A table keeps a chat as text. Text that only resembles one, such as a reply in JSON, stays text."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]""", value):
        found = unpack(value)
        if is_chat(found):
            return found
        if found is value and re.search(r"""['"](role|from)['"]\s*:""", value):
            raise ValueError("a chat was flattened into text that cannot be read back; save chats as JSONL or Parquet")
    return value


def take_history(row: Row) -> Messages:
    history = unpack(row.pop("history", []))
    if history == [] or is_chat(history):
        return as_messages(history, "user")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError(f"'history' holds {str(history)[:80]} in place of turns or [question, answer] pairs")
    return [as_turn(text, role) for pair in history for text, role in zip(pair, ("user", "assistant"))]


def take_question(row: Row, use_messages: bool) -> Messages:
    for name in "conversations", *QUESTION_PARTS, *(["messages"] if use_messages else []):
        if is_chat(chat := as_chat_or_text(row.get(name))):
            del row[name]
            turns = as_messages(chat, "user")
            if name == "context" and turns and turns[-1]["role"] != "user":  # earlier turns, then a question
                return turns + take_question(row, use_messages)
            return turns
    if isinstance(row.get("turns"), list) and row.keys().isdisjoint(QUESTION_PARTS):  # MT-Bench
        first, *later = row.pop("turns")
        row |= {"turns (after the first)": later} if later else {}
        return [as_turn(first, "user")]
    parts: list[str] = []
    for name in (name for name in QUESTION_PARTS if name in row):
        value = row.pop(name)
        is_passages = name == "context" and isinstance(value, list)
        parts += map(as_text, value) if is_passages else [as_text(value, f"'{name}'")]
    text = "\n\n".join(dict.fromkeys(parts))
    if re.match(r"\s*Human:.*\n\nAssistant: ?$", text, re.DOTALL):
        return split_transcript(text)[:-1]
    return [as_turn(text, "user")] if text else []


def as_reply(value: Any, has_prompt: bool) -> Messages:
    value = as_chat_or_text(value)
    if isinstance(value, str) and re.match(r"\n\nHuman:" if has_prompt else r"\s*Human:", value):
        return split_transcript(value)
    if isinstance(value, list) and len(value) > 1 and all(isinstance(item, str) for item in value):
        raise ValueError(f"a side holds a list of {len(value)} texts; give each pair of replies a row of its own")
    return as_messages(value, "assistant") or [as_turn("", "assistant")]


def split_transcript(text: str) -> Messages:
    parts = re.split(r"\n\n(Human|Assistant): ?", "\n\n" + text.lstrip())
    return [as_turn({"role": role, "content": said}, "user") for role, said in zip(parts[1::2], parts[2::2])]


def as_messages(value: Any, role: str) -> Messages:
    """A list of turns, one turn, or bare text said by `role`."""
    turns = [as_turn(turn, role) for turn in (value if isinstance(value, list) else [value])]
    return [turn for turn in turns if turn["role"] != "system" or turn["content"].strip()]


def as_turn(value: Any, role: str) -> dict[str, Any]:
    """A turn in OpenAI's or ShareGPT's form, or bare text, in the form that chat templates expect."""
    if not is_turn(value):
        return {"role": role, "content": as_text(value)}
    role = str(value.get("role") or value.get("from")).lower()
    turn: dict[str, Any] = {"role": ROLES.get(role, role), "content": as_text(value.get("content", value.get("value")))}
    calls = value.get("tool_calls") or value.get("function_call")
    if role == "function_call":  # ShareGPT writes the call as the turn's text
        turn, calls = {"role": "assistant", "content": ""}, turn["content"]
    if turn["role"] not in ("system", "user", "assistant", "tool"):
        raise Skip(f"the role '{role}' is not known")
    if calls:
        calls = parse_json(calls)
        turn["tool_calls"] = [as_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if reasoning := value.get("reasoning_content") or value.get("thinking") or value.get("reasoning"):
        turn["reasoning_content"] = turn["thinking"] = as_text(reasoning)  # templates differ in the name they read
    return turn | {key: value[key] for key in ("name", "tool_call_id") if role == "tool" and value.get(key)}


def as_call(call: Any) -> dict[str, Any]:
    """Templates take a call's arguments as an object; OpenAI writes them as JSON text."""
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Skip("a tool call has no name")
    function = {"name": function["name"], "arguments": parse_json(function.get("arguments") or {})}
    return {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})


def parse_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        raise Skip("a tool call is not JSON") from None


def as_text(value: Any, what: str = "a message") -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value):
        if any(part["type"] != "text" for part in value):
            raise Skip("it holds more than text")
        return "".join(as_text(part.get("text", part.get("value"))) for part in value)
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        raise ValueError(f"{what} holds a list of {len(value)} texts; if the file is saved by column, save it by row")
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{what} holds {str(value)[:80]} in place of text")
    return "" if value is None else str(value)
