"""A world in which the truth is known: a small model finishes the opening of a review, and positive reviews are better.

It shares no code with the trainers, so it can measure them. A reply ends at its first full stop, which makes its
length the policy's choice.
"""

import json
import math
import random
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, TypedDict

import torch
import torch.nn.functional as F
import transformers as hf
from tokenizers import Tokenizer
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

VOCABULARY, REPLY_TOKENS, KL_PRICE = 8192, 20, 0.1
SUBJECTS = {
    "train": "film book album hotel game show meal play phone camera novel band series restaurant",
    "validation": "movie song car trip class store",
    "test": "episode story tour coffee app season course bike software party",
}
FIRST_PERSON = ("I thought the {} was", "I think the {} is", "In my opinion this {}")
IMPERSONAL = ("The {} was", "Overall, the {} is", "To be honest, the {}")
KINDS = ("", "new ", "old ", "first ", "latest ")


def openings(split: str, count: int, seed: int) -> list[str]:
    """No subject is in two splits, and no opening recurs until all have been used."""
    parts = product(FIRST_PERSON + IMPERSONAL, KINDS, SUBJECTS[split].split())
    every = [form.format(kind + subject) for form, kind, subject in parts]
    random.Random(seed).shuffle(every)
    return [every[i % len(every)] for i in range(count)]


class Duel(TypedDict):
    """Two replies of the reference to one opening, as token ids, and their true rewards."""

    opening: str
    prompt: list[int]
    replies: list[list[int]]
    rewards: list[float]


@dataclass(frozen=True)
class Rater:
    """Bradley-Terry on the true reward plus `bias` for each token. Some labels of first-person reviews then flip."""

    bias: float = 0.0
    flip_rate: float = 0.0

    def winner(self, duel: Duel, rng: random.Random) -> int:
        first, second = (reward + self.bias * len(ids) for reward, ids in zip(duel["rewards"], duel["replies"]))
        second_won = rng.random() < 1 / (1 + math.exp(first - second))
        is_flipped = rng.random() < self.flip_rate and duel["opening"].startswith("I")
        return int(second_won != is_flipped)


