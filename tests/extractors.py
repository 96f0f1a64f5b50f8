"""Features extractors of a user's. They live apart from `toys`, which workers import without torch."""

from torch import nn


class Regularised(nn.Sequential):
    """In training it draws random numbers, and updates running statistics."""

    features_dim = 12

    def __init__(self, space):
        super().__init__(nn.Linear(space.shape[0], 12), nn.BatchNorm1d(12), nn.GELU(), nn.Dropout(0.2))
