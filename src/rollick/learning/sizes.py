"""Refusing networks and minibatches that can't fit this machine's RAM, before any of it is touched."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from rollick.errors import ConfigError
from rollick.machine import require_memory
from rollick.networks.policy import Policy

_SMALLER_NETWORKS = "Make the networks smaller, by net_arch or their other settings"
_COPIES_IN_TRAINING = 3  # a weight, its gradient, and at least one moment of its optimiser


@contextlib.contextmanager
def observing_parameters(observe: Callable[[nn.Parameter], None]) -> Iterator[None]:
    """A context in which `observe` is shown each parameter that this thread gives a module.

    Torch touches a parameter's memory only after that, so `observe` can raise in time.
    """
    thread = threading.get_ident()

    def hook(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        if threading.get_ident() == thread and not nn.parameter.is_lazy(parameter):
            observe(parameter)

    with register_module_parameter_registration_hook(hook):
        yield


@contextlib.contextmanager
def networks_within_memory() -> Iterator[None]:
    """A context in which making networks that couldn't be trained here is a `ConfigError`."""
    nbytes = 0

    def count(parameter: nn.Parameter) -> None:
        nonlocal nbytes
        nbytes += parameter.numel() * parameter.element_size()
        require_memory(_COPIES_IN_TRAINING * nbytes, "Training these networks", _SMALLER_NETWORKS)

    try:
        with observing_parameters(count):
            yield
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):
            raise
        raise ConfigError(f"One layer alone needs more memory than this machine has. {_SMALLER_NETWORKS}.") from error


def require_room_for_minibatch(policy: Policy, n_rows: int, remedy: str = "Lower batch_size") -> None:
    """Refuse a minibatch whose rows and whose dense layers' outputs alone would fill the RAM."""
    widths = [module.out_features for module in policy.modules() if isinstance(module, nn.Linear)]
    nbytes = n_rows * (policy.record_layout.width + 4 * sum(widths))
    require_memory(nbytes, f"A minibatch of {n_rows:,} rows", remedy)
