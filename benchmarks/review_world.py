"""A world in which the truth is known: a small model finishes the opening of a review, and glad reviews are better.

It shares no code with the trainers, so it can measure them. A reply is one sentence, which makes its length the
policy's choice.
"""

import copy
import json
import math
import random
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import peft
import torch
import torch.nn.functional as F
import transformers as hf
from tokenizers import Tokenizer
from torch import Tensor

VOCABULARY, REPLY_TOKENS, KL_PRICE = 8192, 24, 0.1
SUBJECTS = {
    "train": "film book album hotel game show meal play phone camera novel band series restaurant",
    "validation": "movie song car trip class store",
    "test": "episode story tour coffee app season course bike software party",
}
FORMS = ["The {} was", "I thought the {} was", "Overall, the {} is", "In my opinion this {}", "To be honest, the {}"]
KINDS = ["", "new ", "old ", "first ", "latest "]


def prompts(split: str, count: int) -> list[str]:
    """Openings of reviews. No subject is in two splits, and no opening recurs until all have been used."""
    every = [form.format(kind + subject) for form, kind, subject in product(FORMS, KINDS, SUBJECTS[split].split())]
    random.Random(0).shuffle(every)
    return [every[i % len(every)] for i in range(count)]


@dataclass(frozen=True)
class Rater:
    """Bradley-Terry on the true reward plus `bias` for each token, and then a share of the labels flipped."""

    bias: float
    flip_rate: float

    def first_wins(self, rewards: list[float], lengths: list[int]) -> float:
        return 1 / (1 + math.exp(rewards[1] - rewards[0] + self.bias * (lengths[1] - lengths[0])))

    def label(self, duels: list[dict[str, Any]], seed: int) -> list[dict[str, Any]]:
        """Rows to train on. Every rater gets the same draws, so two raters differ only by their faults."""
        rng, rows = random.Random(f"labels {seed}"), []
        for duel in duels:
            first_won = rng.random() < self.first_wins(duel["rewards"], duel["lengths"])
            flipped = rng.random() < self.flip_rate
            chosen, rejected = duel["replies"] if first_won != flipped else duel["replies"][::-1]
            rows.append({"prompt": duel["prompt"], "chosen": chosen, "rejected": rejected, "flipped": flipped})
        return rows


def save_reference(name: str, folder: Path) -> None:
    """A GPT-2 cut to its first VOCABULARY tokens, which makes a run far cheaper, and with the full stop as its EOS."""
    spec = json.loads(hf.AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())
    vocab = {token: i for token, i in spec["model"]["vocab"].items() if i < VOCABULARY}
    merges = [pair for pair in spec["model"]["merges"] if "".join(pair) in vocab]
    spec |= {"added_tokens": [], "post_processor": None, "model": spec["model"] | {"vocab": vocab, "merges": merges}}
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(spec)), eos_token=".")

    model: Any = hf.AutoModelForCausalLM.from_pretrained(name, activation_function="gelu_pytorch_tanh")
    model.resize_token_embeddings(len(vocab))
    for config in model.config, model.generation_config:
        config.bos_token_id, config.eos_token_id = None, tokenizer.eos_token_id
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def by_length(sequences: list[list[int]], size: int) -> list[list[int]]:
    order = sorted(range(len(sequences)), key=lambda i: len(sequences[i]))
    return [order[start : start + size] for start in range(0, len(order), size)]


def right_padded(sequences: list[list[int]]) -> dict[str, Tensor]:
    width = max(map(len, sequences))
    return {
        "input_ids": torch.tensor([ids + [0] * (width - len(ids)) for ids in sequences]),
        "attention_mask": torch.tensor([[1] * len(ids) + [0] * (width - len(ids)) for ids in sequences]),
    }


@dataclass
class Reply:
    prompt: list[int]
    ids: list[int]
    logp: float = 0.0


