"""Compiled code gives what NumPy gives: values, dtypes, shapes, errors, and which arrays share memory."""

import ast
import importlib.util
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from envs.translator.array_cases import CASES, variables

from rollick.envs.translator.fleet import Fleet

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

    def compiled(i, name):
        fleet.call(i, name)
        return fleet.result(i)

    found = {}
    for line, (name, function) in zip(lines, functions.items(), strict=True):
        for i, seed in enumerate(SEEDS):
            expected = outcome(function, SimpleNamespace(**variables(seed)))
            result = outcome(compiled, i, name)
            if not agree(expected, result):
                found.setdefault(line, f"with seed {seed}, NumPy gives {expected!r} and compiled code {result!r}")
            if "; " in line:
                vars(subjects[i]).update(variables(seed))
                fleet.push([i])
    assert fleet.version == 1
    return found


@pytest.mark.parametrize("topic", CASES)
def test_compiled_code_agrees_with_numpy(topic, tmp_path):
    assert differences(lines_of(CASES[topic]), tmp_path) == {}
