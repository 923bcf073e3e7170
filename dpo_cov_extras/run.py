"""More care for a script's Run: clean stops, runs of earlier formats, shards, fuller reports and a model card."""

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from traceback import clear_frames
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.serialization import config as serialization

from dpo_cov_extras import Extension, fail, format_1, is_main, model_card, report, say

MAY_ALSO_CHANGE = "eval_dataset", "chat_template", "shard", "judge_concurrency", "format_version"


class Run(Extension):
    def __init__(self, args: Any, script: str) -> None:
        if args.load_in_4bit and not args.lora_rank:
            fail("--load-in-4bit needs a --lora-rank above 0")
        if args.shard and hasattr(args, "iterations"):
            fail("--shard is for offline_dpo_cov.py: sampling needs the whole model in each process")
        if args.shard and args.load_in_4bit:
            fail("--shard cannot divide the weights of --load-in-4bit: choose one of the two")
        if args.shard and int(os.environ.get("WORLD_SIZE", 1)) < 2:
            fail(f"--shard needs two or more processes: torchrun --nproc-per-node 2 {script}.py --shard ...")
        super().__init__(args, script)
        self.is_training = self.must_stop = False
        if self.saved.get("format_version") == 1:
            format_1.keep_precision(args, self.saved)

    def __enter__(self) -> Any:
        super().__enter__()
        signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        self.handlers = {number: signal.signal(number, self.on_signal) for number in signals}
        return self

    def on_signal(self, *_: Any) -> None:
        """In training, a first SIGTERM or Ctrl-C waits for the batch in hand. Other work is saved as it comes."""
        if self.must_stop or not self.is_training:
            raise KeyboardInterrupt
        self.must_stop = True

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        # Other processes cannot be asked to join in, and a step that is not logged yet cannot be saved.
        can_save = self.is_training and not dist.is_initialized()
        if is_out_of_memory(error):
            clear_frames(traceback)  # they hold the activations
        if is_out_of_memory(error) and can_save and self.policy.step == (self.lines[-1]["step"] if self.lines else 0):
            with contextlib.suppress(RuntimeError, MemoryError):  # the last checkpoint still stands
                super().between_batches(save=True)
        for number, handler in self.handlers.items():
            signal.signal(number, handler)
        is_owner, has_begun = is_main(), (self.folder / "args.json").exists()
        super().__exit__(kind, error, traceback)
        if is_owner and not has_begun and not self.args.output_dir:
            shutil.rmtree(self.folder)  # a refused run leaves nothing behind; Windows needs the lock closed first

        again = "repeat the command" + (f" with --output-dir {self.folder} --resume" if has_begun else "")
        if isinstance(error, KeyboardInterrupt):
            sys.exit(f"Stopped. To go on, {again}")
        if isinstance(error, OSError):
            fail(f"{error}. Once that is mended, {again}")
        if is_out_of_memory(error):
            add, anew = "--gradient-checkpointing --pack-tokens 1", "--load-in-4bit or a shorter --max-length"
            add += "" if hasattr(self.args, "iterations") else ", or --shard over more devices,"
            fail(f"out of memory. Add {add} and {again}; or begin anew with {anew}")

    def start(self, policy: Any, *args: Any, **options: Any) -> None:
        settings: Any = serialization
        with settings.patch("load.mmap", self.args.shard):  # a shard reads only its own rows of the checkpoint
            super().start(policy, *args, **options)
        if dist.is_initialized():
            mine = [policy.step, sum(bool(pair.ref_logp) for pair in self.pairs)]
            everyones = [None] * dist.get_world_size()
            dist.all_gather_object(everyones, mine)
            if any(other != mine for other in everyones):
                fail(f"cannot resume {self.folder}: every node must see the same checkpoint.pt there")

    def require_same(self, saved: dict[str, Any]) -> None:
        if saved.get("format_version") not in (1, 2):
            fail(f"cannot resume {self.folder}: its format_version is {saved.get('format_version')}, not 1 or 2")
        defaults = json.loads(json.dumps(dataclasses.asdict(type(self.args)()), default=str))
        was = self.record | defaults | saved  # a flag that the run did not know had its default
        was |= {key: self.record[key] for key in MAY_ALSO_CHANGE if key in self.record}
        if was.get("judge") and Path(was["judge"]).resolve() == Path(str(self.args.judge)).resolve():
            was["judge"] = self.args.judge
        super().require_same({key: was[key] for key in self.record})
        if saved["format_version"] == 1:
            format_1.check_data(self, saved)

    def state(self) -> dict[str, Any]:
        """It is whole with --shard too, so that a run may go on with any number of processes."""
        state = super().state() | {"loss_scale": self.policy.loss_scale}
        if self.args.shard:
            from dpo_cov_extras import sharding  # it imports peft, which takes seconds

            state |= sharding.gathered({key: state[key] for key in ("weights", "optimizer")}, self.folder)
        return state

    def load_state(self, state: dict[str, Any]) -> None:
        if self.saved["format_version"] == 1:
            format_1.check_reference(self, state)
        if self.args.shard:
            from dpo_cov_extras import sharding

            state = sharding.divided(state, self.policy.weights)
        super().load_state(state)
        self.policy.loss_scale = state.get("loss_scale", self.policy.loss_scale)

    def between_batches(self, save: bool) -> None:
        votes = torch.tensor(float(self.must_stop), device=self.policy.device)
        if dist.is_initialized():
            dist.all_reduce(votes)
        super().between_batches(save or bool(votes))
        if votes:
            raise KeyboardInterrupt

    def score_reference(self, reference: Callable[[list[Any]], Tensor], batches: list[list[Any]]) -> None:
        """A long pass is saved as it goes."""
        self.is_training, done = True, 0

        def saving_reference(pairs: list[Any]) -> Tensor:
            nonlocal done
            self.between_batches(save=done > 0 and done % self.args.save_every == 0)
            done += 1
            return reference(pairs)

        super().score_reference(saving_reference, batches)

    def evaluate(self, pairs: list[Any]) -> dict[str, float]:
        return super().evaluate(pairs) | report.balanced_accuracy(self.held_logp, pairs)

    def accuracy(self) -> str:
        return super().accuracy() + report.accuracy_details(self.lines[-1], len(self.data.held_groups))

    def save_model(self, name: str) -> None:
        self.between_batches(save=False)
        self.is_training, is_new = False, not (self.folder / name).exists()
        if self.args.shard:
            from dpo_cov_extras import sharding

            sharding.ready_to_save(self.policy.model, self.folder)
        super().save_model(name)
        if is_new and is_main():
            model_card.write(self.folder / name, self)

    def finish(self, pairs: list[Any]) -> None:
        super().finish(pairs)
        if found := report.flipped_labels(pairs):
            say(found)


def is_out_of_memory(error: Any) -> bool:
    words = "out of memory", "can't allocate memory"  # Apple's GPU and the CPU raise a plain RuntimeError
    is_worded = isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    return is_worded or isinstance(error, torch.OutOfMemoryError | MemoryError)
