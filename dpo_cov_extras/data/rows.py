"""A trainer's rows: each is checked as it is read, and those that gave no pair are reported."""

from collections.abc import Iterator
from contextlib import suppress

from dpo_cov_extras.console import blame, fail, progress, require, say
from dpo_cov_extras.data import advice, files, shapes
from dpo_cov_extras.flags import TrainerFlags


def read_rows(args: TrainerFlags) -> Iterator[shapes.Row]:
    """The rows of --dataset, as they were saved. One that is malformed stops the run, and unused columns are named."""
    unused: set[str] = set()
    for number, row in enumerate(progress(raw_rows(args), "read", unit=" rows")):
        with blame(f"{args.dataset}, row {number}"), suppress(shapes.Skip):
            if new := shapes.parse(row, args.columns).unused - unused:
                say(f"{args.dataset}: unused columns: {', '.join(sorted(new))} (from row {number})")
                unused |= new
        yield row


def raw_rows(args: TrainerFlags) -> Iterator[shapes.Row]:
    with blame(args.dataset):
        for row in files.read_rows(args.dataset, args.split, args.dataset_config):
            yield row if isinstance(row, dict) else {"prompt": row}


def report_rows(args: TrainerFlags, usable: dict[str, int], notes: dict[str, list[int]]) -> None:
    """`notes` has the rows that were skipped or cut, by reason. It stops if none is left, or a template took most."""
    if args.dataset == "demo":
        say("This is DEMO DATA: made-up reviews in which the positive one wins. Train on your own with --dataset.")
    say(f"{args.dataset}: {', '.join(f'{count} {what}' for what, count in usable.items())}")
    for note, rows in notes.items():
        say(f"  {len(rows)} {note} (row {', '.join(map(str, rows[:8]))}{', ...' * (len(rows) > 8)})")
    skips = {note.removeprefix("skipped, "): len(rows) for note, rows in notes.items() if note.startswith("skipped")}
    count = max(usable.values()) + sum(skips.values())
    if not any(usable.values()) or 2 * sum(n for cause, n in skips.items() if "the template" in cause) > count:
        require(skips, f"{args.dataset} has no usable rows: it is empty, or the script left every row out")
        cause, few = max(skips, key=lambda note: skips[note]), "too few" if any(usable.values()) else "no"
        mend = advice.explain(cause, {} if args.dataset == "demo" else next(raw_rows(args), {}))
        fail(f"{args.dataset} has {few} usable rows: {skips[cause]} of {count} rows were skipped: {cause}. {mend}")
