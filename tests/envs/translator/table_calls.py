"""Tables, and ways of reading them, for comparing the stand-ins with pandas. Each function is in the subset."""

import numpy as np
import pandas as pd

FEATURES = ["close", "volume"]
NOON = pd.Timestamp("2024-01-01 12:00")
NOT_A_LABEL = pd.Timestamp("2024-01-02 01:00")


def market():
    """Eight rows of mixed columns, with gaps."""
    return pd.DataFrame(
        {
            "date": pd.date_range("2024-01-01", periods=8, freq="6h"),
            "tic": ["b", "a", "b", None, "c", "a", "b", "a"],
            "close": [10.0, 10.5, np.nan, 9.75, 11.0, 11.0, 11.0, 12.25],
            "volume": [5, 3, 8, 1, 9, 2, 2, 7],
            "ratio": np.linspace(0.1, 0.9, 8, dtype=np.float32),
            "is_open": [True, False, True, True, False, True, True, False],
            "unread": pd.array([1, None, 3, 4, 5, 6, 7, 8], "Int64"),
        }
    )


def numeric():
    return market()[["close", "volume", "ratio"]]


def labelled(labels):
    return numeric().set_axis(labels)


def cells(df, i):
    return (
        len(df),
        df.shape,
        df.empty,
        df.loc[i, "close"],
        df.at[i, "volume"],
        df.iloc[i, 4],
        df.iat[-1, 3],
        df["close"][i],
        df.volume.iloc[-i],
        df["ratio"].values[i],
        df.loc[i, "tic"],
        df.date[i].hour,
        df["is_open"].iat[i],
        df.index[i],
        df.columns[2],
        df.columns.get_loc("volume"),
        list(df.columns),
        "close" in df,
        "open" in df.columns,
    )


def mixed_rows(df, i):
    row = df.iloc[i]
    return (
        row["volume"],
        row.ratio,
        row["tic"],
        row.date,
        row.name,
        row.iloc[3],
        row.get("close"),
        row.get("open", 1.5),
        len(row),
        row[FEATURES].values.astype(np.float32),
        np.array(row[["ratio", "is_open"]], dtype=np.float32),
        df.loc[i][["tic", "volume"]].tolist(),
        df.loc[i, ["tic", "volume"]].to_dict(),
        df.loc[i, FEATURES],
        df.loc[i, "volume":"ratio"],
        df.iloc[i, 2:5].to_numpy(dtype=np.float32),
        df.iloc[i, [3, 5]],
        df.drop(columns=["date", "tic", "is_open", "unread"]).iloc[i].values,
    )


def numeric_rows(df, i):
    row = df.loc[i]
    return (
        row,
        row["volume"],
        row.values,
        row.tolist(),
        row.sum(),
        row[1:] * 2,
        (row - df.iloc[0])["volume"],
        df[["volume"]].iloc[i].volume,
        df.values[i],
        [(label, each.volume) for label, each in df.iloc[:2].iterrows()],
    )


def windows(df, i):
    return (
        df.loc[i : i + 2, "close"],
        df.loc[i - 5 : i + 20, FEATURES].values,
        df.loc[5:i:-2, "volume"].values,
        df.iloc[i : i + 3, :6],
        df[i:]["volume"].tolist(),
        df.iloc[i:].loc[6, "volume"],
        df.iloc[i:].reset_index(drop=True).loc[1, "volume"],
        df["volume"].iloc[::-3].index.tolist(),
        df.volume.iloc[[i, -1]],
        df.tail(2).volume.values,
        df.head(i).copy().shape,
        df[FEATURES].iloc[i : i + 2].to_numpy(),
        df[df.columns[2:4]].values,
        df[df.volume > i].close.values,
        df.loc[(df.tic == "a") | ~df.is_open, "volume"].sum(),
        df[df.tic != "a"].volume.values,
        df[df.date >= NOT_A_LABEL].volume.values,
        df.tic.isna().values,
        df.tic.nunique(),
        df.volume.unique(),
        df.tic.values[i],
    )


