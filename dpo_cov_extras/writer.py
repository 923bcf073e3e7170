"""Faster layers and a batch that fits for a script's Writer, and other models' marks of reasoning."""

import re
from typing import Any

from dpo_cov_extras import Extension

OPENS = re.compile(r"\[THINK\]|<\|channel>thought|<\|channel\|>analysis<\|message\|>")  # Mistral, Gemma 4, gpt-oss
CLOSES = re.compile(r"\[/THINK\]|<channel\|>|<\|end\|><\|start\|>assistant(?=<\|channel\|>final)")
FINAL = "<|channel|>final<|message|>"


class Writer(Extension):
    def __init__(self, model: Any, chat: Any, temperature: float) -> None:
        from dpo_cov_extras import memory  # it imports peft, which takes seconds
        from dpo_cov_extras.fast import kernels

        super().__init__(model, chat, temperature)
        kernels.speed_up(model, chat.dtype)
        self.budget = memory.sampling_tokens(model)

    def generate_batch(self, jobs: list[Any]) -> list[Any]:
        from dpo_cov_extras.fast import kernels

        with kernels.decoding(self.model, self.chat.dtype):
            return list(super().generate_batch(jobs))  # no yield: the caller must never meet the rounded adapters

    def decode(self, prompt: list[int], reply: list[int]) -> str:
        """Reasoning stands between <think> and </think>, however the model marks it."""
        text = self.chat.tokenizer.decode(reply)
        if not (OPENS.search(text) or FINAL in text):
            return super().decode(prompt, reply)
        return self.chat.control.sub("", CLOSES.sub("</think>", OPENS.sub("<think>", text)).replace(FINAL, ""))
