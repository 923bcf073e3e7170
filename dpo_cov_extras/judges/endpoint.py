"""A pairwise judge behind any OpenAI-compatible server."""

import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from itertools import combinations
from queue import Empty, SimpleQueue
from typing import Any

import openai

from dpo_cov_extras import migrations
from dpo_cov_extras.console import fail, require, say
from dpo_cov_extras.data.shapes import Messages
from dpo_cov_extras.judges.duels import Duel, Verdict
from dpo_cov_extras.judges.pairwise import Question, Texts, read_verdict
from dpo_cov_extras.storage import Cache

RETRIES = 14  # the client waits up to 8 seconds between tries, so this rides out a minute and more
TIMEOUT = 300  # seconds for one answer, reasoning included
GRACE = 3  # seconds that a stopped run waits for the answers under way
OPTIONS = {"logprobs": True, "top_logprobs": 5}, {"temperature": 0}, {"max_tokens": 8}
REFUSALS = openai.BadRequestError, openai.PermissionDeniedError, openai.UnprocessableEntityError
GREETING = (
    "Which is larger?\n\n<reply_A>\n2\n</reply_A>\n\n<reply_B>\n1\n</reply_B>\n\nWrite one letter, A or B.\nAnswer:"
)


class Endpoint:
    """One short first call shows that the server answers, which options it takes, and which model it is."""

    def __init__(self, name: str, question: Question, cache: Cache, concurrency: int) -> None:
        is_set = {"OPENAI_API_KEY", "OPENAI_BASE_URL"} & set(os.environ)
        require(is_set, f"the judge {name}: set OPENAI_API_KEY or OPENAI_BASE_URL")
        require(concurrency > 0, "--judge-concurrency must be 1 or more")
        key = os.environ.get("OPENAI_API_KEY", "").strip() or "unused"
        self.client = openai.OpenAI(api_key=key, max_retries=RETRIES, timeout=TIMEOUT)
        self.model, self.question, self.cache, self.concurrency = (
            name.removeprefix("openai:"),
            question,
            cache,
            concurrency,
        )
        notice = threading.Timer(5, say, [f"Waiting for the judge {name}; it is tried again for over a minute"])
        notice.start()
        try:
            reply = self.settle_options()
        except openai.OpenAIError as error:
            fail(f"the judge {name}: {self.describe(error)}")
        finally:
            notice.cancel()

        served, listed = getattr(reply, "model", None) or self.model, self.listed_models()
        only_model = listed if len(listed) == 1 else None  # such a server answers to any name
        context = [name, str(self.client.base_url), served, listed.get(self.model, only_model), question.text]
        choice = reply.choices[0] if getattr(reply, "choices", None) else None
        opens_with_letter = bool(choice and (sum(letter_chances(choice)) > 0.5 or not top_logprobs(choice)))
        self.contexts = migrations.endpoint_contexts(context, self.model, listed, opens_with_letter)

    def compare(self, duels: Sequence[Duel]) -> list[Verdict]:
        return self.question.in_both_orders(duels, lambda jobs: self.cache.recall(self.contexts, jobs, self.ask_all))

    def settle_options(self) -> Any:
        """Keep as many of the options as the server takes."""
        choices = [kept for count in (3, 2, 1) for kept in combinations(OPTIONS, count)]
        for kept in choices:
            self.options = {key: value for option in kept for key, value in option.items()}
            try:
                return self.call([{"role": "user", "content": GREETING}], self.options)
            except REFUSALS:
                continue
        self.options = {}
        return self.call([{"role": "user", "content": GREETING}], self.options)

    def listed_models(self) -> dict[str, Any]:
        """What the server says of each model's weights, as vLLM and llama.cpp do. Not every server has a list."""
        try:
            models = self.client.with_options(max_retries=1, timeout=20).models.list().data or []
        except (openai.OpenAIError, AttributeError):
            return {}
        return {model.id: [getattr(model, key, None) for key in ("root", "meta")] for model in models}

    def call(self, messages: Any, options: dict[str, Any]) -> Any:
        return self.client.chat.completions.create(model=self.model, messages=messages, **options)

    def describe(self, error: Exception) -> str:
        return f"{type(error).__name__}: {error}".replace(self.client.api_key, "***")

    def ask(self, messages: Messages) -> float | None:
        """P(A), or None. A judge that names neither reply is asked once more, and may then write at any length."""
        for is_retry in False, True:
            options = {key: value for key, value in self.options.items() if not (is_retry and key == "max_tokens")}
            try:
                choice = self.call(messages, options).choices[0]
                text, is_cut = choice.message.content or "", choice.finish_reason == "length"
            except Exception as error:  # whatever the server sent, it was no verdict
                self.question.last_answer = self.describe(error)
                return None
            if (p := read_verdict(*letter_chances(choice), "" if is_cut else text)) is not None:
                if is_retry:
                    self.options = options  # it needs the room, so stop paying for cut answers
                return p
            self.question.last_answer = text.replace(self.client.api_key, "***")
        return None

    def ask_all(self, jobs: list[Texts]) -> Iterator[tuple[Texts, float]]:
        """P(A) for each (prompt, a, b) that gets a verdict. It gives up once so many have failed that the run must."""
        waiting, stop = iter(jobs), threading.Event()
        answers: SimpleQueue[tuple[Texts, float | None] | None] = SimpleQueue()

        def work() -> None:
            try:
                while not stop.is_set() and (job := next(waiting, None)):
                    answers.put((job, self.ask(self.question.fill(*job))))
            finally:
                answers.put(None)

        # Daemon threads, since a pool's would hold up the exit until their retries ran out.
        workers, failures = min(self.concurrency, len(jobs)), 0
        for _ in range(workers):
            threading.Thread(target=work, daemon=True).start()
        deadline = math.inf
        try:
            while workers and time.monotonic() < deadline:
                try:
                    answer = answers.get(timeout=0.1)
                except Empty:
                    continue
                except KeyboardInterrupt:  # keep the answers that are already being paid for
                    stop.set()
                    deadline = min(deadline, time.monotonic() + GRACE)
                    continue
                if answer is None:
                    workers -= 1
                elif answer[1] is not None:
                    yield answer[0], answer[1]
                elif (failures := failures + 1) > max(0.1 * len(jobs), 2 * self.concurrency):
                    stop.set()
        finally:
            stop.set()
        if deadline < math.inf:
            raise KeyboardInterrupt


def top_logprobs(choice: Any) -> list[Any]:
    return (choice.logprobs.content[0].top_logprobs or []) if choice.logprobs and choice.logprobs.content else []


def letter_chances(choice: Any) -> tuple[float, float]:
    a, b = (sum(math.exp(top.logprob) for top in top_logprobs(choice) if top.token.strip() == x) for x in "AB")
    return a, b
