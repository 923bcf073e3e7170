"""Judges: a Python function, a reward model, or a language model that is asked which of two replies is better."""

import re
from dataclasses import replace

from dpo_cov_extras.data.templates import Template
from dpo_cov_extras.flags import JudgeFlags
from dpo_cov_extras.judges.duels import Judge
from dpo_cov_extras.judges.function import FunctionJudge
from dpo_cov_extras.judges.local import LocalJudge, RewardModel, is_reward_model
from dpo_cov_extras.judges.pairwise import OURS, RLHFLOW
from dpo_cov_extras.storage import Cache


def load(name: str, args: JudgeFlags, cache: Cache, question: str | None = None) -> Judge:
    """The judge that `name` stands for. Call its `rehearse` before anything is sampled."""
    if rule := re.fullmatch(r"(.*\.py)(?::(\w*))?", name):
        return FunctionJudge(rule[1], rule[2] or "")
    question = question or (RLHFLOW if "pair-preference-model" in name else OURS)
    if name.startswith("openai:"):
        from dpo_cov_extras.judges.endpoint import Endpoint

        return Endpoint(name, question, cache, args.judge_concurrency)
    template = Template(name, replace(args, chat_template=None, thinking="auto"))
    return (RewardModel if is_reward_model(template.source) else LocalJudge)(template, question, cache)
