"""Reading a user's arrays, or the columns of a DataFrame, as logged rows. Errors name the row and the key."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from rollick.errors import BadValueError, ConfigError, suggest
from rollick.experience.logged_rows import LoggedRows, places_in_pieces, selected
from rollick.spaces.tree import Array, Path, numeric, path_name

RowName = Callable[[int], str]
"""Takes the number of a row of a data set, and says where the user finds it, as in "row 7"."""

_FLAGS = ("terminated", "truncated")
_OBSERVED = ("obs", "mask")


def plain_row_name(row: int) -> str:
    """The `RowName` of data whose rows have only their numbers."""
    return f"row {row}"


def bad_row(row_name: RowName, row: int, finding: str) -> ConfigError:
    """The error for what was found in one row, such as "obs holds nan"."""
    return ConfigError(f"In {row_name(row)} of the data, {finding}.")


def require_all(is_sound: Array, values: Array, name: str, row_name: RowName, why: str = "") -> None:
    """Refuse the first element of `values` `[rows, ...]` that isn't sound. `why` follows the value in the message."""
    if not is_sound.all():
        place = np.unravel_index(np.argmin(is_sound), is_sound.shape)
        element = f" at {list(map(int, place[1:]))}" if values[0].size > 1 else ""
        raise bad_row(row_name, int(place[0]), f"{name} holds {values[place]}{element}{why}")


def arrays_in(value: Any, path: Path = ()) -> Iterator[tuple[Path, Array]]:
    """Each array of a nested value, with the keys that lead to it."""
    if isinstance(value, dict | tuple):
        for key, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from arrays_in(part, (*path, key))
    else:
        yield path, value


def rows_from_arrays(given: Mapping[str, Any], row_name: RowName) -> LoggedRows:
    """The rows that the arguments of `Dataset.from_arrays` describe. Those that are None count as left out."""
    _require_companions(given)
    columns = {
        name: _as_arrays(value, name, row_name)
        for name, value in given.items()
        if name != "episode" and (value is not None or name in ("obs", "action"))
    }
    n_rows = _common_length(columns)
    for name, value in columns.items():
        _check_values(name, value, row_name)

    terminated, truncated = (_one_a_row(columns.get(name, np.zeros(n_rows)), name).astype(bool) for name in _FLAGS)
    reward = _one_a_row(columns["reward"], "reward").astype(np.float64) if "reward" in columns else None
    is_last = terminated | truncated
    is_last[-1] = True
    if given["episode"] is not None:
        is_last[:-1] |= _episode_changes(given["episode"], n_rows, row_name)
    observed = {name: columns[name] for name in _OBSERVED if name in columns}
    finals = None
    if "next_obs" in columns:
        is_last[:-1] |= _gaps(columns["obs"], columns["next_obs"])
        finals = {name: selected(columns[f"next_{name}"], is_last) for name in observed}
    t = places_in_pieces(is_last)
    return LoggedRows(observed, columns["action"], reward, terminated, truncated, t, is_last, finals)


def _require_companions(given: Mapping[str, Any]) -> None:
    has_both = given["mask"] is not None and given["next_obs"] is not None
    if has_both and given["next_mask"] is None:
        raise ConfigError("The data has mask and next_obs, but no next_mask. Give that too, or leave next_obs out.")
    if not has_both and given["next_mask"] is not None:
        raise ConfigError("next_mask has an effect only with both mask and next_obs. Leave it out.")


def _as_arrays(value: Any, name: str, row_name: RowName) -> Any:
    """A column as a nested value. It is given as that, or as a list with one nested value for each row."""
    if isinstance(value, np.ma.MaskedArray) and value.ndim:  # as a plain array, it would show what lies under its mask
        require_all(~np.ma.getmaskarray(value), value, name, row_name, ", which is a missing value")
    if isinstance(value, np.ndarray) and value.dtype == object:
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _as_arrays(part, path_name(name, (key,)), row_name) for key, part in value.items()}
    if isinstance(value, tuple) and not all(map(np.isscalar, value)):
        return tuple(_as_arrays(part, path_name(name, (index,)), row_name) for index, part in enumerate(value))
    if isinstance(value, list) and value and isinstance(value[0], Mapping | tuple):
        return _as_arrays(_by_part(value, name, row_name), name, row_name)
    try:
        array = numeric(value, name)
    except BadValueError as error:
        if isinstance(value, list | tuple | np.ndarray):
            _refuse_odd_row(value, name, row_name)
        raise ConfigError(f"In the data, {error}.") from None
    if not array.ndim:
        raise ConfigError(f"In the data, {name} is the one number {array}. It needs an entry for each row.")
    return array


def _by_part(rows: list[Any], name: str, row_name: RowName) -> Any:
    """A list of dicts as a dict of lists, or a list of tuples as a tuple of lists."""

    def keys_of(row: object) -> list[Any]:
        if isinstance(row, Mapping):
            return list(row)
        return list(range(len(row))) if isinstance(row, tuple) else []

    keys = keys_of(rows[0])
    for number, row in enumerate(rows):
        if set(keys_of(row)) != set(keys):
            raise bad_row(row_name, number, f"{name} has the parts {keys_of(row)}, where the first row has {keys}")
    parts = {key: [row[key] for row in rows] for key in keys}
    return parts if isinstance(rows[0], Mapping) else tuple(parts.values())


