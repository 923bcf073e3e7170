"""Rows from files, dataset folders and the hub. Text is never given a type, and no file is held whole."""

import csv
import gzip
import json
import re
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

MAX_ROW = 2_000_000  # characters of content; shapes.py checks that, and here the raw text is bounded
TEXT_FILE = re.compile(r"\.(jsonl?|csv|tsv|txt)(\.gz)?$", re.IGNORECASE)


def read_rows(name: str, split: str = "train", config: str | None = None) -> Iterator[Any]:
    """The rows of a file, a dataset folder or a hub dataset. A bare string stands for a prompt."""
    path = Path(name)
    is_named_as_file = TEXT_FILE.search(name) or path.suffix.lower() == ".parquet"
    if path.is_file() or (is_named_as_file and not path.is_dir()):
        yield from read_file(path)
        return
    try:
        rows = open_dataset(name, split, config)
    except Exception as error:  # datasets has many ways to say that a name, a config or a split is wrong
        message = re.sub(r"Example of usage:.*", "Pass it as --dataset-config.", str(error), flags=re.DOTALL)
        raise ValueError(message) from None
    yield from rows


def open_dataset(name: str, split: str, config: str | None) -> Iterable[Any]:
    import datasets

    if Path(name, "state.json").exists() or Path(name, "dataset_dict.json").exists():  # from save_to_disk
        saved = datasets.load_from_disk(name)
        splits = saved if isinstance(saved, dict) else {"train": saved}
        if split not in splits:
            raise ValueError(f"it has no split '{split}', only {list(splits)}")
        return map(without_nulls, splits[split])
    builder = datasets.load_dataset_builder(name, config)
    files = list((builder.config.data_files or {}).get(split, []))
    if builder.name in ("csv", "json", "text") and files and all(map(TEXT_FILE.search, files)):
        paths = datasets.DownloadManager().download(files)  # read here, since datasets would turn 007 into 7.0
        return chain.from_iterable(read_file(Path(path)) for path in paths)
    return map(without_nulls, datasets.load_dataset(name, config, split=split))


def without_nulls(value: Any) -> Any:
    """Arrow gives each object the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def read_file(path: Path) -> Iterator[Any]:
    if path.suffix.lower() == ".parquet":
        import pyarrow.parquet

        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(64):
            yield from map(without_nulls, batch.to_pylist())
        return
    match = TEXT_FILE.search(path.name)
    if not match:
        raise ValueError("a file's name must end in .json, .jsonl, .csv, .tsv or .txt (each may add .gz), or .parquet")
    kind = match[1].lower()
    with (gzip.open if match[2] else open)(path, "rt", encoding="utf-8-sig") as file:
        try:
            if kind == "txt":
                yield from (line.rstrip("\n") for line in bounded_lines(file) if line.strip())
            else:
                yield from read_table(bounded_lines(file)) if kind in ("csv", "tsv") else read_json(file)
        except UnicodeDecodeError:
            raise ValueError("this is not UTF-8 text; save it as UTF-8") from None
        except (EOFError, zlib.error) as error:
            raise ValueError(f"the archive is damaged: {error}") from None


def bounded_lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(partial(file.readline, 2 * MAX_ROW), ""), 1):
        if len(line) == 2 * MAX_ROW:
            raise ValueError(f"line {number}: over {MAX_ROW:,} characters")
        yield line


class Number(float):
    """A JSON number that remembers its spelling, so that a reply of 1.50 stays '1.50'."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return str(self.text)


def as_json(value: Any) -> str:
    """A row as JSON that reads back the same: each Number keeps its spelling, and what JSON lacks becomes text."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(str(key))}: {as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(as_json, value)) + "]"
    return str(value) if isinstance(value, Number) else json.dumps(value, default=str)


def read_json(file: TextIO) -> Iterator[Any]:
    """Values one after another, in one list, or in a list that one key wraps, as in {"data": [...]}."""
    decoder = json.JSONDecoder(parse_float=Number, parse_constant=lambda _: None)
    text, line = file.read(MAX_ROW), 1  # a window of the file, and the line at which it begins
    start = re.match(r'\s*(\{\s*"(data|rows|items|examples|train)"\s*:\s*)?\[', text)
    at, awaited = (start.end(), "]}" if start[1] else "]") if start else (0, "")
    next_mark = re.compile(r"[^\s,]").search
    while True:
        at = mark.start() if (mark := next_mark(text, at)) else len(text)
        if awaited and text.startswith(awaited[0], at):
            at, awaited = at + 1, awaited[1:]
            continue
        try:
            value, at = decoder.raw_decode(text, at)
        except RecursionError:
            raise ValueError("its JSON is nested too deeply") from None
        except json.JSONDecodeError as error:
            # The window may end inside the row. Escapes and repeated chats make JSON longer than its content.
            is_too_long = len(text) - at > 12 * MAX_ROW
            more = "" if is_too_long else file.read(MAX_ROW)
            if not more and at == len(text) and not awaited:
                return
            if not more:
                ran_out = is_too_long and ("Unterminated" in error.msg or error.pos > len(text) - 16)
                cause = f"over {MAX_ROW:,} characters" if ran_out else f"{error.msg}; expected JSON objects"
                raise ValueError(f"line {line + error.lineno - 1}: {cause}") from None
            text, at, line = text[at:] + more, 0, line + text.count("\n", 0, at)
            continue
        if not isinstance(value, dict | str):
            line += text.count("\n", 0, at)
            raise ValueError(f"line {line}: found {str(value)[:80]} in place of an object")
        yield value


def read_table(lines: Iterator[str]) -> Iterator[dict[str, str]]:
    """A header, whose commas, semicolons or tabs set the delimiter, and then rows."""
    csv.field_size_limit(MAX_ROW)
    first = next((line for line in lines if not re.fullmatch(r"[\s,;]*|sep=.\n", line)), "")
    delimiter = max(",;\t", key=first.count)
    raw: list[str] = []  # the lines of the row in hand

    def remembered() -> Iterator[str]:
        for line in chain([first], lines):
            raw.append(line)
            yield line

    is_spaced = f"{delimiter} " in first  # typed by hand, as "prompt, chosen, rejected"
    reader, number = csv.reader(remembered(), delimiter=delimiter, strict=True, skipinitialspace=is_spaced), 0
    try:
        header = next(reader)
        names = [name.strip().lower() for name in header if name.strip()]
        if len(set(names)) < len(names):
            raise ValueError(f"two columns share a name in {header}")
        raw.clear()
        for cells in reader:
            if delimiter == "\t" and len(raw) > 1 and all(line.count("\t") == len(header) - 1 for line in raw):
                raise csv.Error(f"a quote joins {len(raw)} lines that each look like a whole row")
            raw.clear()
            if "".join(cells).strip():
                if len(cells) != len(header):
                    raise csv.Error(f"it has {len(cells)} cells under {header}")
                yield {name: cell for name, cell in zip(header, cells) if name.strip()}
                number += 1
    except csv.Error as error:
        advice = "begin with the header, quote any cell that holds a delimiter or a quote, and double its own quotes"
        raise ValueError(f"row {number}: {error}; {advice}") from None
