"""Does DPO-COV help? Methods get the same search on validation data, and only then meet the test prompts.

Every run goes through the scripts' own loop, and a rerun picks up where it stopped.

    python -m benchmarks.compare small      # distilgpt2, model-labelled pairs, on a CPU
    python -m benchmarks.compare paper --eval-judge openai:MODEL      # the paper's models, on a large GPU
"""

from dataclasses import asdict

import tyro

from benchmarks import paper_protocol, small_protocol
from benchmarks.paper_protocol import Paper
from benchmarks.small_protocol import Small
from dpo_cov_extras.console import require
from dpo_cov_extras.storage import read_lines, write_lines

MAY_CHANGE = "output_dir", "seeds"


def main(args: Small | Paper) -> None:
    record, path = {k: str(v) for k, v in asdict(args).items() if k not in MAY_CHANGE}, args.output_dir / "flags.json"
    require(read_lines(path) in ([], [record]), f"{path} holds other flags: choose another --output-dir")
    write_lines(path, [record])
    if isinstance(args, Small):
        small_protocol.run(args)
    else:
        paper_protocol.run(args)


if __name__ == "__main__":
    main(tyro.cli(Small | Paper, description=__doc__))
