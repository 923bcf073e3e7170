"""More models and devices for a script's Chat: other templates, 4 bits, shards, fp16 and Apple's GPU."""

from functools import cached_property, partial
from typing import Any

import torch

from dpo_cov_extras import Extension, Messages, Skip, fail, hub_kernels, quantized, templates


class Chat(Extension):
    wants_parts = False  # some templates for images read only a list of typed parts

    def __init__(self, name: str, args: Any) -> None:
        hub_kernels.keep_off()
        try:
            super().__init__(name, args)
        except SystemExit as error:
            if not hasattr(self, "base") or self.base == self.name or hasattr(self, "config"):
                raise
            advice = "If it has moved, mend base_model_name_or_path in adapter_config.json."
            cause = str(error).removeprefix("error: ")
            fail(f"cannot find {self.base}, the base of the adapter {self.name}. {advice} ({cause})")
        self.device, self.dtype = pick_device(args.dtype)
        self.stored_method, self.is_sharded = quantized.stored_method(self.config), getattr(args, "shard", False)
        self.four_bit = args.load_in_4bit and not self.stored_method  # a quantized checkpoint stays as it is
        if self.four_bit or self.stored_method == "bitsandbytes":
            quantized.require_bitsandbytes("--load-in-4bit" if self.four_bit else f"the quantized model {self.base}")
        self.precision = f"{self.dtype} in 4 bits" if self.four_bit else str(self.dtype)
        try:
            templates.choose(self, args.chat_template, args.thinking)
            self.wants_parts = templates.QUESTION["content"] not in self.render([templates.QUESTION])
        except (OSError, ValueError, Skip) as error:
            fail(f"the chat template of {args.chat_template or name}: {error}")

    def render(self, messages: Messages, ask: bool = True, **options: Any) -> str:
        """Control tokens are broken in tools, calls and reasoning too."""
        turns = []
        for turn in messages:
            content = [{"type": "text", "text": turn["content"]}] if self.wants_parts else turn["content"]
            turns.append(self.defuse(turn | {"content": ""}) | {"content": content})
        return super().render(turns, ask, **self.defuse(options))

    def defuse(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self.defuse(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.defuse(item) for item in value]
        return super().defuse(value) if isinstance(value, str) else value

    @cached_property
    def opening(self) -> str:
        """The generation prompt of a stand-in question."""
        return self.render([templates.QUESTION])

    def load_base(self, base: str, head: str, options: dict[str, Any]) -> Any:
        from dpo_cov_extras import loading  # it imports peft, which takes seconds

        load = partial(loading.load_base, self, super().load_base, base, head)
        if not self.is_sharded:
            return load(options)
        from dpo_cov_extras import sharding

        return sharding.load_my_rows(partial(load, options | {"device_map": {"": "cpu"}}), self)

    def load_model(self, dtype: torch.dtype, head: str = "CausalLM") -> Any:
        model = super().load_model(dtype, head)
        if self.is_sharded and self.adapter:
            from dpo_cov_extras import sharding

            sharding.merge_by_rows(model)
        return model


def pick_device(dtype: str) -> tuple[torch.device, torch.dtype]:
    dtypes = {"auto": torch.float32, "fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
    if torch.cuda.is_available():
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and ours seldom repeat
        dtypes["auto"] = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
        return torch.device("cuda", torch.cuda.current_device()), dtypes[dtype]
    can_use_mps = torch.mps.is_available() and not torch.distributed.is_initialized()  # gloo cannot sum its tensors
    return torch.device("mps" if can_use_mps else "cpu"), dtypes[dtype]
