"""A row of any shape, as a prompt and two replies. What is read is popped, so the rest can be named as unused."""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import reduce
from itertools import takewhile
from typing import Any, NamedTuple

from dpo_cov_extras.data.files import MAX_ROW

Row = dict[str, Any]
Messages = list[dict[str, Any]]

QUESTION_PARTS = "instruction", "prompt", "question", "context", "input"  # joined in this order
CHOSEN = "chosen", "chosen_response", "preferred_output", "chosen_messages"
REJECTED = "rejected", "rejected_response", "non_preferred_output", "rejected_messages"
ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user", "prompter": "user"}
ROLES |= dict.fromkeys(("assistant", "gpt", "model", "bot", "chatbot", "ai", "tool_call", "function_call"), "assistant")
ROLES |= dict.fromkeys(("tool", "observation", "function", "ipython", "tool_response", "function_response"), "tool")
TIES = re.compile(r"(tie|draw|equal|same|both|neither|none)\b.*|0\.5")


class Skip(ValueError):
    """A row that is well formed and cannot be used. It is counted, where any other ValueError stops the run."""


class Example(NamedTuple):
    prompt: Messages
    replies: Messages  # the chosen one first; fewer than two if the row lacks them
    tools: list[Row] | None
    unused: set[str]  # columns


def parse(columns: Row, renamed: Sequence[str] = ()) -> Example:
    """The turns that both sides of a row share, and the last turn of each. `renamed` is --columns."""
    row = {key.strip().lower(): value for key, value in columns.items() if value not in (None, "", [])}
    row = rename(row, renamed) if renamed else row
    if isinstance(row.get("input"), dict) and "messages" in row["input"]:  # OpenAI's preference format
        row |= {key: value for key, value in row.pop("input").items() if value}
    if row.keys() & {"image", "images", "video", "videos", "audio", "audios"}:
        raise Skip("it holds more than text")
    found = {names[0]: [name for name in names if name in row] for names in (CHOSEN, REJECTED)}
    values = {side: row.pop(names[0]) for side, names in found.items() if names}
    lead = [as_messages(row.pop("system", None) or row.pop("system_prompt", []), "system"), take_history(row)]
    has_chats = isinstance(values.get("chosen"), list) and len(values["chosen"]) > 1
    source, question = take_question(row, use_messages=not has_chats)
    sides = [as_reply(value, has_prompt=bool(question)) for value in values.values()]

    if question and (last := question[-1])["role"] == "assistant":
        if list(values) == ["rejected"]:  # ms-swift: the chat ends in the chosen reply
            sides.insert(0, [question.pop()])
        elif question in sides or [last] in sides or is_blank(last):
            question.pop()
        elif not sides and source in ("messages", "conversations"):  # data for fine-tuning, used for its prompts
            row[f"{source} (its last reply)"] = question.pop()
    prompt, *others = [merge(row, [*lead, question, side[:-1]], source) for side in sides or [[]]]
    if any(side[-1]["role"] != "assistant" for side in sides):
        raise Skip("a chat does not end with the assistant")
    if any(other != prompt for other in others):
        raise Skip("the chats differ before the last turn")
    if all(is_blank(turn) for turn in prompt if turn["role"] == "user"):
        raise Skip("no prompt")
    if prompt[-1]["role"] == "assistant" and all(len(side) == 1 for side in sides):
        raise Skip("the prompt ends in a reply or a prefill")
    replies = [side[-1] for side in sides if not is_blank(side[-1])]
    if sum(len(turn["content"]) for turn in prompt + replies) > MAX_ROW:
        raise ValueError(f"over {MAX_ROW:,} characters")
    tools = unpack(row.pop("tools", None) or [])
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ValueError(f"'tools' holds {str(tools)[:80]} in place of a list of schemas")
    tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return Example(prompt, replies, tools or None, set(row))


