"""The classes whose objects a file may hold, beyond numbers, text, arrays and spaces. All other code is `Missing`."""

from collections.abc import Iterator, Mapping

import torch

from rollick.experience.views import View
from rollick.files.codec import Codec, Missing
from rollick.learning.schedules import LinearSchedule
from rollick.networks.action_noise import NormalActionNoise, OrnsteinUhlenbeckActionNoise
from rollick.sampling.bounds import Episodes, Steps

_ACTIVATIONS = (
    "CELU", "ELU", "GELU", "Hardsigmoid", "Hardswish", "Hardtanh", "Identity", "LeakyReLU", "Mish", "PReLU", "ReLU",
    "ReLU6", "SELU", "SiLU", "Sigmoid", "Softplus", "Softsign", "Tanh",
)  # fmt: skip
_OPTIMISERS = ("Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "SGD")

TORCH_CLASSES: dict[str, type] = {
    **{f"nn.{name}": getattr(torch.nn, name) for name in _ACTIVATIONS},
    **{f"optim.{name}": getattr(torch.optim, name) for name in _OPTIMISERS},
}
"""Torch's classes that are stored by these names."""
RECORDS = (View, Steps, Episodes, LinearSchedule, NormalActionNoise, OrnsteinUhlenbeckActionNoise)
"""The dataclasses that are stored field by field."""
CODEC = Codec(RECORDS, TORCH_CLASSES)


def missing_in(value: object, name: str) -> Iterator[tuple[str, Missing]]:
    """The code that a stored value called `name` lacks, each with the name under which it has to be passed."""
    if isinstance(value, Missing):
        yield name, value
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            yield from missing_in(inner, f"{name}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, inner in enumerate(value):
            yield from missing_in(inner, f"{name}[{index}]")


def lacks_code(value: object) -> bool:
    """Whether a stored value is, or holds, the stand-in for a function or a class."""
    return any(missing_in(value, ""))
