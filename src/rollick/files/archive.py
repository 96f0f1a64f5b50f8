"""One zip of JSON and safetensors: written whole or not at all, and checked when it is read.

Its kind is "agent", "checkpoint" or "replay". `docs/files.md` describes the format.
"""

import contextlib
import hashlib
import io
import json
import math
import os
import secrets
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeAlias, cast

import numpy as np
import safetensors
import safetensors.numpy

from rollick import catalogue, checks, machine
from rollick.errors import CheckpointError, ConfigError
from rollick.spaces.tree import Array

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
CHECKSUMS = "checksums.json"
PARTIAL = ".partial"
"""The suffix of a file that is still being written."""

_FORMAT_PREFIX = "rollick-"  # the kind of the file follows it
_ZIP_SIGNATURE = b"PK\x03\x04"
_MEMBER_BYTES = 1 << 24  # a member passes through memory whole, so large arrays are cut into pieces

Given: TypeAlias = str | os.PathLike[str] | IO[bytes]
"""A file as users give it: a path, or an open binary file."""
Place: TypeAlias = Path | IO[bytes]
"""A file as `target` and `source` return it. An open one is never closed here."""


class DamagedFileError(CheckpointError):
    """A file is cut short, altered or not Rollick's. An older checkpoint may serve in its place."""


class Contents(NamedTuple):
    """What a file holds: its kind, such as "agent", and JSON that refers to the `arrays` by their indices."""

    kind: str
    content: Any
    arrays: list[Any]
    """Each is an array, or a `StoredArray` if `read` was told to leave it in the file."""


class StoredArray(NamedTuple):
    """An array that is still in its file, from where `copy_into` takes it to its place with no copy in between."""

    file: "_Index"
    number: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


def target(given: Given, suffix: str = ".zip") -> Place:
    """Check a user's argument that says where to write. A path without a suffix gets `suffix`."""
    if _is_file_object(given, "write"):
        file = cast(IO[bytes], given)
        try:
            file.write(b"")
        except (TypeError, ValueError, OSError) as error:
            raise ConfigError(f"{name_of(file)} can't be written to: {error}. Open it with the mode 'wb'.") from None
        return file
    path = Path(checks.path("path", given))
    if not path.suffix:
        return path.with_name(path.name + suffix)
    return path


def source(given: Given, suffix: str = ".zip") -> Place:
    """Check a user's argument that says what to read, as `locate` does. A stream that can't seek is read whole."""
    if not _is_file_object(given, "read"):
        return locate(cast(Path, given), suffix)
    file = cast(IO[bytes], given)
    try:
        if not isinstance(file.read(0), bytes):
            raise TypeError("it gives text")
        if hasattr(file, "seekable") and file.seekable():
            return file
        return io.BytesIO(file.read())
    except (TypeError, ValueError, OSError) as error:
        raise ConfigError(f"{name_of(file)} can't be read: {error}. Open it with the mode 'rb'.") from None


def _is_file_object(given: object, method: str) -> bool:
    return hasattr(given, method) and not isinstance(given, os.PathLike)


def locate(given: str | os.PathLike[str], suffix: str = ".zip") -> Path:
    """The path with any `~` expanded, and with `suffix` added if only that names a file."""
    path = Path(checks.path("path", given))
    with_suffix = Path(f"{path}{suffix}")
    if not path.is_file() and with_suffix.is_file():
        return with_suffix
    return path


def name_of(place: Place) -> str:
    """What messages call a file."""
    if isinstance(place, Path):
        return str(place)
    name = getattr(place, "name", None)
    return name if isinstance(name, str) and name else f"<{type(place).__name__}>"


# Writing.


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[IO[bytes]]:
    """Open a new file that takes the place of `path` once it is wholly on the disk."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)
        if os.name == "posix":  # the new name must reach the disk too
            _sync_folder(path.parent)
    except OSError as error:
        raise CheckpointError(f"{path} can't be written: {error}. Earlier files are untouched.") from error


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class _Appender:
    """A user's file, for `zipfile` to write from start to end. It would seek back, which not every file honours."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, data: bytes) -> int:
        written = self._file.write(data)
        if isinstance(self._file, io.RawIOBase):  # which may take only a part
            while written < len(data):
                written += self._file.write(data[written:])
        return len(data)

    def flush(self) -> None:
        if hasattr(self._file, "flush"):
            self._file.flush()


@contextlib.contextmanager
def _writing(place: Place) -> Iterator[IO[bytes]]:
    if isinstance(place, Path):
        with atomically(place) as file:
            yield file
        return
    try:
        yield cast(IO[bytes], _Appender(place))
    except OSError as error:
        raise CheckpointError(f"{name_of(place)} can't be written: {error}.") from error


