"""What the tracer can't follow it refuses, and never freezes."""

import copy
import math
import random

import numpy as np
import pytest
import torch
from compiled import Compiled, assert_agrees
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from rollick.engines.fused.graph import UntraceableError

REFUSED = {
    "item": (lambda x: x * x.sum().item(), "Python number"),
    "branch": (lambda x: x if x.sum() > 0 else -x, "Python number"),
    "math": (lambda x: x * math.exp(x[0, 0]), "Python number"),
    "slice": (lambda x: x[: x[0].argmax()], "Python number"),
    "numpy": (lambda x: torch.from_numpy(np.exp(x.numpy())), "out of torch with numpy"),
    "tolist": (lambda x: torch.tensor(x.tolist()), "out of torch with tolist"),
    "deepcopy": (lambda x: copy.deepcopy(x * 2), "out of torch with __deepcopy__"),
    "apply": (lambda x: x.clone().apply_(abs), "out of torch with apply_"),
    "map": (lambda x: torch.zeros(4, 5).map_(x, max), "out of torch with map_"),
    "tensor_split": (lambda x: x.tensor_split(x.argmax(1)), "out of torch with tensor_split"),
    "tensor_of_list": (lambda x: torch.tensor([x.mean(), x.sum()]), "torch.stack"),
    "as_tensor_of_lists": (lambda x: torch.as_tensor(data=[[1.0], [x.sum()]]), "torch.stack"),
    "new_tensor_of_list": (lambda x: x.new_tensor([x.mean()]), "torch.stack"),
    "index_of_list": (lambda x: x[:, [x[0].argmax(), x[1].argmax()]], "torch.stack"),
    "FloatTensor_of_list": (lambda x: torch.FloatTensor([x.mean()]), "Python number"),
    "LongTensor_of_list": (lambda x: torch.LongTensor([x.argmax()]), "Python number"),
    "mask": (lambda x: x[x > 0], "indexes with a mask"),
    "one_hot": (lambda x: F.one_hot(x.argmax(1)), "without num_classes"),
    "resized_out": (lambda x: torch.add(x, 1, out=torch.empty(0)), "resize"),
    "double": (lambda x: x.double() / 3, "float64"),
    "bytes": (lambda x: (x > 0).byte() * 200, "uint8"),
    "large_whole_numbers": (lambda x: x.argmax(1) + 2**24 + 1, "whole numbers beyond"),
    "whole_pooling": (lambda x: F.avg_pool2d(x.long()[None], 2), "on whole numbers"),
    "bits": (lambda x: (x * 2).view(torch.int32) > 0, "views torch.float32 as torch.int32"),
    "axis_of_a_number": (lambda x: x.sum().sort(), "lacks this form"),
    "own_generator": (lambda x: torch.rand(3, generator=torch.Generator()), "generator of its own"),
    "poisson": (lambda x: torch.poisson(x.abs()), "draws random numbers with poisson"),
    "missing": (torch.linalg.pinv, "lacks the operation aten.linalg_pinv"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_gives_the_reason_and_the_line(name):
    function, reason = REFUSED[name]
    x = torch.linspace(-2, 3, 20).reshape(4, 5)
    with pytest.raises(UntraceableError, match=rf"{reason}.*, at .*test_tracer\.py:\d+"):
        Compiled(lambda: function(x))


@pytest.mark.skipif(not hasattr(torch.overrides, "redispatch_function"), reason="older torch hides backward's calls")
def test_a_gradient_hook_that_leaves_torch_is_refused():
    x = torch.ones(3, requires_grad=True)

    def gradient():
        y = x * 2
        y.register_hook(lambda slope: torch.from_numpy(slope.numpy().clip(-1, 1)))
        return torch.autograd.grad((y * y).sum(), x)

    with pytest.raises(UntraceableError, match="out of torch with numpy"):
        Compiled(gradient)


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.view_as(x)

    @staticmethod
    def backward(ctx, slope):
        return -slope * ctx.saved_tensors[0]


def _hooked(x):
    y = x * 2
    y.register_hook(lambda slope: slope.clamp(-0.3, 0.3))
    return y.sin()


@torch.inference_mode()
def _in_inference_mode(x):
    y = x * 2
    return y.T.reshape(-1), y.T.contiguous().long(), F.linear(y, y).softmax(-1), F.layer_norm(y, [5])


def _with_new_data(x):
    y = torch.zeros(4, 5)
    y.data = x.detach() * 2
    return y + 1


FOLLOWED = {
    "custom_function": (_Reversed.apply, 2),
    "hook": (_hooked, 1),
    "checkpoint": (lambda x: checkpoint(torch.tanh, x, use_reentrant=False, preserve_rng_state=False), 1),
    "straight_through": (lambda x: x + (x.round() - x).detach(), 1),
    "known_zero_gradient": (lambda x: x.abs() * x, 2),
    "inference_mode": (_in_inference_mode, 0),
    "new_data": (_with_new_data, 0),
    "vmap_of_grad": (torch.vmap(torch.func.grad(lambda row: row.sin().prod())), 0),
    "lists_of_constants": (lambda x: x * torch.tensor([torch.ones(()) * 2]) * float(torch.arange(3).sum()), 1),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_it_follows(name):
    function, order = FOLLOWED[name]
    assert_agrees(function, lambda: torch.randn(4, 5), order=order)


def test_stored_tensors_change_when_the_program_runs_and_not_when_it_is_traced():
    stored, x = torch.zeros(2, 3), torch.tensor([1.0, 2, 3])

    def function():
        before = stored.clone()
        stored[1].mul_(0.5).add_(x)
        return before, stored + 1

    compiled = Compiled(function)
    assert not stored.any()
    compiled.run()
    before, after = compiled.run()
    assert before.tolist() == [[0, 0, 0], [1, 2, 3]]
    assert after.tolist() == [[1, 1, 1], [2.5, 4, 5.5]]
    assert stored.tolist() == [[0, 0, 0], [1.5, 3, 4.5]]


def _view(x, draws):
    """A view of `x`, chosen by a `random.Random`."""
    axis = draws.randrange(x.ndim)
    length = x.shape[axis]
    views = [
        x,
        x.transpose(axis, draws.randrange(x.ndim)),
        x.movedim(axis, 0)[draws.randrange(length) :: draws.choice([1, 2])].movedim(0, axis),
        x.narrow(axis, 0, draws.randint(1, length)),
        x.select(axis, draws.randrange(length)) if x.ndim > 1 else x.unsqueeze(axis),
        x.diagonal() if x.ndim > 1 else x,
        x.view(-1) if x.is_contiguous() else x,
    ]
    return draws.choice(views)


def _fitted(y, x):
    """Elements of `y` in the shape of `x`, in memory of their own."""
    return y.flatten().repeat(x.numel() // y.numel() + 1)[: x.numel()].view(x.shape)


STATEMENTS = [
    lambda x, y: x,
    lambda x, y: x.clone(),
    lambda x, y: x * 1,
    lambda x, y: x.contiguous(),
    lambda x, y: x.reshape(-1),
    lambda x, y: x + _fitted(y, x),
    lambda x, y: x.mean(0, keepdim=True).expand_as(x).clone(),
    lambda x, y: x.cumsum(0) / 2,
    lambda x, y: torch.cat([x, x], -1)[..., 1:],
    lambda x, y: torch.ones_like(x),
    lambda x, y: x.mul_(-0.5),
    lambda x, y: x.add_(_fitted(y, x)),
    lambda x, y: x.copy_(_fitted(y, x)),
    lambda x, y: x.copy_(y.mean()),
    lambda x, y: x.fill_(0.7),
    lambda x, y: x.masked_fill_(_fitted(y, x) > 0.123, 2),
]


@settings(max_examples=80)
@given(st.integers(0, 2**32), st.sampled_from([0, 1]))
def test_random_writes_through_views_follow_the_memory_of_torch(seed, order):
    def function(a, b):
        draws, tensors = random.Random(seed), [a * 2, b.clone(), torch.zeros(3, 4)]
        for _ in range(12):
            x, y = (_view(_view(draws.choice(tensors), draws), draws) for _ in range(2))
            tensors.append(draws.choice(STATEMENTS)(x, y))
        return tensors

    assert_agrees(function, lambda: torch.randn(2, 3, 4), lambda: torch.randn(9, 5).T, order=order)
