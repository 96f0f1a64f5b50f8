"""Activations, softmax and losses, each with the operation that autograd uses for its gradient."""

import math
from typing import Any

from rollick.engines.fused.arrays import Places, along, mean, reduce, total
from rollick.engines.fused.graph import Value
from rollick.engines.fused.rules.pointwise import sign
from rollick.engines.fused.rules.registry import Call, rule, simple_rules

_ROOT_HALF = math.sqrt(0.5)
_GELU_SCALE, _GELU_CUBE = math.sqrt(2 / math.pi), 0.044715
_NONE, _MEAN, _SUM = range(3)  # torch's numbers for a loss's reduction


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return (x * input_scale).apply("elu", alpha * scale, scale / input_scale)


def _elu_backward(slope: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value) -> Value:
    below = x + alpha * scale if is_result else (x * input_scale).apply("exp") * (alpha * scale)
    return slope * (x <= 0).choose(below * input_scale, scale)


def _celu(x: Value, alpha: float = 1) -> Value:
    return (x > 0).choose(x, (x / alpha).apply("expm1") * alpha)


def _gelu_parts(x: Value, approximate: str) -> tuple[Value, Value]:
    """The factor of x, and its derivative."""
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its relative accuracy far below zero.
        factor = (x * (x * x).apply("multiply_add", 2 * _GELU_SCALE * _GELU_CUBE, 2 * _GELU_SCALE)).apply("sigmoid")
        inner_slope = (x * x).apply("multiply_add", 6 * _GELU_SCALE * _GELU_CUBE, 2 * _GELU_SCALE)
        return factor, inner_slope * (factor * (1 - factor))
    density = (x * x * -0.5).apply("exp") * (1 / math.sqrt(2 * math.pi))
    return (x * _ROOT_HALF).apply("erf").apply("multiply_add", 0.5, 0.5), density


def _gelu_backward(slope: Value, x: Value, approximate: str = "none") -> Value:
    factor, factor_slope = _gelu_parts(x, approximate)
    return slope * x.apply("multiply_add", factor_slope, factor)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return (x * beta > threshold).choose(x, (x * beta).apply("exp").apply("log1p") / beta)


def _log_sigmoid(x: Value) -> Value:
    return x.apply("minimum", 0) - (-abs(x)).apply("exp").apply("log1p")


def _mish_backward(slope: Value, x: Value) -> Value:
    tanh = _softplus(x).apply("tanh")
    return slope * (tanh + (x * x.apply("sigmoid")).apply("tanh_backward", tanh))


def _hardsigmoid(x: Value) -> Value:
    return (x + 3).apply("clamp", 0, 6) / 6


def _halves(x: Value, axis: int) -> tuple[Value, Value]:
    half = x.shape[axis] // 2
    return x.narrow(axis, 0, half), x.narrow(axis, half, half).apply("sigmoid")


def _glu_backward(slope: Value, x: Value, axis: int) -> Value:
    (signal, gate), result = _halves(x, axis), x.graph.blank(x.shape)
    x.graph.write(result.narrow(axis, 0, signal.shape[axis]), slope * gate)
    x.graph.write(result.narrow(axis, signal.shape[axis], signal.shape[axis]), slope * signal * gate * (1 - gate))
    return result


simple_rules(
    elu=_elu,
    elu_backward=_elu_backward,
    celu=_celu,
    gelu=lambda x, approximate="none": x * _gelu_parts(x, approximate)[0],
    gelu_backward=_gelu_backward,
    silu=lambda x: x * x.apply("sigmoid"),
    silu_backward=lambda slope, x: slope * x.apply("sigmoid") * x.apply("multiply_add", 1 - x.apply("sigmoid"), 1),
    mish=lambda x: x * _softplus(x).apply("tanh"),
    mish_backward=_mish_backward,
    softplus=_softplus,
    softplus_backward=lambda slope, x, beta, edge: (x * beta > edge).choose(slope, slope * (x * beta).apply("sigmoid")),
    leaky_relu=lambda x, leak=0.01: (x > 0).choose(x, x * leak),
    leaky_relu_backward=lambda slope, x, leak, is_result: (x > 0).choose(slope, slope * leak),
    _prelu_kernel=lambda x, leak: (x > 0).choose(x, x * leak),
    _prelu_kernel_backward=lambda slope, x, leak: ((x > 0).choose(slope, slope * leak), (x > 0).choose(0, slope * x)),
    threshold=lambda x, edge, value: (x <= edge).choose(value, x),
    hardtanh=lambda x, low=-1, high=1: x.apply("clamp", low, high),
    hardtanh_backward=lambda slope, x, low, high: (x >= high).choose(0, slope.apply("threshold_backward", x, low)),
    hardsigmoid=_hardsigmoid,
    hardsigmoid_backward=lambda slope, x: (abs(x) < 3).choose(slope / 6, 0),
    hardswish=lambda x: x * _hardsigmoid(x),
    hardswish_backward=lambda slope, x: (x <= -3).choose(0, (x < 3).choose(slope * (x / 3 + 0.5), slope)),
    hardshrink=lambda x, edge=0.5: (abs(x) <= edge).choose(0, x),
    hardshrink_backward=lambda slope, x, edge: slope.apply("threshold_backward", abs(x), edge),
    softshrink=lambda x, edge=0.5: x - x.apply("clamp", -edge, edge),
    softshrink_backward=lambda slope, x, edge: slope.apply("threshold_backward", abs(x), edge),
    log_sigmoid_forward=lambda x: (_log_sigmoid(x), (-abs(x)).apply("exp")),
    log_sigmoid_backward=lambda slope, x, buffer: slope * (-x).apply("sigmoid"),
    glu=lambda x, axis=-1: _halves(x, axis)[0] * _halves(x, axis)[1],
    glu_backward=_glu_backward,
)