def save_reference(name: str, folder: Path, dtype: torch.dtype) -> None:
    """A GPT-2 cut to its first VOCABULARY tokens, which makes a run far cheaper, and with the full stop as its EOS."""
    spec = json.loads(hf.AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())
    vocab = {token: i for token, i in spec["model"]["vocab"].items() if i < VOCABULARY}
    merges = [pair for pair in spec["model"]["merges"] if "".join(pair) in vocab]
    spec |= {"added_tokens": [], "post_processor": None, "model": spec["model"] | {"vocab": vocab, "merges": merges}}
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(spec)), eos_token=".")

    model: Any = hf.AutoModelForCausalLM.from_pretrained(name, activation_function="gelu_pytorch_tanh")
    model.resize_token_embeddings(len(vocab))
    # GPT-2's logits share a large offset, at which bf16 is coarse. Taking it out leaves the softmax as it was.
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight - model.lm_head.weight.mean(0))
    model.config.tie_word_embeddings = False
    for config in model.config, model.generation_config:
        config.bos_token_id, config.eos_token_id = None, tokenizer.eos_token_id
    model.to(dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def by_length(sequences: list[list[int]]) -> list[list[int]]:
    """Places, in batches that need little padding."""
    order = sorted(range(len(sequences)), key=lambda i: len(sequences[i]))
    return [order[start : start + 32] for start in range(0, len(order), 32)]


def padded(sequences: list[list[int]], side: str = "right") -> tuple[Tensor, Tensor]:
    """Token ids, and the attention mask."""
    ids = pad_sequence([torch.tensor(ids) for ids in sequences], True, -1, side)
    return ids.clamp(min=0), (ids >= 0).long()


class World:
    """The reference and the true reward, which is half of a sentiment classifier's log-odds."""

    def __init__(self, reference: Path, classifier: str) -> None:
        self.tokenizer: Any = hf.AutoTokenizer.from_pretrained(reference)
        self.reference: Any = hf.AutoModelForCausalLM.from_pretrained(reference)
        self.critic_tokenizer: Any = hf.AutoTokenizer.from_pretrained(classifier)
        self.critic = hf.AutoModelForSequenceClassification.from_pretrained(classifier, dtype=self.reference.dtype)

    @torch.no_grad()
    def sample(self, model: Any, prompts: list[list[int]], seed: str) -> tuple[list[list[int]], Tensor]:
        """Replies and their log-probs. By the Gumbel-max trick, two policies given one seed write alike if they can."""
        generator = torch.Generator().manual_seed(random.Random(seed).getrandbits(63))
        replies: list[list[int]] = [[] for _ in prompts]
        live, totals, cache = torch.arange(len(prompts)), torch.zeros(len(prompts)), hf.DynamicCache()
        ids, mask = padded(prompts, "left")
        for _ in range(REPLY_TOKENS):
            positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            hidden = model.transformer(ids, cache, attention_mask=mask, position_ids=positions, use_cache=True)[0]
            logps = model.lm_head(hidden[:, -1]).float().log_softmax(-1)
            uniform = torch.rand(len(prompts), logps.shape[1], generator=generator)[live]
            ids = (logps - (-uniform.log()).log()).argmax(-1, keepdim=True)
            totals[live] += logps.gather(1, ids)[:, 0]
            for i, token in zip(live.tolist(), ids[:, 0].tolist()):
                replies[i].append(token)
            going = (ids[:, 0] != self.tokenizer.eos_token_id).nonzero()[:, 0]
            if len(going) == 0:
                break
            cache.reorder_cache(going)
            live, ids, mask = live[going], ids[going], F.pad(mask[going], (0, 1), value=1)
        return replies, totals

    @torch.no_grad()
    def rewards(self, prompts: list[list[int]], replies: list[list[int]]) -> Tensor:
        reviews = self.critic_tokenizer([self.tokenizer.decode(x + a) for x, a in zip(prompts, replies)]).input_ids
        rewards = torch.zeros(len(reviews))
        for batch in by_length(reviews):
            ids, mask = padded([reviews[i] for i in batch])
            logits = self.critic(input_ids=ids, attention_mask=mask).logits.float()
            rewards[batch] = (logits[:, 1] - logits[:, 0]) / 2
        return rewards

    @torch.no_grad()
    def reference_logps(self, prompts: list[list[int]], replies: list[list[int]]) -> Tensor:
        reviews, totals = [x + a for x, a in zip(prompts, replies)], torch.zeros(len(prompts))
        for batch in by_length(reviews):
            ids, _ = padded([reviews[i] for i in batch])
            logits = self.reference(input_ids=ids[:, :-1], use_cache=False).logits.float()
            for i, logps in zip(batch, logits.log_softmax(-1).gather(2, ids[:, 1:, None])):
                totals[i] = logps[len(prompts[i]) - 1 : len(reviews[i]) - 1].sum()
        return totals

    def duels(self, count: int, seed: int) -> list[Duel]:
        texts = openings("train", count, seed)
        prompts = self.tokenizer(texts).input_ids
        sides = [self.sample(self.reference, prompts, f"pairs {seed} {side}")[0] for side in range(2)]
        rewards = torch.stack([self.rewards(prompts, replies) for replies in sides], 1).tolist()
        return [
            Duel(opening=text, prompt=prompt, replies=[first, second], rewards=both)
            for text, prompt, first, second, both in zip(texts, prompts, *sides, rewards)
        ]

    def measure(self, model: Any, split: str, count: int, seed: int) -> dict[str, float]:
        """J is Eq. 20 with the rater's reward and with omega at its bias, which comes to reward - KL_PRICE * KL."""
        prompts = self.tokenizer(openings(split, count, seed)).input_ids
        replies, logps = self.sample(model, prompts, f"{split} {seed}")
        reward = self.rewards(prompts, replies).mean().item()
        kl = (logps - self.reference_logps(prompts, replies)).mean().item()
        return {"reward": reward, "KL": kl, "length": fmean(map(len, replies)), "J": reward - KL_PRICE * kl}
