"""The common functions of the module `statistics`, within rounding of its exact sums."""

import math
import statistics
from typing import Any

from rollick.envs.translator.library.registry import replaces, unsupported


def _numbers(data: Any, least: int) -> Any:
    numbers = list(data)
    if len(numbers) < least:
        raise statistics.StatisticsError("there are too few data points")
    return numbers


def _require_pythons(number: Any) -> None:
    if type(number) is not int and type(number) is not float:
        unsupported("the module statistics on NumPy's numbers", "Use NumPy's function of that name.")


@replaces(statistics.fmean)
def _fmean(data: Any) -> Any:
    numbers = _numbers(data, 1)
    return math.fsum(numbers) / len(numbers)


@replaces(statistics.mean)
def _mean(data: Any) -> Any:
    numbers = _numbers(data, 1)
    total = sum(numbers)
    _require_pythons(total)
    if isinstance(total, int) and total % len(numbers) == 0:
        return total // len(numbers)
    return _fmean(numbers)


@replaces(statistics.median)
def _median(data: Any) -> Any:
    numbers = sorted(_numbers(data, 1))
    middle = len(numbers) // 2
    return numbers[middle] if len(numbers) % 2 else (numbers[middle - 1] + numbers[middle]) / 2


def _deviation(data: Any, lost_degrees: int) -> Any:
    numbers = _numbers(data, 1 + lost_degrees)
    _require_pythons(sum(numbers))
    shifted = [number - numbers[0] for number in numbers]  # so that equal numbers give exactly 0
    mean = _fmean(shifted)
    return math.sqrt(math.fsum([(number - mean) ** 2 for number in shifted]) / (len(numbers) - lost_degrees))


replaces(statistics.stdev)(lambda data: _deviation(data, 1))
replaces(statistics.pstdev)(lambda data: _deviation(data, 0))
