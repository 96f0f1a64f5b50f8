"""Any model as an ordinary `LightningModule`. See `docs/lightning.md`."""

import importlib.util

from rollick.errors import missing_extra

if importlib.util.find_spec("lightning") is None:
    raise missing_extra("rollick.integrations.lightning", "lightning")

from rollick.integrations.lightning.data import EnvDataModule
from rollick.integrations.lightning.module import AgentModule

__all__ = ["AgentModule", "EnvDataModule"]
