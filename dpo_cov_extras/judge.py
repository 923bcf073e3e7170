"""More judges for a script's ModelJudge: endpoints, and models that write or reason first."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dpo_cov_extras import Extension, fail

FILLER = r"(?i:the|my|final|better|best|answer|verdict|winner|reply|response|is)"
VERDICT = re.compile(rf"[\W_]*(?:{FILLER}[\W_]+)*([AB])(?: is better| wins)?[^\w:]*")


def read_verdict(a: float, b: float, text: str) -> float | None:
    """P(A), from the two letters' chances as the first token if they hold most of it, or else from what was written."""
    if a + b > 0.5:
        return a / (a + b)
    if "<think>" in text and "</think>" not in text:
        return None
    sentences = [part for part in re.split(r"[.)\n]", text.rpartition("</think>")[2]) if re.search(r"\w", part)]
    letters = [match[1] if (match := VERDICT.fullmatch(sentence)) else None for sentence in sentences]
    if letters and letters[-1]:
        return float(letters[-1] == "A")
    is_up_front = letters and letters[0] and set(letters) <= {letters[0], None}  # and then come the reasons
    return float(letters[0] == "A") if is_up_front else None


class ModelJudge(Extension):
    endpoint: Any = None

    def connect(self, name: str, args: Any) -> list[Any]:
        if not name.startswith("openai:"):
            return super().connect(name, replace(args, chat_template=None, thinking="auto"))
        from dpo_cov_extras.endpoint import Endpoint

        try:
            self.endpoint = Endpoint(name, args.judge_concurrency, read_verdict)
        except ValueError as error:
            fail(f"the judge {name}: {error}")
        return self.endpoint.identity

    def load(self) -> Any:
        from dpo_cov_extras.fast import kernels  # it imports peft, which takes seconds

        model = super().load()
        kernels.speed_up(model, self.chat.dtype)
        return model

    def compare(self, jobs: list[Any]) -> Iterator[tuple[Any, float]]:
        if not self.endpoint:
            yield from super().compare(jobs)
            return
        if self.endpoint.old_identity:
            self.cache.adopt([*self.endpoint.old_identity, self.question], self.context, jobs)
            jobs = [job for job in jobs if self.cache.key(self.context, job) not in self.cache.known]
        yield from self.endpoint.compare(self.fill, jobs)
        self.last_answer = self.endpoint.trouble

    def read_written(self, writer: Any, unsure: list[Any]) -> Iterator[tuple[Any, float]]:
        """Let the judge write, at length if its template lets it reason."""
        most = 4096 if re.search("think|analysis", str(self.chat.tokenizer.chat_template), re.IGNORECASE) else 64
        jobs = [(ids, max(min(most, self.chat.context - len(ids)), 1), str(i)) for i, (_, ids) in enumerate(unsure)]
        for (_, _, place), reply in writer.generate(jobs):
            whole_lines = reply["text"] if reply["finished"] else reply["text"].rpartition("\n")[0]
            if (p := read_verdict(0, 0, whole_lines)) is None:
                self.last_answer = reply["text"]
            else:
                yield unsure[int(place)][0], p