def merge(row: Row, parts: list[Messages], source: str) -> Messages:
    """One prompt from the system column, the history, the question, and a side's own turns before its reply."""
    systems = [list(takewhile(lambda turn: turn["role"] == "system", part)) for part in parts]
    lead, history, question, own = (part[len(system) :] for part, system in zip(parts, systems))
    chat = join(question, own)
    if question and own and question[-1]["role"] == "user" and chat == question + own:
        is_greeted = source == "text" and question[0] in own  # a whole chat in which the assistant speaks first
        if own[0]["role"] == "user" or is_greeted:
            row["prompt (beside whole chats)"], chat = True, own
    if len(whole := join(history, chat)) < len(history + chat):
        row["history (where the chat repeats it)"] = True
    return reduce(join, systems) + lead + whole


def join(first: Messages, second: Messages) -> Messages:
    """`second` may begin by repeating all of `first`, or the end of it if one role would else speak twice running."""
    for n in range(min(len(first), len(second)), 0, -1):
        if (n == len(first) or first[-1]["role"] == second[0]["role"]) and first[-n:] == second[:n]:
            return first + second[n:]
    return first + second


def rename(row: Row, columns: Sequence[str]) -> Row:
    """Apply --columns."""
    meanings = "prompt", "messages", "system", "history", "tools", "chosen", "rejected", "a", "b", "winner"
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
    return renamed | {key: row[name] for key, name in names.items() if name in row and key not in ("a", "b", "winner")}


def read_winner(value: Any, labels: str, a: str, b: str) -> bool:
    """Whether the label names column a. A number counts only if the columns' names end in it: 1 means either."""
    if value is None:
        raise Skip("no winner is given")
    label = str(value).strip().lower().removesuffix(".0")
    if labels:
        meanings = dict(zip(labels.split("/"), (True, False)))
    else:
        end_a, end_b, end = ((re.findall(r"[a-z]+|-?\d+", name) or [name])[-1] for name in (a, b, label))
        meanings = {"a": True, "b": False, end_a: True, end_b: False} | {a: True, b: False}
        label = label if label in meanings or TIES.fullmatch(label) else end
    if label in meanings:
        return meanings[label]
    if TIES.fullmatch(label) or label in labels.split("/"):
        raise Skip("a tie")
    raise ValueError(f"the winner '{value}' is neither {a} nor {b}; list the labels, as in winner=COLUMN:A/B/TIE")


