"""Compiled code gives what NumPy gives: values, dtypes, shapes, errors, and which arrays share memory."""

import ast
import importlib.util
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from envs.translator.array_cases import CASES, variables
from translating import compiled, same

from rollick.envs.translator.fleet import Fleet
from rollick.envs.translator.refusals import LimitError, RefusalError

SEEDS = range(1, 9)
NAMES = variables(0).keys()


def lines_of(text):
    return [line.strip() for line in text.strip().splitlines()]


def functions_for(lines, folder):
    """For each case, a function of an object that has the variables as its attributes."""
    source = ["import numpy as np"]
    for number, line in enumerate(lines):
        used = sorted({node.id for node in ast.walk(ast.parse(line)) if isinstance(node, ast.Name)} & NAMES)
        *statements, expression = line.split("; ")
        body = [*(f"{name} = given.{name}" for name in used), *statements, f"return {expression}"]
        source += [f"def case_{number}(given):", *(f"    {statement}" for statement in body)]
    path = folder / "cases.py"
    path.write_text("\n".join(source))
    spec = importlib.util.spec_from_file_location("cases", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return {f"case_{number}": getattr(module, f"case_{number}") for number in range(len(lines))}


def outcome(function, *args):
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return function(*args)
    except Exception as error:
        return error


def agree(expected, found):
    if isinstance(expected, Exception):  # some of NumPy's errors have private classes
        return type(found) in type(expected).__mro__[:-3]
    if type(expected) is not type(found):
        return False
    if isinstance(expected, tuple | list):
        return len(expected) == len(found) and all(map(agree, expected, found))
    if not isinstance(expected, np.ndarray | np.generic | float):
        return expected == found
    expected = np.asarray(expected)
    found = np.asarray(found)
    if expected.dtype != found.dtype or expected.shape != found.shape:
        return False
    if expected.dtype.kind != "f":
        return np.array_equal(expected, found)
    tolerance = 16 * np.finfo(expected.dtype).eps
    return np.allclose(expected, found, rtol=tolerance, atol=tolerance, equal_nan=True)


def differences(lines, folder):
    functions = functions_for(lines, folder)
    subjects = [SimpleNamespace(**variables(seed)) for seed in SEEDS]
    fleet = Fleet(subjects, functions, keeps_results=True)

    def run(i, name):
        fleet.call(i, name)
        return fleet.result(i)

    found = {}
    for line, (name, function) in zip(lines, functions.items(), strict=True):
        for i, seed in enumerate(SEEDS):
            expected = outcome(function, SimpleNamespace(**variables(seed)))
            result = outcome(run, i, name)
            if not agree(expected, result):
                found.setdefault(line, f"with seed {seed}, NumPy gives {expected!r} and compiled code {result!r}")
            if "; " in line:
                vars(subjects[i]).update(variables(seed))
                fleet.push([i])
    assert fleet.version == 1
    return found


@pytest.mark.parametrize("topic", CASES)
def test_compiled_code_agrees_with_numpy(topic, tmp_path, unoptimised):
    assert differences(lines_of(CASES[topic]), tmp_path) == {}


def test_muting_numpy_s_warnings_changes_nothing():
    def shares(a):
        with np.errstate(divide="ignore", invalid="ignore"):
            if a.size:
                ratios = a / a[0]
        return np.nan_to_num(ratios, posinf=9).tolist()

    assert same(shares, np.array([0.0, 2.0])) == [0.0, 9.0]


def raises_on_errors(a):
    with np.errstate(divide="raise"):
        return 1 / a


def writes_to_an_argument(a):
    _ = np.cumsum(a, out=a)


REFUSED = {
    "a with statement": raises_on_errors,
    "the argument out": writes_to_an_argument,
    "numpy.partition": lambda a: 1 if np.partition(a, 1)[0] else 0,
    "the dtype float16": lambda a: 1 if np.sqrt(a.astype(np.uint8))[0] else 0,
    "ndarray.tobytes": lambda a: 1 if a.tobytes() else 0,
    "several axes": lambda a: 1 if np.moveaxis(a, (0,), (0,))[0] else 0,
    "Fortran order": lambda a: 1 if np.zeros((2, 2), order="F")[0, 0] else 0,
    "anything but numbers": lambda a: 1 if np.full(2, "x")[0] else 0,
}


@pytest.mark.parametrize("construct", REFUSED)
def test_what_is_not_translated_is_refused_at_its_line(construct):
    with pytest.raises(RefusalError, match=construct) as refusal:
        compiled(REFUSED[construct], np.ones(3))
    line = refusal.value.lines[0]
    assert line.file == __file__
    assert "np." in line.text or "tobytes" in line.text


def test_a_handler_does_not_hide_a_limit():
    def zeros(shape):
        try:
            return np.zeros(shape).size
        except Exception:
            return 0

    with pytest.raises(LimitError, match="1 to 3 axes"):
        compiled(zeros, [1, 2, 3, 4]).call(0, "call")
