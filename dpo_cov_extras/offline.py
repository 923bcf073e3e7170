"""What offline_dpo_cov.py imports in place of its fallbacks."""

from dpo_cov_extras.data.chat import Chat
from dpo_cov_extras.data.rows import read_rows, report_rows
from dpo_cov_extras.flags import TrainerFlags as MoreFlags
from dpo_cov_extras.model.policy import Policy, load_model
from dpo_cov_extras.run.folder import Run

__all__ = ["Chat", "MoreFlags", "Policy", "Run", "load_model", "read_rows", "report_rows"]
