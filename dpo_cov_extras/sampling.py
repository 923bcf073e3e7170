"""Replies drawn from a model, and the logits of the token that follows a text."""

import random
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dpo_cov_extras.data.templates import Template

T = TypeVar("T")
Job = tuple[list[int], int, str]  # a prompt's ids, the most new tokens, and a seed
Reply = dict[str, Any]  # its "ids" with the token that ended it, their "logp", whether it "finished", and its "text"


class Writer:
    """Draws replies from the model itself, whatever top-k, top-p or penalty it ships. Each has its own seed."""

    def __init__(self, model: Any, template: Template, temperature: float) -> None:
        from dpo_cov_extras.fast import kernels
        from dpo_cov_extras.model import memory

        kernels.speed_up(model, template.source.dtype)
        self.model, self.template, self.temperature = model, template, temperature
        self.stops, self.budget = template.stop_tokens(model), memory.sampling_tokens(model)

    def generate(self, jobs: Sequence[Job], wanted: Sequence[Job] | None = None) -> Iterator[tuple[Job, Reply]]:
        """Batches are formed from all the jobs, wanted or not, so that a resumed run rounds as an unbroken one."""
        from dpo_cov_extras.fast import kernels

        for batch in batches_by_length(jobs, [len(ids) + most for ids, most, _ in jobs], self.budget):
            if wanted is None or any(job in wanted for job in batch):
                with kernels.decoding(self.model, self.template.source.dtype):
                    replies = list(self.generate_batch(batch))  # the caller must never meet the rounded adapters
                yield from replies

    @torch.no_grad()
    def generate_batch(self, jobs: list[Job]) -> Iterator[tuple[Job, Reply]]:
        from transformers import Cache

        live = [(job, random.Random(job[2]), Reply(ids=[], logp=0.0)) for job in jobs]
        inputs, past = left_padded([ids for ids, _, _ in jobs], self.model.device), dict[str, Any]()
        while live:
            out = self.model(**inputs, **past, use_cache=True, logits_to_keep=1)
            past = {name: value for name, value in out.items() if isinstance(value, Cache)}  # its name varies
            logits = out.logits[:, -1].float()
            if self.temperature:
                cdf = (logits / self.temperature).softmax(-1).cumsum(-1)
                picks = torch.searchsorted(cdf, cdf[:, -1:] * cdf.new_tensor([[rng.random()] for _, rng, _ in live]))
            else:
                picks = logits.argmax(-1, keepdim=True)
            logps = logits.gather(1, picks)[:, 0] - logits.logsumexp(-1)
            keep = []  # a reply leaves the batch when it ends
            for row, ((job, _, reply), token, logp) in enumerate(zip(live, picks[:, 0].tolist(), logps.tolist())):
                reply |= {"ids": [*reply["ids"], token], "logp": reply["logp"] + logp, "finished": token in self.stops}
                if reply["finished"] or len(reply["ids"]) == job[1]:
                    text = self.template.reply_as_text(job[0], reply["ids"][: -1 if reply["finished"] else None])
                    yield job, reply | {"text": text}
                else:
                    keep.append(row)
            mask, positions = F.pad(inputs["attention_mask"], (0, 1), value=1), inputs["position_ids"][:, -1:] + 1
            inputs = {"input_ids": picks[keep], "attention_mask": mask[keep], "position_ids": positions[keep]}
            for state in past.values() if 0 < len(keep) < len(live) else ():
                state.reorder_cache(torch.tensor(keep, device=self.model.device))
            live = [live[row] for row in keep]


@torch.no_grad()
def next_token_logits(model: Any, texts: Sequence[list[int]]) -> Iterator[tuple[int, Tensor]]:
    """Each text's place in `texts`, and the fp32 logits of the token that would follow it, in no fixed order."""
    budget = 1024 if model.device.type == "cpu" else 8192
    for places in batches_by_length(range(len(texts)), list(map(len, texts)), budget):
        out = model(**left_padded([texts[i] for i in places], model.device), use_cache=False, logits_to_keep=1)
        yield from zip(places, out.logits[:, -1].float())


def batches_by_length(items: Sequence[T], lengths: list[int], budget: int, most: int = 64) -> Iterator[list[T]]:
    """Items of like length, longest first, within a budget of padded tokens."""
    order = sorted(range(len(items)), key=lambda i: -lengths[i])
    while order:
        size = min(max(budget // lengths[order[0]], 1), most)
        yield [items[i] for i in order[:size]]
        del order[:size]


def left_padded(sequences: list[list[int]], device: torch.device) -> dict[str, Tensor]:
    ids = pad_sequence([torch.tensor(ids, device=device) for ids in sequences], True, -1, "left")
    mask = (ids >= 0).long()
    return {"input_ids": ids.clamp(min=0), "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