def _refuse_odd_row(rows: Any, name: str, row_name: RowName) -> None:
    """Raise the error for the first row that isn't numbers, or has another shape than the first row."""
    for number, row in enumerate(rows):
        try:
            shape = numeric(row, name).shape
        except BadValueError as error:
            raise bad_row(row_name, number, str(error)) from None
        if shape != np.shape(rows[0]):
            raise bad_row(row_name, number, f"{name} has shape {shape}, where the first row has {np.shape(rows[0])}")


def _common_length(columns: Mapping[str, Any]) -> int:
    """The number of rows, on which all arrays must agree."""
    lengths = {path_name(name, path): len(array) for name in columns for path, array in arrays_in(columns[name])}
    first, n_rows = next(iter(lengths.items()), ("obs", 0))
    for name, length in lengths.items():
        if length != n_rows:
            hint = "Each needs one entry for each action."
            if any(isinstance(value, tuple) for value in columns.values()):
                hint += " A tuple stands for the parts of a Tuple space, so give rows as a list or an array."
            raise ConfigError(f"In the data, {first} has {n_rows:,} rows, but {name} has {length:,}. {hint}")
    if not n_rows:
        raise ConfigError("The data has no rows.")
    return n_rows


def _check_values(name: str, value: Any, row_name: RowName) -> None:
    for path, array in arrays_in(value):
        key = path_name(name, path)
        if array.dtype.kind == "f":
            require_all(np.isfinite(array), array, key, row_name)
        if name in (*_FLAGS, "mask", "next_mask") and array.dtype != bool:
            require_all((array == 0) | (array == 1), array, key, row_name, ", which is neither 0 nor 1")


def _one_a_row(value: Any, name: str) -> Array:
    if not isinstance(value, np.ndarray) or value.size != len(value):
        raise ConfigError(f"In the data, {name} must be one number for each row, but it is {value!r:.80}.")
    return value.reshape(-1)


def _episode_changes(episode: Any, n_rows: int, row_name: RowName) -> Array:
    """`[n_rows - 1]`: whether the next row has another episode's label. Labels may be of any type."""
    labels = np.asarray(episode)
    if labels.shape != (n_rows,):
        raise ConfigError(
            f"In the data, episode has shape {labels.shape}, but needs a label for each of {n_rows:,} rows."
        )
    require_all(labels == labels, labels, "episode", row_name)  # only a NaN differs from itself
    changes: Array = labels[1:] != labels[:-1]
    seen = set()
    for row in [0, *(np.flatnonzero(changes) + 1).tolist()]:
        if labels[row] in seen:
            finding = f"episode {labels[row]} comes back after another one. Sort the rows by episode, and then by time"
            raise bad_row(row_name, row, finding)
        seen.add(labels[row])
    return changes


def _gaps(obs: Any, next_obs: Any) -> Array:
    """`[rows - 1]`: whether a row's next observation isn't the observation of the row after it."""
    arrays = dict(arrays_in(obs))
    next_arrays = dict(arrays_in(next_obs))
    shapes, next_shapes = ({path: array.shape for path, array in each.items()} for each in (arrays, next_arrays))
    for path in {*shapes, *next_shapes}:
        if shapes.get(path) != next_shapes.get(path):
            raise ConfigError(
                f"In the data, {path_name('obs', path)} has shape {shapes.get(path)}, but "
                f"{path_name('next_obs', path)} has {next_shapes.get(path)}. They must be alike."
            )
    differences = []
    for path, array in arrays.items():
        following = next_arrays[path]
        if array.dtype.kind == following.dtype.kind == "f":  # one may have been stored with fewer digits
            coarser = min(array.dtype, following.dtype, key=lambda dtype: dtype.itemsize)
            array = array.astype(coarser, copy=False)
            following = following.astype(coarser, copy=False)
        differences.append((array[1:] != following[:-1]).any(axis=tuple(range(1, array.ndim))))
    gaps: Array = np.any(differences, axis=0)
    return gaps


# DataFrames. Only indexing by a column's name is used, so pandas is never imported.


def frame_row_name(frame: Any) -> RowName:
    """The `RowName` of a DataFrame's rows: their position, and their label where that is another."""
    index = getattr(frame, "index", None)

    def row_name(row: int) -> str:
        if index is None or str(index[row]) == str(row):
            return plain_row_name(row)
        return f"row {row} (index {index[row]})"

    return row_name


def frame_column(frame: Any, column: Any, name: str) -> Array:
    """The column of a DataFrame that the argument `name` asks for."""
    known = list(frame.columns)
    if known.count(column) != 1:
        problem = "has several of" if column in known else "lacks"
        raise ConfigError(
            f"{name} names the column {column!r}, which the DataFrame {problem}. {suggest(column, map(str, known))}"
        )
    return np.asarray(frame[column])


def frame_values(frame: Any, wanted: Any, name: str, row_name: RowName) -> Any:
    """The nested value for an argument of `Dataset.from_dataframe`: a column, a list of columns, or a nest of those."""
    if isinstance(wanted, Mapping):
        return {key: frame_values(frame, part, path_name(name, (key,)), row_name) for key, part in wanted.items()}
    if isinstance(wanted, tuple):
        return tuple(frame_values(frame, part, path_name(name, (i,)), row_name) for i, part in enumerate(wanted))
    if np.ndim(wanted):
        parts = [frame_values(frame, column, name, row_name) for column in wanted]
        if not parts or not all(isinstance(part, np.ndarray) for part in parts):
            raise ConfigError(f"{name}={wanted!r} must list at least one column, and only columns of numbers.")
        return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)
    key = f"{name} (column {wanted!r})"
    value = _as_arrays(frame_column(frame, wanted, name), key, row_name)
    _check_values(key, value, row_name)
    return value
