"""A script's Cache, made to find what release 0.1.0 saved wherever that can still be trusted."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from dpo_cov_extras import Extension


class Cache(Extension):
    def recall(self, context: Any, jobs: list[Any], work: Callable[[list[Any]], Any]) -> list[Any]:
        # That release noted no hub revision. It was this one, if no other was ever downloaded.
        if context and isinstance(context[0], list) and context[0][1] and all(map(has_one_revision, context[0][1])):
            self.adopt([[context[0][0], None], *context[1:]], context, jobs)
        return super().recall(context, jobs, work)

    def adopt(self, old_context: Any, context: Any, jobs: list[Any]) -> None:
        for job in jobs:
            if (old := self.key(old_context, job)) in self.known:
                self.known.setdefault(self.key(context, job), self.known[old])


def has_one_revision(name: str) -> bool:
    from huggingface_hub import constants

    return len(list(Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").glob("snapshots/*"))) == 1