def unpack(value: Any) -> Any:
    """Text that is a list written out, as JSON or by Python, becomes that list. Anything else is left."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        for read in json.loads, ast.literal_eval:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return read(value.strip())
    return value


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and bool(value.keys() & {"role", "from"})


def is_blank(turn: Row) -> bool:
    return not turn["content"].strip() and "tool_calls" not in turn


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_turn, value))


def as_chat_or_text(value: Any) -> Any:
    """A table keeps a chat as text. Text that only resembles one, such as a reply in JSON, stays text."""
    if isinstance(value, str) and re.match(r"""\s*\[\s*\{\s*['"](role|content|from|value)['"]""", value):
        if is_chat(found := unpack(value)):
            return found
        if found is value and re.search(r"""['"](role|from)['"]\s*:""", value):
            raise ValueError("a chat was flattened into text that cannot be read back; save chats as JSONL or Parquet")
    return value


def take_history(row: Row) -> Messages:
    if is_chat(history := unpack(row.pop("history", []))):
        return as_messages(history, "user")
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ValueError(f"'history' holds {str(history)[:80]} in place of turns or [question, answer] pairs")
    return [as_turn(text, role) for pair in history for text, role in zip(pair, ("user", "assistant"))]


def take_question(row: Row, use_messages: bool) -> tuple[str, Messages]:
    """The column that held the question as a chat, or else 'text', and its turns."""
    for name in "conversations", *QUESTION_PARTS, *(["messages"] if use_messages else []):
        if is_chat(chat := as_chat_or_text(row.get(name))):
            del row[name]
            turns = as_messages(chat, "user")
            goes_on = name == "context" and turns and turns[-1]["role"] != "user"  # earlier turns, then a question
            return name, turns + (take_question(row, use_messages)[1] if goes_on else [])
    if isinstance(row.get("turns"), list) and row.keys().isdisjoint(QUESTION_PARTS):  # MT-Bench
        first, *later = row.pop("turns")
        row |= {"turns (after the first)": later} if later else {}
        return "text", [as_turn(first, "user")]
    parts: list[str] = []
    for name in QUESTION_PARTS:
        if name in row and row[name] not in parts:  # a copy of an earlier column stays unused
            is_passages = name == "context" and isinstance(row[name], list)
            parts += map(as_text, row.pop(name)) if is_passages else [as_text(row.pop(name), f"'{name}'")]
    text = "\n\n".join(parts)
    if re.match(r"\s*Human:.*\n\nAssistant: ?$|\n\nHuman:.*\n\nAssistant:", text, re.DOTALL):
        return "prompt", split_transcript(text)
    return "text", [as_turn(text, "user")] if text else []


def as_reply(value: Any, has_prompt: bool) -> Messages:
    value = as_chat_or_text(value)
    if isinstance(value, str) and re.match(r"\n\nHuman:" if has_prompt else r"\s*Human:", value):
        return split_transcript(value)
    if isinstance(value, list) and len(value) > 1 and not any(map(is_turn, value)):
        raise ValueError(f"a side holds a list of {len(value)} texts; give each pair of replies a row of its own")
    return as_messages(value, "assistant") or [as_turn("", "assistant")]


def split_transcript(text: str) -> Messages:
    parts = re.split(r"\n\n(Human|Assistant): ?", "\n\n" + text.lstrip())
    return [as_turn(said, ROLES[role.lower()]) for role, said in zip(parts[1::2], parts[2::2])]


def as_messages(value: Any, role: str) -> Messages:
    """A list of turns, one turn, or bare text said by `role`."""
    turns: Messages = []
    for item in value if isinstance(value, list) else [value]:
        turn = as_turn(item, role)
        if turns and turns[-1]["role"] == "assistant" and is_turn(item) and item.get("role") == "tool_call":
            turns[-1].setdefault("tool_calls", []).extend(turn["tool_calls"])  # ms-swift gives each call a turn
        elif turn["role"] != "system" or not is_blank(turn):
            turns.append(turn)
    return turns


def as_turn(value: Any, role: str) -> Row:
    """A turn in OpenAI's or ShareGPT's form, or bare text, in the form that chat templates expect."""
    if not is_turn(value):
        return {"role": role, "content": as_text(value)}
    role = str(value.get("role") or value.get("from")).strip().lower()
    if role not in ROLES:
        raise Skip(f"the role '{role}' is none of system, user, assistant and tool")
    content = next((value[key] for key in ("content", "value", "text", "parts") if key in value), None)
    is_call = role.endswith("_call")  # ShareGPT and ms-swift write a call as the turn's text
    turn: Row = {"role": ROLES[role], "content": "" if is_call else as_text(content)}
    if (calls := unpack(content if is_call else value.get("tool_calls") or value.get("function_call"))) or is_call:
        turn["tool_calls"] = list(map(as_call, calls if isinstance(calls, list) else [calls]))
    if reasoning := value.get("reasoning_content") or value.get("thinking") or value.get("reasoning"):
        turn["reasoning_content"] = turn["thinking"] = as_text(reasoning)  # templates differ in the name they read
    return turn | {key: value[key] for key in ("name", "tool_call_id") if turn["role"] == "tool" and value.get(key)}


def as_call(call: Any) -> Row:
    """Templates take a call and its arguments as objects; files may hold either as JSON text."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        call = json.loads(call) if isinstance(call, str) else call
        name, arguments = (function := call.get("function", call))["name"].strip(), function.get("arguments") or {}
        function = {"name": name, "arguments": json.loads(arguments) if isinstance(arguments, str) else arguments}
        return {"type": "function", "function": function} | ({"id": call["id"]} if call.get("id") else {})
    raise Skip("a tool call is not JSON with a name and arguments")


def as_text(value: Any, what: str = "a message") -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and part.keys() & {"type", "text"} for part in value):
        if any(part.get("type", "text") != "text" for part in value):
            raise Skip("it holds more than text")
        return "".join(as_text(part.get("text", part.get("value"))) for part in value)
    if isinstance(value, list | dict | bytes):
        raise ValueError(f"{what} holds {str(value)[:80]} in place of text; if saved by column, save it by row")
    return "" if value is None else str(value)