def write(place: Place, kind: str, content: Any, arrays: list[Array], n_apart: int = 0) -> None:
    """Write a file of the given `kind`, and at a path do so atomically.

    Args:
        content: JSON that refers to `arrays` by their indices.
        n_apart: So many first arrays share no member with the others, and so can be read without them.
    """
    manifest = {
        "format": f"{_FORMAT_PREFIX}{kind}",
        "format_version": FORMAT_VERSION,
        "written_by": catalogue.VERSION,
        "arrays": [[array.dtype.name, array.shape] for array in arrays],
        "content": content,
    }
    with _writing(place) as file, zipfile.ZipFile(file, "w") as archive:
        checksums = {}

        def add(name: str, data: bytes) -> None:
            archive.writestr(zipfile.ZipInfo(name), data)
            checksums[name] = hashlib.sha256(data).hexdigest()

        add(MANIFEST, json.dumps(manifest, allow_nan=False).encode())
        for index, pieces in enumerate(_array_members(arrays, n_apart)):
            add(f"arrays-{index}.safetensors", safetensors.numpy.save(pieces))
        add(CHECKSUMS, json.dumps(checksums).encode())


def _array_members(arrays: list[Array], n_apart: int) -> Iterator[dict[str, Array]]:
    """The contents of each safetensors member: flat pieces, each named after its array and its first element."""
    pieces: dict[str, Array] = {}
    nbytes = 0
    for index, array in enumerate(arrays):
        if index == n_apart and pieces:
            yield pieces
            pieces = {}
            nbytes = 0
        flat = np.ascontiguousarray(array).reshape(-1)
        piece_length = _MEMBER_BYTES // array.itemsize
        for first in range(0, len(flat), piece_length):
            piece = flat[first : first + piece_length]
            pieces[f"{index}.{first}"] = piece
            nbytes += piece.nbytes
            if nbytes >= _MEMBER_BYTES:
                yield pieces
                pieces = {}
                nbytes = 0
    if pieces:
        yield pieces


# Reading.


class _Index(NamedTuple):
    """What a file says that it holds: the checksum of each member of arrays, and each array's type and shape."""

    place: Place
    checksums: dict[str, str]
    declared: list[tuple[np.dtype[Any], tuple[int, ...]]]

    def nbytes(self, numbers: Iterable[int] | None = None) -> int:
        """The bytes of some of the arrays, or of all."""
        declared = self.declared if numbers is None else [self.declared[number] for number in numbers]
        return sum(abs(math.prod(shape)) * dtype.itemsize for dtype, shape in declared)


def read(
    place: Place, *kinds: str, wanted: Callable[[str, Any], Collection[int]] | None = None, checks_all: bool = True
) -> Contents:
    """Read and verify a file, which must be of one of the `kinds`. An open file is read from its start.

    Args:
        wanted: From the file's kind and content, the indices of the arrays to read. By default all are.
        checks_all: Whether to look for damage in the other arrays too.

    Raises:
        DamagedFileError: The file is cut short, altered or not Rollick's.
        CheckpointError: The file can't be opened, is of another kind, has a newer format, or exceeds the memory.
    """
    with _reading(place) as (archive, size):
        kind, content, index = _read_index(place, archive, size, kinds)
        numbers = range(len(index.declared)) if wanted is None else wanted(kind, content)
        try:
            machine.require_memory(index.nbytes(numbers), f"Reading {name_of(place)}", "Use a larger machine")
        except ConfigError as error:  # which is no damage
            raise CheckpointError(str(error)) from None

        arrays: list[Any] = [StoredArray(index, i, shape, dtype) for i, (dtype, shape) in enumerate(index.declared)]
        for number in numbers:
            arrays[number] = np.zeros(arrays[number].shape, arrays[number].dtype)
        _fill(archive, index, {number: arrays[number] for number in numbers}, checks_all)
        return Contents(kind, content, arrays)


def copy_into(pairs: Iterable[tuple[Array, Array | StoredArray]]) -> None:
    """Copy the second of each pair into the first, which is contiguous and must have the same shape and type.

    Those that are stored must be of one file.
    """
    index = None
    targets = {}
    for into, array in pairs:
        if (into.shape, into.dtype) != (array.shape, array.dtype):
            raise ValueError(f"{array.dtype} {array.shape} was stored, where {into.dtype} {into.shape} belongs")
        if not isinstance(array, StoredArray):
            into[...] = array
        elif array.number in targets:
            raise ValueError("one array was stored for two places")
        else:
            index = array.file
            targets[array.number] = into
    if index is not None:
        with _reading(index.place) as (archive, _):
            _fill(archive, index, targets, checks_all=False)


