import importlib.util
import json
import os
import random
import sys
from functools import cache
from pathlib import Path
from unittest import mock

import torch
import transformers as hf
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

ROOT = Path(__file__).resolve().parent.parent
WORDS = ["the", "cat", "cow", "sat", "on", "a", "mat", "good", "bad", "seven", "Total:", "A", "B", "is", "very"]
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def load_source(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def load_copy(name, path, is_alone):
    with mock.patch.dict(os.environ, DPO_COV_ALONE=str(int(is_alone))):
        return load_source(name, path)


@cache
def alone(script):
    """The script as it is when copied without the add-on."""
    return load_copy(f"{script}_alone", ROOT / f"{script}.py", is_alone=True)


def said(role, content):
    return {"role": role, "content": content}


def chat_of(model, script=None, **flags):
    script = script or importlib.import_module("offline_dpo_cov")
    return script.Chat(script.Args(model, **flags))


def load_pairs(model, path, script=None, **flags):
    """The pairs in the file's order, and the rows that were skipped or cut, by reason."""
    script = script or importlib.import_module("offline_dpo_cov")
    args = script.Args(model, str(path), **flags)
    with mock.patch.object(script, "report_rows", wraps=script.report_rows) as report:
        pairs = script.make_pairs(script.read_rows(args), script.Chat(args), args)
    return pairs, dict(report.call_args.args[2])


def load_texts(model, path, script=None, **flags):
    decode = chat_of(model).tokenizer.decode
    return [decode([p.prompt, p.chosen, p.rejected]) for p in load_pairs(model, path, script, **flags)[0]]


def snapshot(folder):
    return {file: file.read_bytes() for file in Path(folder).rglob("*") if file.is_file() and file.name != ".lock"}


def sentence(rng, low, high):
    return " ".join(rng.choices(WORDS, k=rng.randint(low, high)))


def make_rows(count, seed=0):
    rng = random.Random(seed)
    return [
        {
            "prompt": sentence(rng, 1, 9),
            "chosen": sentence(rng, 1, 7) + " good",
            "rejected": sentence(rng, 1, 7) + " bad",
        }
        for _ in range(count)
    ]


def make_tokenizer(template=CHATML, adds_bos=False):
    rng, core = random.Random(0), Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = ["</s>", "<s>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator([sentence(rng, 20, 30) for _ in range(20)], trainer)
    if adds_bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    bos = {"bos_token": "<s>"} if adds_bos else {}
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=template, **bos)


def make_model(folder, kind="llama", template=CHATML, adds_bos=False, head="CausalLM", **options):
    tokenizer = make_tokenizer(template, adds_bos)
    size = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 512}
    if kind != "gpt2":
        size |= {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
    ids = {"vocab_size": len(tokenizer), "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": None}
    config = hf.AutoConfig.for_model(kind, **size | ids | {"initializer_range": 0.2} | options)
    torch.manual_seed(0)
    getattr(hf, f"AutoModelFor{head}").from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def weights(folder):
    (file,) = Path(folder).glob("*.safetensors")
    return torch.cat([value.flatten() for _, value in sorted(load_file(file).items())])


@torch.no_grad()
def reply_logp(model, prompt, reply):
    """Written apart from the scripts, on the model's own forward pass."""
    logps = model(input_ids=torch.tensor([[*prompt, *reply]])).logits[0].log_softmax(-1)
    return sum(logps[len(prompt) - 1 + i, token].item() for i, token in enumerate(reply))


class Killed(BaseException):
    """Stands for SIGKILL: nothing handles it."""


def interrupt(monkeypatch, owner, name, call, error=Killed):
    """Make the given call of owner.name die."""
    original, calls = getattr(owner, name), []

    def dying(*args, **kwargs):
        calls.append(1)
        if len(calls) == call:
            raise error
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, dying)
