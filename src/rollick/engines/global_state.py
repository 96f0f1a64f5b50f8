"""Torch's global state, which all threads share: its random generators, and the modes that a trace changes."""

import contextlib
import threading
from collections.abc import Iterator

import torch

LOCK = threading.RLock()
"""Held while torch's generators are seeded, and while a function is traced or checked. Models in threads take turns."""


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generators for a while, since modules draw from those, and then put them back."""
    with LOCK, torch.random.fork_rng([device] if device.type == "cuda" else [], device_type="cuda"):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            with torch.cuda.device(device):
                torch.cuda.manual_seed(seed)
        yield
