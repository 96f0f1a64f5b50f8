"""The stand-ins of pandas, run as plain Python, against pandas."""

import numpy as np
import pytest

pd = pytest.importorskip("pandas")

from envs.translator import table_calls  # noqa: E402

from rollick.envs.translator.library.registry import UnsupportedError  # noqa: E402
from rollick.envs.translator.library.table_dates import Timestamp  # noqa: E402
from rollick.envs.translator.library.table_frames import DataFrame  # noqa: E402
from rollick.envs.translator.library.table_series import Series  # noqa: E402


def stand_in(value):
    if isinstance(value, pd.DataFrame):
        return DataFrame.of(value)
    if isinstance(value, pd.Timestamp):
        return Timestamp.of(value)
    return Series.of(value) if isinstance(value, pd.Series) else value


def assert_same(found, expected, where):
    if isinstance(found, DataFrame):
        pd.testing.assert_frame_equal(found.restore(None), expected, check_freq=False, check_names=False, obj=where)
    elif isinstance(found, Series):
        pd.testing.assert_series_equal(found.restore(None), expected, check_freq=False, check_names=False, obj=where)
    elif isinstance(expected, np.ndarray | np.floating):
        assert type(found) is type(expected), where
        np.testing.assert_allclose(found, expected, rtol=1e-6, err_msg=where, strict=True)
    elif isinstance(found, Timestamp):
        assert found.restore(None) == expected, where
    else:
        assert repr(found) == repr(expected), where


@pytest.mark.parametrize("case", [case for case in table_calls.CASES if case not in table_calls.COMPILED])
def test_values_and_types_are_those_of_pandas(case):
    function, *arguments = table_calls.CASES[case]()
    results = function(*map(stand_in, arguments))
    for i, (found, expected) in enumerate(zip(results, function(*arguments), strict=True)):
        assert_same(found, expected, f"{function.__name__}[{i}]")


def outcome(read, *arguments):
    try:
        return read(*arguments)
    except KeyError:
        return "KeyError"


@pytest.mark.parametrize("seed", range(3))
def test_random_labels_and_slices_select_the_rows_that_pandas_does(seed):
    rng = np.random.default_rng(seed)
    drawn = rng.integers(0, 12, 8)
    for labels in (drawn, np.sort(drawn), np.sort(drawn)[::-1], range(2, 10), range(11, -5, -2)):
        df = table_calls.labelled(labels)
        frame = DataFrame.of(df)
        for start, stop, step in rng.integers((-1, -1, -2), (13, 13, 3), (25, 3)).tolist():
            for key in (start, slice(start, stop, step or None), slice(None, stop, step or None), [start, stop]):
                expected = outcome(df.volume.loc.__getitem__, key)
                assert_same(outcome(frame.volume.loc.__getitem__, key), expected, f"{labels} {key}")


def test_columns_of_numbers_are_not_copied():
    df = pd.DataFrame(np.arange(12.0).reshape(4, 3), columns=list("abc"))
    frame = DataFrame.of(df)
    assert np.shares_memory(frame.iloc[1:]["b"].values, df.values)
    assert np.shares_memory(frame.values, df.values)


def test_equal_tables_share_their_constants():
    first, second = (DataFrame.of(table_calls.market())._table for _ in range(2))
    assert first["tic"].symbols is second["tic"].symbols


@pytest.mark.parametrize(
    ("statement", "construct"),
    [
        ("df.loc[0, 'close'] = 1", "a change"),
        ("df['new'] = 1", "a change"),
        ("column = df.close; column *= 2", "a change"),
        ("df.unread[0]", "dtype Int64"),
        ("df.values", "strings or dates"),
        ("df.close[1:] - df.close[:-1]", "labels differ"),
        ("df.volume // 0", "by zero"),
        ("df.date == 5", "one value at a time"),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_what_would_differ_from_pandas_is_refused(statement, construct):
    with pytest.raises(UnsupportedError, match=construct):
        exec(statement, {"df": DataFrame.of(table_calls.market())})