class World:
    """The reference and the true reward, which is half of a sentiment classifier's log-odds."""

    def __init__(self, reference: Path, classifier: str) -> None:
        hf.utils.logging.disable_progress_bar()
        self.tokenizer: Any = hf.AutoTokenizer.from_pretrained(reference)
        self.reference: Any = hf.AutoModelForCausalLM.from_pretrained(reference)
        self.critic_tokenizer: Any = hf.AutoTokenizer.from_pretrained(classifier)
        self.critic = hf.AutoModelForSequenceClassification.from_pretrained(classifier)

    def text(self, reply: Reply) -> str:
        return self.tokenizer.decode(reply.ids, skip_special_tokens=True)

    @torch.no_grad()
    def rewards(self, openings: list[str], replies: list[str]) -> list[float]:
        ids = self.critic_tokenizer([opening + reply + "." for opening, reply in zip(openings, replies)]).input_ids
        rewards = torch.zeros(len(ids))
        for batch in by_length(ids, 32):
            logits = self.critic(**right_padded([ids[i] for i in batch])).logits
            rewards[batch] = (logits[:, 1] - logits[:, 0]) / 2
        return rewards.tolist()

    @torch.no_grad()
    def sample(self, model: Any, openings: list[str], seed: str) -> list[Reply]:
        """Exact samples by the Gumbel-max trick. Two policies given one seed write alike wherever they can."""
        replies = [Reply(ids, []) for ids in self.tokenizer(openings).input_ids]
        generator = torch.Generator().manual_seed(random.Random(seed).getrandbits(63))
        padded = right_padded([reply.prompt[::-1] for reply in replies])
        ids, mask = padded["input_ids"].flip(1), padded["attention_mask"].flip(1)  # padded on the left
        live, cache = torch.arange(len(replies)), hf.DynamicCache()
        for _ in range(REPLY_TOKENS):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            hidden = model.transformer(ids, cache, attention_mask=mask, position_ids=positions, use_cache=True)[0]
            logps = model.lm_head(hidden[:, -1]).log_softmax(-1)
            uniform = torch.rand(len(replies), logps.shape[1], generator=generator)[live]
            ids = (logps - (-uniform.log()).log()).argmax(-1, keepdim=True)
            for i, token, logp in zip(live.tolist(), ids[:, 0].tolist(), logps.gather(1, ids)[:, 0].tolist()):
                replies[i].ids.append(token)
                replies[i].logp += logp
            going = (ids[:, 0] != self.tokenizer.eos_token_id).nonzero()[:, 0]
            if len(going) == 0:
                break
            cache.reorder_cache(going)
            live, ids, mask = live[going], ids[going], F.pad(mask[going], (0, 1), value=1)
        return replies

    @torch.no_grad()
    def reference_logps(self, replies: list[Reply]) -> list[float]:
        wholes, sums = [reply.prompt + reply.ids for reply in replies], [0.0] * len(replies)
        for batch in by_length(wholes, 32):
            ids = right_padded([wholes[i] for i in batch])["input_ids"]
            logits = self.reference(input_ids=ids[:, :-1], use_cache=False).logits
            logps = logits.log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
            for row, i in zip(logps, batch):
                sums[i] = row[len(replies[i].prompt) - 1 : len(wholes[i]) - 1].sum().item()
        return sums

    def duels(self, count: int, seed: int) -> list[dict[str, Any]]:
        """For each of `count` training prompts, two different whole sentences of the reference's, and their rewards."""
        openings = prompts("train", count)
        found: list[dict[str, int]] = [{} for _ in openings]  # text: tokens
        for attempt in range(100):
            wanted = [i for i, mine in enumerate(found) for _ in range(2 - len(mine))]
            if not wanted:
                break
            replies = self.sample(self.reference, [openings[i] for i in wanted], f"pairs {seed} {attempt}")
            for i, reply in zip(wanted, replies):
                text = self.text(reply)
                if reply.ids[-1] == self.tokenizer.eos_token_id and text.strip() and "." not in text:
                    found[i][text] = len(self.tokenizer.encode(text)) + 1
        else:
            raise ValueError(f"the reference seldom ends a sentence within {REPLY_TOKENS} tokens")
        rewards = self.rewards([x for x in openings for _ in range(2)], [text for mine in found for text in mine])
        return [
            {"prompt": x, "replies": list(mine), "lengths": list(mine.values()), "rewards": rewards[2 * i : 2 * i + 2]}
            for i, (x, mine) in enumerate(zip(openings, found))
        ]

    def measure(self, adapter: Path | None, openings: list[str], seed: str) -> dict[str, float]:
        """J is Eq. 20 with r* the rater's reward and omega its bias, which comes to true reward - KL_PRICE * KL."""
        model = self.reference
        if adapter:
            model = peft.PeftModel.from_pretrained(copy.deepcopy(model), adapter).merge_and_unload().eval()
        replies = self.sample(model, openings, seed)
        reward = mean(self.rewards(openings, [self.text(reply) for reply in replies]))
        kl = mean(reply.logp for reply in replies) - mean(self.reference_logps(replies))
        return {"reward": reward, "KL": kl, "length": mean(len(r.ids) for r in replies), "J": reward - KL_PRICE * kl}