@contextlib.contextmanager
def reporting_damage(path: object) -> Iterator[None]:
    """Turn any exception but a `CheckpointError` into a `DamagedFileError`, while a file's content is taken apart."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise DamagedFileError(f"{path} is damaged or was altered: {type(error).__name__}: {error}") from error


@contextlib.contextmanager
def _reading(place: Place) -> Iterator[tuple[zipfile.ZipFile, int]]:
    """The open archive and its size in bytes. Within this context, an error such as a `ValueError` means damage."""
    name = name_of(place)
    try:
        with open(place, "rb") if isinstance(place, Path) else contextlib.nullcontext(place) as file:
            file.seek(0, os.SEEK_END)
            size = file.tell()
            if not size:
                raise DamagedFileError(f"{name} is empty.")
            file.seek(0)
            if not _ZIP_SIGNATURE.startswith(file.read(len(_ZIP_SIGNATURE))):
                raise DamagedFileError(f"{name} is not a Rollick file: it is no zip archive.")
            if not zipfile.is_zipfile(file):
                raise DamagedFileError(f"{name} is cut short: the end of the archive is missing.")
            with reporting_damage(name), zipfile.ZipFile(file) as archive:
                yield archive, size
    except OSError as error:
        raise CheckpointError(f"{name} can't be read: {error.strerror or error}.") from None


def _read_index(place: Place, archive: zipfile.ZipFile, size: int, kinds: tuple[str, ...]) -> tuple[str, Any, _Index]:
    """The kind, the content and the index of an archive of `size` bytes, whose arrays can't be much larger."""
    name = name_of(place)
    members = archive.namelist()
    _require_manifest(name, members)
    # We store without compression. There is some allowance for a file that was zipped again.
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > 4 * size + (1 << 24):
        raise ValueError(f"its members declare {unpacked:,} bytes, in a file of {size:,}")

    manifest = json.loads(archive.read(MANIFEST))
    kind = _kind_of(name, manifest)

    checksums = json.loads(archive.read(CHECKSUMS))
    if sorted([*checksums, CHECKSUMS]) != sorted(members):
        raise ValueError("members were added or removed")
    _read_verified(archive, MANIFEST, checksums.pop(MANIFEST))

    if kind not in kinds:
        raise CheckpointError(f"{name} is a Rollick file of the kind {kind!r}, not {' or '.join(map(repr, kinds))}.")
    index = _Index(place, checksums, [(np.dtype(dtype), tuple(shape)) for dtype, shape in manifest["arrays"]])
    if index.nbytes() > unpacked or any(dtype.kind not in "biuf" for dtype, _ in index.declared):
        raise ValueError(f"it declares {index.nbytes():,} bytes of arrays that it doesn't hold")
    return kind, manifest["content"], index


def _require_manifest(path: str, names: list[str]) -> None:
    if MANIFEST in names:
        return
    hint = ""
    if "policy.pth" in names:
        hint = " It looks like one of Stable-Baselines3's. Read that with from_sb3, as in PPO.from_sb3(path, env)."
    raise DamagedFileError(f"{path} is not a Rollick file: it has no {MANIFEST}.{hint}")


def _kind_of(path: str, manifest: Any) -> str:
    """The kind of file that a manifest declares. It must be Rollick's, in a format that this version reads."""
    declared = str(manifest.get("format", "")) if isinstance(manifest, dict) else ""
    if not declared.startswith(_FORMAT_PREFIX):
        raise DamagedFileError(f"{path} is not a Rollick file: its {MANIFEST} is something else's.")
    if manifest["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has the newer format {manifest['format_version']}, and Rollick {catalogue.VERSION} reads up "
            f"to format {FORMAT_VERSION}. Upgrade Rollick."
        )
    return declared.removeprefix(_FORMAT_PREFIX)


def _read_verified(archive: zipfile.ZipFile, name: str, checksum: str) -> bytes:
    data = archive.read(name)
    if hashlib.sha256(data).hexdigest() != checksum:
        raise ValueError(f"{name} doesn't match its checksum")
    return data


def _fill(archive: zipfile.ZipFile, index: _Index, targets: Mapping[int, Array], checks_all: bool) -> None:
    """Join some arrays from their pieces, into `targets`. Unless it `checks_all`, this stops once they are whole."""
    lacking = index.nbytes(targets)
    held = 0
    for name, checksum in index.checksums.items():
        if not lacking and not checks_all:
            return
        for key, piece in safetensors.numpy.load(_read_verified(archive, name, checksum)).items():
            number, first = map(int, key.split("."))
            held += piece.nbytes
            if number in targets:
                np.copyto(targets[number].reshape(-1)[first : first + len(piece)], piece, casting="no")
                lacking -= piece.nbytes
    if lacking or held != index.nbytes():
        raise ValueError(f"it declares {index.nbytes():,} bytes of arrays, and holds {held:,}")
