"""Random operations in programs: their distributions against closed forms, and the gradients through their draws."""

import numpy as np
import pytest
import torch
from compiled import Compiled, assert_close
from torch import distributions as dist
from torch import nn
from torch.nn import functional as F

from rollick.engines.fused.draws import DRAWS

N = 20_000
WEIGHTS = torch.tensor([1.0, 0, 4, 3])
SHAPES = torch.tensor([0.2, 1, 2.5, 40])
LOWER = torch.tensor([[1.0, 0], [-2, 0.5]])


def fresh(function):
    """The results of a function's program, with other random numbers than it was traced with."""
    compiled = Compiled(function)
    compiled.source.redraw()
    return compiled.run()


def assert_mean(values, expected):
    """Within 4.5 standard errors."""
    values = values.astype(float)
    error = np.abs(values.mean(0) - np.asarray(expected))
    assert (error <= 4.5 * values.std(0) / np.sqrt(len(values)) + 1e-6).all(), (values.mean(0), expected)


def assert_moments(draws, mean, variance):
    assert_mean(draws, mean)
    assert_mean((draws - np.asarray(mean)) ** 2, variance)


def blank():
    return torch.empty(N)


# By the operation that draws: a function, and the mean and the variance of its results.
OPERATIONS = [
    ("rand", lambda: torch.rand(N), 0.5, 1 / 12),
    ("rand", lambda: [out := torch.zeros(N), torch.rand(N, out=out)][0], 0.5, 1 / 12),
    ("randn", lambda: torch.randn(N // 2, 2), 0, 1),
    ("rand_like", lambda: torch.rand_like(blank()), 0.5, 1 / 12),
    ("randn_like", lambda: torch.randn_like(blank()), 0, 1),
    ("randint", lambda: torch.randint(5, (N,)), 2, 2),
    ("randint", lambda: torch.randint(-3, 0, (N,)), -2, 2 / 3),
    ("randint_like", lambda: torch.randint_like(blank(), 2, 7), 4, 2),
    ("randint_like", lambda: WEIGHTS[torch.randint_like(blank(), 2, dtype=torch.int64)], 0.5, 0.25),
    ("normal", lambda: torch.normal(2.0, 3.0, (N,)), 2, 9),
    ("normal", lambda: torch.normal(WEIGHTS.expand(N, 4), SHAPES), WEIGHTS, SHAPES**2),
    ("normal", lambda: torch.normal(1.0, SHAPES.expand(N, 4)), 1, SHAPES**2),
    ("normal_", lambda: blank().normal_(-1, 2), -1, 4),
    ("uniform_", lambda: blank().uniform_(-1, 5), 2, 3),
    ("exponential_", lambda: blank().exponential_(4), 1 / 4, 1 / 16),
    ("cauchy_", lambda: (blank().cauchy_(3, 2) / 2 - 1.5).atan(), 0, np.pi**2 / 12),
    ("bernoulli", lambda: torch.bernoulli(WEIGHTS.expand(N, 4) / 4), WEIGHTS / 4, WEIGHTS * (4 - WEIGHTS) / 16),
    ("bernoulli_", lambda: blank().bernoulli_(0.2), 0.2, 0.16),
    ("multinomial", lambda: torch.multinomial(WEIGHTS, N, replacement=True), 17 / 8, 43 / 8 - (17 / 8) ** 2),
    ("native_dropout", lambda: torch.native_dropout(torch.ones(N), 0.2, True)[0], 1, 0.25),
    ("_standard_gamma", lambda: torch._standard_gamma(SHAPES.expand(N, 4)), SHAPES, SHAPES),
    ("_sample_dirichlet", lambda: torch._sample_dirichlet(torch.ones(N, 2)), 0.5, 1 / 12),
]


@pytest.mark.parametrize(("name", "function", "mean", "variance"), OPERATIONS, ids=[own[0] for own in OPERATIONS])
def test_moments_of_operations(name, function, mean, variance):
    assert_moments(fresh(function)[0], mean, variance)


def test_every_draw_is_tested():
    others = {"randperm", "_standard_gamma_grad", "_dirichlet_grad"}
    assert {own[0] for own in OPERATIONS} | others == set(DRAWS)


DISTRIBUTIONS = {
    "Normal": lambda: dist.Normal(WEIGHTS, SHAPES),
    "LogNormal": lambda: dist.LogNormal(WEIGHTS, 0.3),
    "Uniform": lambda: dist.Uniform(-SHAPES, WEIGHTS),
    "Laplace": lambda: dist.Laplace(WEIGHTS, SHAPES),
    "Exponential": lambda: dist.Exponential(SHAPES),
    "Gamma": lambda: dist.Gamma(SHAPES, WEIGHTS + 1),
    "Beta": lambda: dist.Beta(SHAPES, WEIGHTS + 0.3),
    "Dirichlet": lambda: dist.Dirichlet(SHAPES),
    "StudentT": lambda: dist.StudentT(WEIGHTS + 9),
    "Bernoulli": lambda: dist.Bernoulli(logits=WEIGHTS - 2),
    "OneHotCategorical": lambda: dist.OneHotCategorical(WEIGHTS),
    "MultivariateNormal": lambda: dist.MultivariateNormal(WEIGHTS[:2], LOWER @ LOWER.T),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_moments_of_distributions(name):
    make = DISTRIBUTIONS[name]
    assert_moments(fresh(lambda: make().sample((N,)))[0], make().mean, make().variance)


def test_draws_are_independent_of_each_other():
    first, second, third = fresh(lambda: (torch.randn(N), torch.randn(N), torch.randn(N, 2)))
    assert_mean(np.stack([first * second, second * third[:, 0], third.prod(1)], 1), 0)


@pytest.mark.parametrize(
    "make",
    [
        dist.Normal,
        dist.Laplace,
        dist.Gamma,
        dist.Beta,
        lambda a, b: dist.Uniform(-a, b),
        lambda a, b: dist.Dirichlet(a * b),
        lambda a, b: dist.MultivariateNormal(a, scale_tril=b.diag_embed()),
    ],
    ids=["Normal", "Laplace", "Gamma", "Beta", "Uniform", "Dirichlet", "MultivariateNormal"],
)
def test_gradients_through_draws_average_to_those_of_the_moments(make):
    a, b = (values.repeat(N // 4, 1).requires_grad_() for values in (SHAPES, WEIGHTS + 0.5))
    found = fresh(lambda: torch.autograd.grad((make(a, b).rsample() ** 2).sum(), (a, b)))
    expected = torch.autograd.grad((make(a, b).variance + make(a, b).mean ** 2).sum(), (a, b))
    for slopes, slope in zip(found, expected, strict=True):
        assert_mean(slopes, slope[0])


def test_slopes_of_gamma_and_beta_draws_are_those_of_torch():
    """Torch's are approximations too, to about a thousandth."""
    torch.manual_seed(0)
    alpha, beta = torch.empty(2, 2000).uniform_(-2, 5).exp()
    gammas, betas = dist.Gamma(alpha, 1.0).sample(), dist.Beta(alpha, beta).sample()

    def slopes(alpha, beta, gammas, betas):
        return torch._standard_gamma_grad(alpha, gammas), torch._dirichlet_grad(betas, alpha, alpha + beta)

    inputs = alpha, beta, gammas, betas
    for found, expected in zip(fresh(lambda: slopes(*inputs)), slopes(*(x.double() for x in inputs)), strict=True):
        errors = np.abs(found / expected.numpy() - 1)
        assert np.median(errors) < 1e-3
        assert errors.max() < 0.05


def test_draws_without_replacement():
    [pairs] = fresh(lambda: torch.multinomial(WEIGHTS.expand(N, 4), 2))
    shares = WEIGHTS.numpy() / 8
    chances = shares[:, None] * shares / (1 - shares[:, None]) * (1 - np.eye(4))
    assert_mean(np.eye(16)[(4 * pairs[:, 0] + pairs[:, 1]).astype(int)], chances.ravel())


def test_permutations():
    compiled, orders = Compiled(lambda: torch.randperm(3)), []
    linked = compiled.link()
    for _ in range(600):
        compiled.source.redraw()
        orders += compiled.run(linked)
    assert (np.sort(orders) == [0, 1, 2]).all()
    assert_moments(np.array(orders), 1, 2 / 3)


def test_gumbel_softmax_chooses_by_the_logits():
    [choices] = fresh(lambda: F.gumbel_softmax(WEIGHTS.expand(N, 4), hard=True))
    assert_mean(choices, WEIGHTS.softmax(0))


@pytest.mark.parametrize("layer", [nn.Dropout(0.25), nn.Dropout1d(0.25)], ids=["elements", "channels"])
def test_dropout_scales_what_it_keeps_and_its_gradient(layer):
    x = torch.linspace(1, 2, N).reshape(-1, 5, 2).requires_grad_()
    y, slope = fresh(lambda: (y := layer(x), *torch.autograd.grad(y.sum(), x)))
    kept = torch.from_numpy(y != 0)
    assert_close(y, x * kept / 0.75)
    assert_close(slope, kept / 0.75)
    assert_mean(kept.numpy(), 0.75)
    assert torch.equal(kept[..., 0], kept[..., 1]) == isinstance(layer, nn.Dropout1d)


def test_rrelu_draws_its_slopes():
    x = torch.full((N,), -2.0, requires_grad=True)
    y, slope = fresh(lambda: (y := F.rrelu(x, 0.1, 0.4, training=True), *torch.autograd.grad(y.sum(), x)))
    assert_moments(slope, 0.25, 0.09 / 12)
    np.testing.assert_allclose(y, -2 * slope)
