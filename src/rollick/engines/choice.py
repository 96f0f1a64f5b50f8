"""Which engine and device a new policy gets, as far as that can be told without tracing it."""

import warnings

import torch
from torch import nn

from rollick.engines.fused.acting import FusedRunner
from rollick.engines.fused.optimiser import obstacle_in
from rollick.engines.optimisers import OptimiserSpec
from rollick.errors import ConfigError
from rollick.networks.policy import Policy
from rollick.networks.running import Runner


def has_convolutions(policy: Policy) -> bool:
    return any(isinstance(module, nn.modules.conv._ConvNd) for module in policy.modules())


def choose_device(asked: str, policy: Policy) -> torch.device:
    if asked == "auto":
        return torch.device("cuda" if has_convolutions(policy) and torch.cuda.is_available() else "cpu")
    device = torch.device(asked)
    if device.type != "cpu":
        try:
            torch.zeros(1, device=device).cpu()
        except (RuntimeError, AssertionError, ImportError) as error:
            raise ConfigError(
                f"device={asked!r} can't be used here: {str(error).splitlines()[0]:.200}. Use 'cpu'."
            ) from None
        if not has_convolutions(policy):
            warnings.warn(f"Dense networks usually train faster with device='cpu' than on {asked!r}.", stacklevel=5)
    return device


def choose_runner(asked: str, policy: Policy, optimiser: OptimiserSpec, device: torch.device) -> Runner:
    """What runs the policy, for the setting `engine`. A fused one may yet give up, when a trace fails."""
    if asked == "torch":
        return Runner(policy, "it was asked for")
    runner = FusedRunner(policy, is_required=asked == "fused")
    if obstacle := obstacle_in(optimiser) or (None if device.type == "cpu" else f"the device is {device}"):
        runner.give_up(obstacle)
    return runner
