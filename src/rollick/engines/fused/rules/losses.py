"""Torch's loss functions, each with the operation that autograd uses for its gradient.

`grad` is the gradient by the loss.
"""

from rollick.engines.fused.arrays import Places, along, mean, total
from rollick.engines.fused.graph import Value
from rollick.engines.fused.rules.activations import log_sigmoid
from rollick.engines.fused.rules.pointwise import sign
from rollick.engines.fused.rules.registry import Call, rule, simple_rules

_NONE, _MEAN, _SUM = range(3)  # torch's numbers for a loss's reduction


def _reduced(losses: Value, reduction: int) -> Value:
    if reduction == _NONE:
        return losses
    return mean(losses) if reduction == _MEAN else total(losses)


def _through_reduction(grad: Value, derivatives: Value, reduction: int) -> Value:
    """The gradient by a loss's input, from the derivative of each element's own loss."""
    if reduction == _MEAN:
        grad = grad / derivatives.size
    return derivatives * grad


def _weighted(losses: Value, weight: Value | None) -> Value:
    return losses if weight is None else losses * weight


def _huber(error: Value, delta: float) -> Value:
    clamped = error.apply("clamp", -delta, delta)
    return clamped * clamped.apply("multiply_add", -0.5, error)


def _huber_backward(grad: Value, x: Value, target: Value, reduction: int, delta: float) -> Value:
    return _through_reduction(grad, (x - target).apply("clamp", -delta, delta), reduction)


def _smooth_l1(x: Value, target: Value, reduction: int = _MEAN, beta: float = 1) -> Value:
    error = x - target
    losses = _huber(error, beta) / beta if beta else abs(error)
    return _reduced(losses, reduction)


def _smooth_l1_backward(grad: Value, x: Value, target: Value, reduction: int, beta: float) -> Value:
    error = x - target
    derivatives = error.apply("clamp", -beta, beta) / beta if beta else sign(error)
    return _through_reduction(grad, derivatives, reduction)


def _cross_entropy(p: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN) -> Value:
    logs = p.apply("log"), (-p).apply("log1p")
    log_p, log_q = (log.apply("maximum", -100) for log in logs)  # torch has this floor too
    return _reduced(_weighted((target - 1) * log_q - target * log_p, weight), reduction)


def _cross_entropy_backward(
    grad: Value, p: Value, target: Value, weight: Value | None = None, reduction: int = _MEAN
) -> Value:
    derivatives = (p - target) / (p * (1 - p)).apply("maximum", 1e-12)
    return _through_reduction(grad, _weighted(derivatives, weight), reduction)


def _cross_entropy_with_logits(
    x: Value, target: Value, weight: Value | None = None, pos_weight: Value | None = None, reduction: int = _MEAN
) -> Value:
    log_p = log_sigmoid(x)
    if pos_weight is not None:
        log_p = log_p * ((pos_weight - 1) * target + 1)
    return _reduced(_weighted((1 - target) * x - log_p, weight), reduction)


simple_rules(
    mse_loss=lambda x, target, reduction=_MEAN: _reduced((x - target) * (x - target), reduction),
    mse_loss_backward=lambda grad, x, target, reduction: _through_reduction(grad, (x - target) * 2, reduction),
    smooth_l1_loss=_smooth_l1,
    smooth_l1_loss_backward=_smooth_l1_backward,
    huber_loss=lambda x, target, reduction=_MEAN, delta=1: _reduced(_huber(x - target, delta), reduction),
    huber_loss_backward=_huber_backward,
    binary_cross_entropy=_cross_entropy,
    binary_cross_entropy_backward=_cross_entropy_backward,
    binary_cross_entropy_with_logits=_cross_entropy_with_logits,
)


def _classes(x: Value, target: Value, weight: Value | None, ignore_index: int) -> tuple[Places, Value]:
    """Where each target's class lies in `x`, and its weight. Both have an axis of length 1 for that of the classes."""
    axis = min(1, x.ndim - 1)
    target = target.reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])
    is_counted = target.apply("ne", ignore_index)
    index = is_counted.choose(target, 0)
    weights = is_counted
    if weight is not None:
        weights = is_counted * Places(weight.shape, [index]).take(weight)
    return along(x.shape, axis, index), weights


@rule("nll_loss_forward", "nll_loss2d_forward")
def _nll(
    call: Call, x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: int
) -> tuple[Value, Value]:
    """The negative log-likelihood, and the total weight of its targets."""
    places, weights = _classes(x, target, weight, ignore_index)
    losses = weights.choose(-places.take(x) * weights, 0)
    if reduction == _NONE:
        return losses.reshape(*call.result[0].shape), call.graph.constant(0)
    loss = total(losses)
    total_weight = total(weights)
    if reduction == _MEAN:
        loss = loss / total_weight
    return loss, total_weight


@rule("nll_loss_backward", "nll_loss2d_backward")
def _nll_backward(
    call: Call, grad: Value, x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: int,
    total_weight: Value,
) -> Value:  # fmt: skip
    places, weights = _classes(x, target, weight, ignore_index)
    if reduction == _NONE:
        grad = grad.reshape(*weights.shape)
    elif reduction == _MEAN:
        grad = grad / total_weight
    is_counted = target.reshape(*weights.shape).apply("ne", ignore_index)
    return places.put(0, is_counted.choose(-weights * grad, 0))