def _below_top(x: Value, axis: int) -> Value:
    return x - reduce("max", x, axis, keep=True)


def softmax(x: Value, axis: int, *options: Any) -> Value:
    powers = _below_top(x, axis).apply("exp")
    return powers / total(powers, axis, keep=True)


def safe_softmax(x: Value, axis: int, *options: Any) -> Value:
    """Zero where every entry is minus infinity."""
    return reduce("max", x, axis, keep=True).apply("eq", -math.inf).choose(0, softmax(x, axis))


def softmax_backward(slope: Value, y: Value, axis: int, *options: Any) -> Value:
    return y * (slope - total(slope * y, axis, keep=True))


def _log_softmax(x: Value, axis: int, *options: Any) -> Value:
    shifted = _below_top(x, axis)
    return shifted - total(shifted.apply("exp"), axis, keep=True).apply("log")


simple_rules(
    _softmax=softmax,
    _safe_softmax=safe_softmax,
    _softmax_backward_data=softmax_backward,
    _log_softmax=_log_softmax,
    _log_softmax_backward_data=lambda slope, y, axis, dtype: slope - y.apply("exp") * total(slope, axis, keep=True),
)


def _reduced(losses: Value, reduction: int) -> Value:
    return losses if reduction == _NONE else mean(losses) if reduction == _MEAN else total(losses)


def _spread(slope: Value, slopes: Value, reduction: int) -> Value:
    return slopes * (slope / slopes.size if reduction == _MEAN else slope)


def _huber(error: Value, delta: float) -> Value:
    held = error.apply("clamp", -delta, delta)
    return held * held.apply("multiply_add", -0.5, error)


def _smooth_l1(x: Value, target: Value, reduction: int = _MEAN, beta: float = 1) -> Value:
    return _reduced(_huber(x - target, beta) / beta if beta else abs(x - target), reduction)


def _smooth_l1_backward(slope: Value, x: Value, target: Value, reduction: int, beta: float) -> Value:
    return _spread(slope, (x - target).apply("clamp", -beta, beta) / beta if beta else sign(x - target), reduction)


def _weighted(losses: Value, weight: Value | None) -> Value:
    return losses if weight is None else losses * weight


def _cross_entropy(p: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN) -> Value:
    log_p, log_q = (log.apply("maximum", -100) for log in (p.apply("log"), (-p).apply("log1p")))
    return _reduced(_weighted((target - 1) * log_q - target * log_p, weight), reduction)


def _cross_entropy_backward(
    slope: Value, p: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN
) -> Value:
    return _spread(slope, _weighted((p - target) / (p * (1 - p)).apply("maximum", 1e-12), weight), reduction)


def _cross_entropy_with_logits(
    x: Value, target: Value, weight: Value | None = None, positive: Value | None = None, reduction: int = _MEAN
) -> Value:
    log_p = _log_sigmoid(x) if positive is None else _log_sigmoid(x) * ((positive - 1) * target + 1)
    return _reduced(_weighted((1 - target) * x - log_p, weight), reduction)


simple_rules(
    mse_loss=lambda x, target, reduction=_MEAN: _reduced((x - target) * (x - target), reduction),
    mse_loss_backward=lambda slope, x, target, reduction: _spread(slope, (x - target) * 2, reduction),
    smooth_l1_loss=_smooth_l1,
    smooth_l1_loss_backward=_smooth_l1_backward,
    huber_loss=lambda x, target, reduction=_MEAN, delta=1: _reduced(_huber(x - target, delta), reduction),
    huber_loss_backward=lambda slope, x, target, reduction, delta: _spread(
        slope, (x - target).apply("clamp", -delta, delta), reduction
    ),
    binary_cross_entropy=_cross_entropy,
    binary_cross_entropy_backward=_cross_entropy_backward,
    binary_cross_entropy_with_logits=_cross_entropy_with_logits,
)


def _classes(x: Value, target: Value, weight: Value | None, ignored: int) -> tuple[Places, Value]:
    """Where each target's class lies in `x`, and its weight. Both have an axis of length 1 for that of the classes."""
    axis = min(1, x.ndim - 1)
    target = target.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])
    counts = target.apply("ne", ignored)
    index = counts.choose(target, 0)
    weights = counts if weight is None else counts * Places(weight.shape, [index]).take(weight)
    return along(x.shape, axis, index), weights


@rule("nll_loss_forward", "nll_loss2d_forward")
def _nll(
    call: Call, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> tuple[Value, Value]:
    places, weights = _classes(x, target, weight, ignored)
    losses = weights.choose(-places.take(x) * weights, 0)
    if reduction == _NONE:
        return losses.reshape(*call.result[0].shape), call.graph.constant(0)
    return total(losses) / (total(weights) if reduction == _MEAN else 1), total(weights)


@rule("nll_loss_backward", "nll_loss2d_backward")
def _nll_backward(
    call: Call, slope: Value, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int, whole: Value
) -> Value:
    places, weights = _classes(x, target, weight, ignored)
    slope = slope.reshape(*weights.shape) if reduction == _NONE else slope / whole if reduction == _MEAN else slope
    return places.put(0, target.reshape(*weights.shape).apply("ne", ignored).choose(-weights * slope, 0))
