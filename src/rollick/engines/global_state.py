"""Torch's global state, which all threads share: its random generators, and the modes that a trace changes."""

import contextlib
import threading
from collections.abc import Iterator

import torch

from rollick.networks.devices import accelerator_of

LOCK = threading.RLock()
"""Held while torch's generators are seeded, and while a function is traced or checked. Models in threads take turns."""


class RandomState:
    """The present states of torch's global generators: the CPU's, and that of `device` if it is another."""

    def __init__(self, device: torch.device) -> None:
        self._of_cpu = torch.get_rng_state()
        self._accelerator = None if device.type == "cpu" else accelerator_of(device)
        if self._accelerator is not None:
            self._of_accelerator = self._accelerator.random_state()

    def restore(self) -> None:
        """Put the generators back into these states."""
        torch.set_rng_state(self._of_cpu)
        if self._accelerator is not None:
            self._accelerator.set_random_state(self._of_accelerator)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators for a while, since modules draw from those, and then put them back."""
    with LOCK:
        as_found = RandomState(device)
        try:
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                accelerator_of(device).seed(seed)
            yield
        finally:
            as_found.restore()
