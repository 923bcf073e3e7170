"""More files, shapes and templates for a script's Data, and held-out pairs from another source."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from dpo_cov_extras import Extension, Messages, Skip, advice, fail, files, say, shapes, templates

TEMPLATED = re.compile(
    r"\s*(<s>|<bos>)?(<\|(im_start|begin_of_text|start_header_id|system|user)\|>|\[INST\]|<start_of_turn>)"
)


class Data(Extension):
    def __init__(self, args: Any, chat: Any) -> None:
        super().__init__(args, chat)
        self.count, self.first_row, self.tools = 0, dict[str, Any](), None
        self.digest = hashlib.sha256()  # of the rows' text, as format 1 recorded it

    def rows(self, name: str) -> Iterator[Any]:
        return files.read_rows(name, self.args.split, self.args.dataset_config)

    def example(self, number: int, columns: dict[str, Any]) -> Any:
        self.count, self.first_row = number + 1, self.first_row or columns
        return super().example(number, columns)

    def standard(self, row: dict[str, Any]) -> dict[str, Any]:
        row = shapes.standard_row(row, self.args.columns)
        self.tools = row.pop("tools", None)  # for render, which is next
        return row

    def render(self, prompt: Messages, replies: Messages) -> tuple[str, list[str]]:
        chat, row = self.chat, self.count - 1
        turns = [f"{turn['role']}\0{turn['content']}" for turn in prompt]
        content = "\0".join([*turns, "", *(reply["content"] for reply in replies)])
        if len(content) > files.MAX_ROW:
            raise ValueError(f"over {files.MAX_ROW:,} characters")
        if is_broken(content):
            raise Skip("broken Unicode")
        self.digest.update(f"{row} {content}".encode())
        if chat.tokenizer.chat_template and any(TEMPLATED.match(turn["content"]) for turn in prompt):
            raise Skip("the template would wrap text that has been through a template; give raw messages")
        text = chat.render(prompt, tools=self.tools)
        templates.check_prompt(text.replace(chat.BREAK, ""), prompt, self.tools)
        written = [templates.reply_text(chat, reply) for reply in replies]
        if is_broken(text + "".join(written)):
            raise Skip("broken Unicode")
        if text.rstrip().endswith("<think>") and not all("</think>" in reply for reply in written):
            self.notes["answer inside the <think> that the prompt opens; --thinking off closes it first"].append(row)
        return text, written

    def hold_out(self, pairs: list[Any]) -> list[Any]:
        args = self.args
        if not (args.eval_dataset or args.eval_split):
            return super().hold_out(pairs)
        if not args.eval_dataset and (args.dataset == "demo" or Path(args.dataset).is_file()):
            fail(f"{args.dataset} has no splits: name the held-out file with --eval-dataset")
        source = {"dataset": args.eval_dataset or args.dataset, "split": args.eval_split or args.split}
        other, trained, held = type(self)(replace(args, **source), self.chat), {pair.group for pair in pairs}, []
        for pair in other.tokenize(other.read()):
            pair.source = "eval"
            if pair.group in trained:
                other.notes["skipped, the prompt is also in the training data"].append(pair.row)
            else:
                held.append(pair)
        other.report(len(held), "held-out pairs")
        return held

    def divide(self, examples: Any) -> None:
        super().divide(examples)
        if not hasattr(self.args, "iterations"):  # online, the replies are yet to be drawn
            lengths = [len(p.prompt) + max(len(p.chosen), len(p.rejected)) for p in self.train + self.held_out]
            self.chat.longest = max(lengths, default=self.limit)  # what the policy plans its memory for

    def report(self, usable: int, what: str) -> None:
        super().report(usable, what)
        if 2 * sum(len(rows) for note, rows in self.notes.items() if "the template" in note) > self.count:
            fail(f"{self.args.dataset}: {self.advice()}")
        for pair in self.train[:1] if hasattr(self, "train") else ():
            for name in "prompt", "chosen", "rejected":
                ids = getattr(pair, name)
                say(
                    f"  row {pair.row}, {name} ({len(ids)} tokens) ends {self.chat.tokenizer.decode(list(ids[-24:]))!r}"
                )

    def advice(self) -> str:
        return advice.explain(self.notes, self.count, self.first_row)


def is_broken(text: str) -> bool:
    return not text.isascii() and re.search("[\ud800-\udfff]", text) is not None
