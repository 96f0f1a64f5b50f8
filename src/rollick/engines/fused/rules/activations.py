"""Activations and softmax, each with the operation that autograd uses for its gradient.

`grad` is the gradient by the result, and `y` the result itself.
"""

import math

from rollick.engines.fused.arrays import reduce, total
from rollick.engines.fused.graph import Value
from rollick.engines.fused.rules.registry import simple_rules

_ROOT_HALF = math.sqrt(0.5)
_GELU_SCALE = math.sqrt(2 / math.pi)
_GELU_CUBE = 0.044715


def _elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    return (x * input_scale).apply("elu", alpha * scale, scale / input_scale)


def _elu_backward(grad: Value, alpha: float, scale: float, input_scale: float, is_result: bool, x: Value) -> Value:
    """With `is_result`, `x` is the ELU's result in place of its input."""
    below = x + alpha * scale if is_result else (x * input_scale).apply("exp") * (alpha * scale)
    return grad * (x <= 0).choose(below * input_scale, scale)


def _celu(x: Value, alpha: float = 1) -> Value:
    return (x > 0).choose(x, (x / alpha).apply("expm1") * alpha)


def _gelu_parts(x: Value, approximate: str) -> tuple[Value, Value]:
    """The factor that GELU multiplies x by, and that factor's derivative."""
    if approximate == "tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its relative accuracy far below zero.
        factor = (x * (x * x).apply("multiply_add", 2 * _GELU_SCALE * _GELU_CUBE, 2 * _GELU_SCALE)).apply("sigmoid")
        inner_derivative = (x * x).apply("multiply_add", 6 * _GELU_SCALE * _GELU_CUBE, 2 * _GELU_SCALE)
        return factor, inner_derivative * (factor * (1 - factor))
    density = (x * x * -0.5).apply("exp") * (1 / math.sqrt(2 * math.pi))
    return (x * _ROOT_HALF).apply("erf").apply("multiply_add", 0.5, 0.5), density


def _gelu_backward(grad: Value, x: Value, approximate: str = "none") -> Value:
    factor, derivative = _gelu_parts(x, approximate)
    return grad * x.apply("multiply_add", derivative, factor)


def _softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    return (x * beta > threshold).choose(x, (x * beta).apply("exp").apply("log1p") / beta)


def log_sigmoid(x: Value) -> Value:
    """log(sigmoid(x)), in a form that overflows for no x."""
    return x.apply("minimum", 0) - (-abs(x)).apply("exp").apply("log1p")


def _mish_backward(grad: Value, x: Value) -> Value:
    tanh = _softplus(x).apply("tanh")
    return grad * (tanh + (x * x.apply("sigmoid")).apply("tanh_backward", tanh))


def _hardsigmoid(x: Value) -> Value:
    return (x + 3).apply("clamp", 0, 6) / 6


def _glu_parts(x: Value, axis: int) -> tuple[Value, Value]:
    """The first half of `x` along an axis, and the sigmoid of the second."""
    half = x.shape[axis] // 2
    return x.narrow(axis, 0, half), x.narrow(axis, half, half).apply("sigmoid")


def _glu(x: Value, axis: int = -1) -> Value:
    signal, gate = _glu_parts(x, axis)
    return signal * gate


def _glu_backward(grad: Value, x: Value, axis: int) -> Value:
    signal, gate = _glu_parts(x, axis)
    half = signal.shape[axis]
    result = x.graph.blank(x.shape)
    x.graph.write(result.narrow(axis, 0, half), grad * gate)
    x.graph.write(result.narrow(axis, half, half), grad * signal * gate * (1 - gate))
    return result


simple_rules(
    elu=_elu,
    elu_backward=_elu_backward,
    celu=_celu,
    gelu=lambda x, approximate="none": x * _gelu_parts(x, approximate)[0],
    gelu_backward=_gelu_backward,
    silu=lambda x: x * x.apply("sigmoid"),
    silu_backward=lambda grad, x: grad * x.apply("sigmoid") * x.apply("multiply_add", 1 - x.apply("sigmoid"), 1),
    mish=lambda x: x * _softplus(x).apply("tanh"),
    mish_backward=_mish_backward,
    softplus=_softplus,
    softplus_backward=lambda grad, x, beta, edge: (x * beta > edge).choose(grad, grad * (x * beta).apply("sigmoid")),
    leaky_relu=lambda x, leak=0.01: (x > 0).choose(x, x * leak),
    leaky_relu_backward=lambda grad, x, leak, is_result: (x > 0).choose(grad, grad * leak),
    _prelu_kernel=lambda x, leak: (x > 0).choose(x, x * leak),
    _prelu_kernel_backward=lambda grad, x, leak: ((x > 0).choose(grad, grad * leak), (x > 0).choose(0, grad * x)),
    threshold=lambda x, edge, value: (x <= edge).choose(value, x),
    hardtanh=lambda x, low=-1, high=1: x.apply("clamp", low, high),
    hardtanh_backward=lambda grad, x, low, high: (x >= high).choose(0, grad.apply("threshold_backward", x, low)),
    hardsigmoid=_hardsigmoid,
    hardsigmoid_backward=lambda grad, x: (abs(x) < 3).choose(grad / 6, 0),
    hardswish=lambda x: x * _hardsigmoid(x),
    hardswish_backward=lambda grad, x: (x <= -3).choose(0, (x < 3).choose(grad * (x / 3 + 0.5), grad)),
    hardshrink=lambda x, edge=0.5: (abs(x) <= edge).choose(0, x),
    hardshrink_backward=lambda grad, x, edge: grad.apply("threshold_backward", abs(x), edge),
    softshrink=lambda x, edge=0.5: x - x.apply("clamp", -edge, edge),
    softshrink_backward=lambda grad, x, edge: grad.apply("threshold_backward", abs(x), edge),
    log_sigmoid_forward=lambda x: (log_sigmoid(x), (-abs(x)).apply("exp")),
    log_sigmoid_backward=lambda grad, x, buffer: grad * (-x).apply("sigmoid"),
    glu=_glu,
    glu_backward=_glu_backward,
)


def _minus_max(x: Value, axis: int) -> Value:
    return x - reduce("max", x, axis, keep=True)


def softmax(x: Value, axis: int, *options: object) -> Value:
    """The softmax along an axis. Torch's further options only choose a type."""
    powers = _minus_max(x, axis).apply("exp")
    return powers / total(powers, axis, keep=True)


def safe_softmax(x: Value, axis: int, *options: object) -> Value:
    """The softmax along an axis, but zero where every entry is minus infinity."""
    return reduce("max", x, axis, keep=True).apply("eq", -math.inf).choose(0, softmax(x, axis))


def softmax_backward(grad: Value, y: Value, axis: int, *options: object) -> Value:
    """The gradient by the input of a softmax whose result was `y`."""
    return y * (grad - total(grad * y, axis, keep=True))


def _log_softmax(x: Value, axis: int, *options: object) -> Value:
    shifted = _minus_max(x, axis)
    return shifted - total(shifted.apply("exp"), axis, keep=True).apply("log")


simple_rules(
    _softmax=softmax,
    _safe_softmax=safe_softmax,
    _softmax_backward_data=softmax_backward,
    _log_softmax=_log_softmax,
    _log_softmax_backward_data=lambda grad, y, axis, dtype: grad - y.apply("exp") * total(grad, axis, keep=True),
)
