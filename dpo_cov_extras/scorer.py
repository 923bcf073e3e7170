"""What the add-on gives to eval_alpaca.py: more flags, and the trainers' file reader."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dpo_cov_extras import files, flags, shapes


@dataclass
class Args(flags.OnlineArgs, flags.ModelFlags):
    pass


class Reader:
    def rows(self, path: Path) -> Iterator[Any]:
        return files.read_file(path)

    def table(self, path: Path) -> Iterator[dict[str, Any]]:
        return ({key.strip().lower(): value for key, value in row.items()} for row in self.rows(path))

    def instruction(self, row: dict[str, Any]) -> str | None:
        """A row's prompt, in any shape that the trainers read. Here it must be one turn of the user's."""
        row = {key: value for key, value in row.items() if value not in (None, "", [])}
        prompt = shapes.standard_row(row)["prompt"]
        roles = [turn["role"] for turn in prompt]
        if roles not in ([], ["user"], ["user", "assistant"]):
            raise ValueError(f"an instruction is one turn of the user's, not {roles}")
        return prompt[0]["content"] if prompt else None
