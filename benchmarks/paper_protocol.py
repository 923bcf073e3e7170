"""The paper's comparison (Tables 1 to 3): five variants try three settings each, and the best is scored."""

import json
import shlex
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tyro

import eval_alpaca
import offline_dpo_cov as offline
import online_dpo_cov as online
from dpo_cov_extras.storage import read_lines

Flags = dict[str, Any]


@dataclass
class Paper:
    """The paper's model, data and judge."""

    eval_judge: str
    """the judge of AlpacaEval; the paper's, gpt-4-1106-preview, is retired"""
    output_dir: Path = Path("runs/compare_paper")
    """where runs and results go"""
    model: str = "HuggingFaceH4/zephyr-7b-gemma-sft-v0.1"
    """the reference"""
    dataset: str = "argilla/dpo-mix-7k"
    """the offline pairs"""
    judge: str = "RLHFlow/pair-preference-model-LLaMA3-8B"
    """the online judge"""
    prompts_per_iteration: int = 1024
    """the paper does not give this number"""
    max_new_tokens: int = 512
    """nor this one"""
    eval_flags: str = ""
    """more flags for eval_alpaca.py"""
    lm_eval_flags: str = "--tasks gsm8k,arc_easy,arc_challenge"
    """flags for lm_eval"""


def variants(lr: float, lams: list[float], etas: list[float], omegas: list[float]) -> dict[str, list[Flags]]:
    """Three candidates each. DPO has no term to tune, so it spends its budget on the learning rate."""
    off = {"lr": lr, "lam": 1, "eta": 0, "omega": 0}
    return {
        "DPO": [off | {"lr": lr * factor} for factor in (0.5, 1, 2)],
        "lam only": [off | {"lam": lam} for lam in lams],
        "eta only": [off | {"eta": eta} for eta in etas],
        "omega only": [off | {"omega": omega} for omega in omegas],
        "DPO-COV": [off | dict(zip(("lam", "eta", "omega"), terms)) for terms in zip(lams, etas, omegas)],
    }


def train(root: Path, mode: str, varied: Flags, fixed: Flags) -> Path:
    """The folder of a finished run. It is named for its flags, and a rerun resumes it."""
    folder = root / "_".join([mode, *(f"{flag}={value:g}" for flag, value in varied.items())])
    if not (folder / "pairs.jsonl").exists():
        script: Any = online if mode == "online" else offline
        script.main(script.Args(**varied, **fixed, output_dir=folder, resume=True))
    return folder


def run(args: Paper) -> None:
    grid = variants(5e-7, [0.7, 0.4, 0.1], [5e-4, 5e-3, 5e-2], [5e-4, 5e-3, 5e-2])
    for mode in "offline", "online":
        fixed: Flags = {"model": args.model, "dataset": args.dataset, "beta": 0.05, "gradient_checkpointing": True}
        if mode == "online":
            fixed |= {"judge": args.judge, "prompts_per_iteration": args.prompts_per_iteration}
            fixed |= {"max_new_tokens": args.max_new_tokens}
        best = []
        for name, candidates in grid.items():
            runs = [train(args.output_dir, mode, flags, fixed) for flags in candidates]
            best.append(max(runs, key=lambda path: read_lines(path / "metrics.jsonl")[-1]["eval/rewards/accuracies"]))
            print(f"{mode} {name}: {best[-1].name}")
        flags = ["--model", *map(str, best), args.model, "--judge", args.eval_judge, *shlex.split(args.eval_flags)]
        eval_alpaca.main(tyro.cli(eval_alpaca.Args, args=[*flags, "--output-dir", str(args.output_dir / "alpaca")]))
        (args.output_dir / "alpaca/leaderboard.csv").replace(args.output_dir / f"{mode}.csv")
        for folder in [*best, None] if mode == "offline" else []:  # Table 2
            results = args.output_dir / "lm_eval" / (folder.name if folder else "reference")
            weights = json.dumps({"pretrained": args.model} | ({"peft": str(folder / "model")} if folder else {}))
            if not any(results.rglob("results*.json")):
                command = ["lm_eval", "run", "--model", "hf", "--model_args", weights, "--output_path", f"{results}/"]
                subprocess.run(command + shlex.split(args.lm_eval_flags), check=True)
