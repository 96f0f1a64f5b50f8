"""The cache of machine code: shared, damaged, and on a full disk."""

import errno
import os
import warnings
from pathlib import Path

import numba
import pytest

from rollick.kernels import cache, jit


def halve(x):
    return x / 2


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kernels"


def as_in_a_new_process(folder):
    dispatcher = numba.njit(halve)
    dispatcher._cache = cache.KernelCache(folder, halve)
    return dispatcher


def assert_stored(folder, *arguments):
    later = as_in_a_new_process(folder)
    for argument in arguments:
        later.compile((numba.typeof(argument),))
        assert later(argument) == argument / 2
    assert (len(later.stats.cache_hits), len(later.stats.cache_misses)) == (len(arguments), 0)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: data[:500] + bytes(500) + data[1000:],
    ],
)
def test_a_damaged_file_is_named_and_made_again(folder, spoil):
    as_in_a_new_process(folder)(3.0)
    (file,) = folder.iterdir()
    file.write_bytes(spoil(file.read_bytes()))
    with pytest.warns(UserWarning, match="are damaged") as caught:
        assert as_in_a_new_process(folder)(3.0) == 1.5
    assert str(folder) in str(caught[0].message)
    assert_stored(folder, 3.0)


@pytest.mark.parametrize("others_argument", [3.0, 3j])
def test_a_process_may_store_while_another_is_storing(folder, monkeypatch, others_argument):
    replace = os.replace

    def let_the_other_go_first(source, target):
        monkeypatch.setattr(os, "replace", replace)
        as_in_a_new_process(folder)(others_argument)
        replace(source, target)

    monkeypatch.setattr(os, "replace", let_the_other_go_first)
    as_in_a_new_process(folder)(3.0)
    assert_stored(folder, *{3.0, others_argument})


def test_code_for_other_types_is_never_run(folder):
    as_in_a_new_process(folder)(3.0)
    (for_floats,) = folder.iterdir()
    as_in_a_new_process(folder)(3j)
    (for_complex,) = set(folder.iterdir()) - {for_floats}
    for_complex.write_bytes(for_floats.read_bytes())
    assert as_in_a_new_process(folder)(3j) == 1.5j
    assert_stored(folder, 3j)


def test_a_full_disk_is_one_warning_and_leaves_no_file(folder, monkeypatch):
    def write_nothing(path, data):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_nothing)
    dispatcher = as_in_a_new_process(folder)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert (dispatcher(3.0), dispatcher(3j)) == (1.5, 1.5j)
    (warning,) = caught
    assert f"{folder} (No space left on device)" in str(warning.message)
    assert not list(folder.iterdir())


def test_functions_that_share_a_name_do_not_share_code():
    def adding(amount):
        return jit.kernel(lambda x: x + amount)

    assert (adding(1)(0), adding(2)(0)) == (1, 2)


def test_the_folder_may_be_given_with_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "~/compiled")
    assert jit.cache_folder.__wrapped__().parent == tmp_path / "compiled" / "rollick"
