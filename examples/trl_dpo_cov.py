"""DPO-COV (Chen, Li, Yu and Huang, arXiv 2510.05526) for TRL. Paste this file, and swap two names:

    trainer = DPOCOVTrainer(model, args=DPOCOVConfig(beta=0.05, lam=0.7, eta=5e-4, omega=5e-4), train_dataset=pairs)

Everything else is TRL's own. With lam = 1 and eta = omega = 0 it trains as DPOTrainer does.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from trl import DPOConfig, DPOTrainer


def dpo_cov_loss(
    logp: Tensor,
    ref_logp: Tensor,
    length: Tensor,
    beta: float = 0.05,
    lam: float = 0.7,
    eta: float = 5e-4,
    omega: float = 5e-4,
    anchor: Tensor | tuple[float, float] = (1.0, 0.0),
) -> tuple[Tensor, dict[str, Tensor]]:
    """The DPO-COV loss of each pair, shape [pairs], and its parts. lam = 1, eta = omega = 0 is DPO.

    logp, ref_logp and length are [pairs, 2], the chosen reply first; log-probs are summed over a reply's tokens.
    anchor weighs the two replies in the eta term. (1, 0) holds the chosen reply up: pessimism, Eq. 19.
    A weight of -1 on the reply that the reference drew pushes that reply down: optimism, Eq. 25.
    """
    reward = beta * (logp - ref_logp) + omega * length  # Eq. 16; omega is against verbosity
    z = reward[..., 0] - reward[..., 1]
    xi = F.relu(math.log(1 / lam - 1) - z) if lam < 1 else torch.zeros_like(z)  # Eq. 17: the label's noise
    preference = -F.logsigmoid(z + xi)
    noise = lam * xi  # against corruption: no pair pulls on z harder than lam
    regularizer = -beta * eta * (torch.as_tensor(anchor).to(logp) * logp).sum(-1)  # against overoptimization
    parts = {"z": z, "xi": xi, "preference": preference, "noise": noise, "regularizer": regularizer}
    return preference + noise + regularizer, parts


@dataclass
class DPOCOVConfig(DPOConfig):
    lam: float = field(default=0.7, metadata={"help": "Against corrupted labels: the cap on a pair's pull. 1 is off."})
    eta: float = field(default=5e-4, metadata={"help": "Against overoptimization: pessimism. 0 is off."})
    omega: float = field(default=5e-4, metadata={"help": "Against verbosity: the penalty per token. 0 is off."})

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.lam > 0 and 0 <= self.eta < math.inf and 0 <= self.omega < math.inf):
            raise ValueError("lam must be above 0, and eta and omega must be numbers, 0 or more")
        stock = {
            "loss_type": ["sigmoid"],
            "loss_weights": None,
            "f_divergence_type": "reverse_kl",
            "ld_alpha": None,
            "use_weighting": False,
        }
        for name, value in stock.items():
            if getattr(self, name) != value:
                raise ValueError(f"DPO-COV extends the plain DPO loss: leave {name} at {value!r}")


class DPOCOVTrainer(DPOTrainer):
    """TRL has no hook for a loss. So let it compute and log its own, keep the log-probs, and swap the DPO term."""

    args: DPOCOVConfig

    def __init__(self, model: Any, ref_model: Any = None, *, args: DPOCOVConfig, **kwargs: Any) -> None:
        if not isinstance(args, DPOCOVConfig):
            raise TypeError("args must be a DPOCOVConfig, which holds lam, eta and omega")
        super().__init__(model, ref_model, args, **kwargs)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        precomputed = self.precompute_ref_logps
        if not precomputed:  # score the reference here and hand the result to TRL, so that it still runs only once
            chosen, rejected = self.compute_ref_log_probs(self.ref_model or self.model, inputs)
            inputs = {**inputs, "ref_chosen_logps": chosen, "ref_rejected_logps": rejected}

        passes = []

        def recording_model(**kwargs: Any) -> Any:
            passes.append(model(**kwargs))
            return passes[-1]

        self.precompute_ref_logps = True
        try:
            result = super().compute_loss(recording_model, inputs, return_outputs, num_items_in_batch)
        finally:
            self.precompute_ref_logps = precomputed
        trl_loss, outputs = result if return_outputs else (result, None)

        # TRL stacks all the chosen replies, then all the rejected ones; dpo_cov_loss takes [pairs, 2].
        scored = inputs["completion_mask"][:, 1:]
        logp = passes[0].log_probs[:, -scored.shape[1] :].sum(1).view(2, -1).T
        length = scored.sum(1).view(2, -1).T
        ref_logp = torch.stack([inputs["ref_chosen_logps"], inputs["ref_rejected_logps"]], 1)
        args = self.args
        dpo, _ = dpo_cov_loss(logp, ref_logp, length, self.beta, lam=1.0, eta=0.0, omega=0.0)
        dpo_cov, parts = dpo_cov_loss(logp, ref_logp, length, self.beta, args.lam, args.eta, args.omega)
        loss = trl_loss + (dpo_cov - dpo).mean()  # what TRL adds to DPO, such as an MoE's router loss, stays

        extra = {f"loss/{name}": parts[name] for name in ("preference", "noise", "regularizer")}
        extra["xi_share"] = (parts["xi"] > 0).float()
        metrics = self._metrics["train" if model.training else "eval"]
        for name, values in extra.items():
            metrics[name].append(self.accelerator.gather(values.detach()).mean().item())
        return (loss, outputs) if return_outputs else loss