def reductions(column):
    return (
        column.sum(),
        column.prod(),
        column.mean(),
        column.median(),
        column.std(),
        column.var(ddof=0),
        column.min(),
        column.max(),
        column.count(),
        column.any(),
        column.all(),
        column.argmax(),
        column.idxmin(),
        float(column.quantile(0.3)),
        float(column.iloc[:0].mean()),
        float(column.iloc[:0].max()),
        float(column.iloc[2:3].std()),
    )


def arithmetic(column):
    return (
        column * np.float64(2) + 1,
        3 / column - column,
        (column // 2) ** 2,
        -column % 4,
        np.log(column),
        np.maximum(column, 3),
        np.arange(8) * column,
        (column - 4).abs().clip(1, 3),
        column.between(2, 10),
        column.shift(-2),
        column.diff(),
        column.pct_change().dropna(),
        column.fillna(0).astype(int),
        column.cumsum(),
        column.cummax(),
        column.round(1),
        column.rolling(3).mean(),
        column.rolling(3, min_periods=2).std(),
        column.rolling(2).max(),
    )


def frame_arithmetic(df, i):
    window = df.iloc[i : i + 4][FEATURES]
    return (
        window.mean(),
        window.max()["volume"],
        window.sum(axis=1),
        (window - window.mean()) / window.std(),
        (window / window.iloc[-1]).values,
        window.pct_change().fillna(0).iloc[1],
        np.log(window)["volume"],
    )


def by_label(df, label, other):
    return (
        df.loc[label],
        df.loc[label, "volume"],
        df.volume[label],
        df.loc[label:other].volume.values,
        df.loc[[other, label], "volume"].values,
        label in df.index,
        len(df.index.unique()),
        df.index[1],
        df.index.max(),
        df.iloc[1].name,
    )


def repeated(df, day):
    rows = df.loc[day, :]
    return rows.close.values.tolist(), rows["volume"].sum(), len(df.index.unique())


CASES = {
    "cells": lambda: (cells, market(), 1),
    "mixed rows": lambda: (mixed_rows, market(), 4),
    "numeric rows": lambda: (numeric_rows, numeric(), 2),
    "windows": lambda: (windows, market(), 1),
    "reductions of floats": lambda: (reductions, market().close),
    "reductions of integers": lambda: (reductions, market().volume),
    "reductions of float32": lambda: (reductions, market().ratio),
    "arithmetic on floats": lambda: (arithmetic, market().close),
    "arithmetic on integers": lambda: (arithmetic, market().volume),
    "arithmetic on float32": lambda: (arithmetic, market().ratio),
    "arithmetic on frames": lambda: (frame_arithmetic, market(), 1),
    "labels that step": lambda: (by_label, labelled(range(10, 34, 3)), 13, 22),
    "labels with gaps": lambda: (by_label, labelled([2, 3, 5, 8, 13, 21, 34, 55]), 5, 21),
    "unsorted labels": lambda: (by_label, labelled([7, 3, 5, 0, 1, 9, 4, 2]), 3, 9),
    "some labels twice": lambda: (by_label, labelled([0, 0, 1, 2, 2, 2, 3, 4]), 2, 3),
    "strings as labels": lambda: (by_label, labelled(list("aabbbcde")), "b", "d"),
    "dates as labels": lambda: (by_label, labelled(market().date), NOON, NOON + pd.Timedelta("18h")),
    "all labels twice": lambda: (repeated, labelled([0, 0, 1, 1, 2, 2, 3, 3]), 2),
}

# The other cases differ from these only in a dtype or in their labels, and run as plain Python, which is quicker.
COMPILED = (
    *("cells", "mixed rows", "numeric rows", "windows", "reductions of floats", "arithmetic on floats"),
    *("arithmetic on frames", "unsorted labels", "strings as labels", "dates as labels", "all labels twice"),
)
