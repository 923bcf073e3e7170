"""A classifier as the judge: Bradley-Terry on its one logit, or on the log-odds of the second of its two classes."""

import math
import re
from collections.abc import Iterator, Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from dpo_cov_extras import migrations
from dpo_cov_extras.console import blame, require
from dpo_cov_extras.data.shapes import Messages
from dpo_cov_extras.data.templates import Template
from dpo_cov_extras.judges.duels import Duel, Verdict, answer_in, flatten
from dpo_cov_extras.judges.pairwise import Question, load_fast, shorten
from dpo_cov_extras.model.source import Source
from dpo_cov_extras.sampling import batches_by_length
from dpo_cov_extras.storage import Cache

Answer = tuple[Messages, str]


def is_reward_model(source: Source) -> bool:
    has_head = source.adapter.get("task_type") == "SEQ_CLS" or "score" in (source.adapter.get("modules_to_save") or [])
    return has_head or not re.search("CausalLM|LMHead|Generation", "".join(source.config.architectures or ["CausalLM"]))


class RewardModel:
    """It holds memory only while it judges."""

    def __init__(self, template: Template, question: Question, cache: Cache) -> None:
        self.template, self.cache, source = template, cache, template.source
        self.limit = min(source.context, template.tokenizer.model_max_length)
        outputs = source.load("SequenceClassification").config.num_labels
        require(outputs <= 2, f"{source.name}: a reward model has one output, or two classes")
        self.contexts = migrations.model_contexts([*source.identity(), question.text])

    def compare(self, duels: Sequence[Duel]) -> list[Verdict]:
        answers = [(duel.prompt, answer_in(reply["text"])) for duel in duels for reply in duel.replies]
        rewards = self.cache.recall(self.contexts, answers, self.rewards)
        return [Verdict(0.5 + 0.5 * math.tanh((a - b) / 2), (a, b)) for a, b in zip(rewards[::2], rewards[1::2])]

    def encode(self, prompt: Messages, reply: str) -> dict[str, list[int]]:
        template = self.template
        if template.tokenizer.chat_template:
            with blame("the reward model"):
                text = template.render([*prompt, {"role": "assistant", "content": reply}], False)
            row = {"input_ids": template.cut(template.tokenize(text), self.limit)}
        else:
            options = {"truncation": True, "max_length": self.limit, "split_special_tokens": True}
            row = dict(template.tokenizer(*shorten(template, self.limit - 4, flatten(prompt), reply), **options))
        return row | {"attention_mask": [1] * len(row["input_ids"])}

    @torch.no_grad()
    def rewards(self, jobs: list[Answer]) -> Iterator[tuple[Answer, float]]:
        model, rows = load_fast(self.template.source, "SequenceClassification"), [(j, self.encode(*j)) for j in jobs]
        pad = model.config.get_text_config().pad_token_id  # how the model finds a row's end; without it, no batches
        for batch in batches_by_length(rows, [len(r["input_ids"]) for _, r in rows], 2048, 1 if pad is None else 64):
            columns = {key: [torch.tensor(row[key], device=model.device) for _, row in batch] for key in batch[0][1]}
            padded = {key: pad_sequence(columns[key], True, (pad or 0) * (key == "input_ids")) for key in columns}
            logits = model(**padded).logits.float()
            require(logits.isfinite().all(), "the reward model's scores are not finite; try --dtype fp32")
            rewards = logits[:, 0] if logits.shape[1] == 1 else logits[:, 1] - logits[:, 0]
            yield from zip((job for job, _ in batch), rewards.tolist())
