"""The names that an engine needs to run a policy on rows of a table."""

from rollick.networks.policy import RowFunction, Runner
from rollick.networks.torch_actor import WRITTEN_BY_DECIDE, TorchActor

__all__ = ["WRITTEN_BY_DECIDE", "RowFunction", "Runner", "TorchActor"]
