"""Compiled reading of pandas tables, and compiled dates, against pandas and `datetime`."""

import copy
import datetime as dt
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from translating import compiled

from rollick.envs.translator.fleet import Fleet
from rollick.envs.translator.refusals import LimitError, RefusalError

pd = pytest.importorskip("pandas")

from envs.translator import table_calls  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("unoptimised")]


def check(function, *args, times=1):
    fleet = compiled(function, *args)
    for _ in range(times):
        fleet.check(0, "call")
    assert "left out" not in repr(fleet.result(0))
    return fleet


@pytest.mark.parametrize("case", table_calls.COMPILED)
def test_values_and_types_are_those_of_pandas(case):
    check(*table_calls.CASES[case]())


def calendar(clock):
    clock.now += dt.timedelta(days=clock.step, hours=clock.step / 7, minutes=-3)
    clock.step += 1
    now = clock.now
    day = now.date()
    span = now - dt.datetime(2000, 2, 29, 12)
    return (
        (now.year, now.month, now.day, now.hour, now.minute, now.second, now.microsecond),
        (now.weekday(), day.isoweekday(), day.toordinal(), now.isocalendar()[1], now.timetuple().tm_yday),
        (now.replace(day=1, hour=0), day - span, day - dt.date(1970, 1, 1), span + now, copy.deepcopy(now)),
        (span.days, span.seconds, span.total_seconds(), -span, span * 3, span // dt.timedelta(hours=1), bool(span)),
        (dt.timedelta(hours=1) * (clock.step / 4), span % dt.timedelta(days=1), span / dt.timedelta(days=1)),
        (now < clock.end, now == day, day in clock.holidays, isinstance(now, dt.date), isinstance(day, dt.datetime)),
        (now.strftime("%Y-%j"), f"{day} {now:%H}", max(now, clock.end), now is None),
    )


def test_dates_count_as_in_python():
    holidays = {dt.date(1899, 12, 25), dt.date(1899, 12, 27)}
    clock = SimpleNamespace(now=dt.datetime(1899, 12, 25, 6), end=dt.datetime(1950, 1, 1), step=0, holidays=holidays)
    check(calendar, clock, times=320)


def dated(df, zoned, clock):
    clock.i += 1
    i = clock.i
    now = df.index[i]
    local = zoned.iloc[i]
    return (
        (now.day_of_week, now.day_of_year, now.week, now.quarter, now.days_in_month, now.is_month_end, now.day_name()),
        (now.value, now.timestamp(), now.normalize(), now.to_pydatetime(), now - df.index[0], pd.Timestamp(now.date())),
        (df.loc[now - pd.Timedelta(hours=7), "x"], df.x[now : now + pd.Timedelta(i, "h")].sum()),
        (now >= pd.Timestamp("2024-03-01"), df.text.iloc[i] > "2024-03"),
        (df.index.hour[i], df.index.searchsorted(now + dt.timedelta(minutes=1)), (df.index < "2024-03-01").sum()),
        (local, local.hour, zoned.dt.day.iloc[i], zoned.max(), zoned.iloc[i : i + 2], local - zoned.iloc[0]),
        (df.day.iloc[i].month, (df.day == now.date()).sum(), pd.to_datetime(df.text.iloc[i]).day),
        (dt.datetime.strptime(df.text.iloc[i], "%Y-%m-%d").weekday(), (df.text < "2024-03").sum()),
        (pd.isna(df.gap.iloc[i]), df.gap.iloc[i], df.gap.iloc[i] < now, pd.notna(df.x.iloc[i]), pd.isnull(None)),
    )


def test_dates_of_a_table_are_those_of_pandas():
    index = pd.date_range("2024-02-25", periods=60, freq="7h")
    df = pd.DataFrame({"x": np.arange(60.0), "day": index.date, "text": index.strftime("%Y-%m-%d")}, index)
    df["gap"] = index.where(index.hour > 8)
    zoned = pd.Series(pd.date_range("2024-03-29", periods=60, freq="3h", tz="Europe/Berlin"))
    check(dated, df, zoned, SimpleNamespace(i=0), times=50)


class Market(gym.Env):
    """It keeps a row, a window and a date of its table between steps."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (4,), np.float32)

    def __init__(self, df):
        self.df = df
        self.action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = int(self.np_random.integers(10, len(self.df) - 100))
        self.window = self.df.iloc[self.t - 10 : self.t]
        return self._observe(), {}

    def _observe(self):
        self.row = self.df.iloc[self.t]
        self.now = self.df.date[self.t]
        self.name = self.row["tic"]
        recent = self.df["price"].values[self.t - 5 : self.t]
        return np.array([self.row.price, recent.mean(), self.window["price"].max(), self.now.hour], np.float32)

    def step(self, action):
        before = self.row["price"]
        self.t += 1
        reward = (action - 1) * (self.df.loc[self.t, "price"] - before)
        return self._observe(), reward, self.name == "c", False, {"date": self.now}


def long_table(n):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "date": pd.date_range("2020-01-01", periods=n, freq="min"),
            "tic": rng.choice(["a", "b", "c"], n),
            "price": rng.random(n),
            "unread": pd.array(rng.integers(0, 9, n), "Int64"),
        }
    )


def test_environments_share_a_long_table_and_keep_parts_of_it():
    df = long_table(100_000)
    envs = [Market(df) for _ in range(8)]
    for seed, env in enumerate(envs):
        env.reset(seed=seed)
    fleet = Fleet(envs, {"step": lambda env: env.step(2), "reset": lambda env: env.reset()}, keeps_results=True)
    version = fleet.version
    for name in ("step", "reset", "step", "step"):
        fleet.check(3, name)
    env = envs[3]
    assert env.df is df
    pd.testing.assert_series_equal(env.row, df.iloc[env.t])
    pd.testing.assert_frame_equal(env.window, df.iloc[env.t - 12 : env.t - 2])

    state = fleet.state(3)
    assert len(repr(state)) < 10_000
    fleet.call(3, "step")
    expected = fleet.result(3)
    fleet.set_state(5, state)
    fleet.check(5, "step")
    assert repr(fleet.result(5)) == repr(expected)
    assert fleet.version <= version + 1

    images = fleet._images.values()
    assert max(image.words.nbytes for image in images) < 10_000
    arrays = [o.thing for image in images for o in image.origins if isinstance(o.thing, np.ndarray)]
    assert len({array.ctypes.data for array in arrays if array.size == len(df)}) < len(envs)


def others(df, rng):
    return (
        df.sample(random_state=rng).volume,
        df.close.sample(3),
        (-df.is_open, dict(df.iloc[1, 2:4])),
        df.volume.apply(lambda volume: volume / 2),
        df.close.ffill().diff().ewm(span=3).mean(),
        df.volume.ewm(alpha=0.5, adjust=False).mean(),
        (np.max(df.iloc[:, 2:4]), np.sum(df.iloc[:, 2:4])),
        (df.tic.unique()[2], len(df.tic.iloc[:3].unique()), len(df.date.unique()), df.close.nunique()),
        (str(df.date[1]), df.date[1] in df.date.tolist(), hasattr(df.date[1], "nothing")),
        df.tic.isin(["a", "c"]).values,
        df.volume.cumsum().searchsorted(9),
        pd.Series([1.0, 2.0, 4.0]).pct_change().std(),
        (isinstance(df, pd.DataFrame), isinstance(df.close, pd.DataFrame), hasattr(df, "nothing"), hasattr(df, "tic")),
    )


def test_samples_and_searches_are_those_of_pandas():
    check(others, table_calls.market(), np.random.default_rng(0), times=5)


def needed(value):
    if value is None:
        raise ValueError


def write(df):
    df.loc[0, "close"] = 1


@pytest.mark.parametrize(
    ("function", "construct"),
    [
        (write, "a change to a pandas object"),
        (lambda df: df.pop("close"), "a change to a pandas object"),
        (lambda df: needed(df.groupby("tic")), "DataFrame.groupby"),
        (lambda df: needed(df.close.rank()), "Series.rank"),
        (lambda df: needed(df.close.mean(skipna=False)), "the argument skipna"),
        (lambda df: needed(df.close.rolling(2).skew()), "this statistic"),
        (lambda df: needed(df.is_open.shift()), "shifted bools"),
        (lambda df: needed(df.unread[0]), "dtype Int64"),
        (lambda df: needed(df.iloc[0].values[2]), "strings or dates"),
        (lambda df: needed(df.date[0].floor("h")), "Timestamp.floor"),
        (lambda df: needed(df.date[0] + pd.DateOffset(months=1)), "DateOffset"),
        (lambda df: needed(pd.Timestamp("now")), "the time of day"),
        (lambda df: needed(type(df) is pd.DataFrame), "the type of"),
    ],
)
def test_what_is_not_translated_is_refused_with_its_line(function, construct):
    with pytest.raises(RefusalError, match=construct) as refusal:
        compiled(function, table_calls.market())
    assert refusal.value.lines[0].function == function.__name__


def misaligned(df):
    try:
        return df.close[1:] - df.close[:-1]
    except Exception:
        return None


def test_what_only_the_values_show_ends_the_step_and_is_never_caught():
    with pytest.raises(LimitError, match="labels differ"):
        compiled(misaligned, table_calls.market()).call(0, "call")
