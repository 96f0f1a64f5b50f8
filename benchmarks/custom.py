"""The classes that workloads name, since a request travels as JSON."""

import torch
from torch import nn

import rollick


class NormedExtractor(nn.Module):
    features_dim = 64

    def __init__(self, observation_space):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(observation_space.shape[0], 64), nn.LayerNorm(64), nn.GELU())

    def forward(self, observations):
        return self.layers(observations)


class BoardExtractor(nn.Module):
    features_dim = 128

    def __init__(self, observation_space):
        super().__init__()
        # Rollick puts a board's planes first. SB3 does that only for images of bytes.
        self.planes_last = observation_space.shape == (10, 10, 4)
        self.layers = nn.Sequential(nn.Conv2d(4, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 8 * 8, 128), nn.ReLU())

    def forward(self, observations):
        if self.planes_last:
            observations = observations.permute(0, 3, 1, 2)
        return self.layers(observations)


class PenalisedPPO(rollick.PPO):
    """PPO with one more term in its loss."""

    def loss(self, batch):
        _, value = self.policy(batch)
        penalty = value.square().mean()
        self.record("penalty", penalty)
        return super().loss(batch) + 1e-3 * penalty


CLASSES = {kind.__name__: kind for kind in (nn.ELU, torch.optim.AdamW, NormedExtractor, BoardExtractor, PenalisedPPO)}
