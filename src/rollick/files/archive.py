"""One zip of JSON and safetensors: written whole or not at all, and checked when it is read.

`docs/files.md` describes the format.
"""

import contextlib
import hashlib
import json
import math
import os
import secrets
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from rollick import catalogue
from rollick.errors import CheckpointError
from rollick.spaces.tree import Array

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
CHECKSUMS = "checksums.json"
PARTIAL = ".partial"
"""The suffix of a file that is still being written."""

_FORMAT_PREFIX = "rollick-"  # the kind of the file follows it
_ZIP_SIGNATURE = b"PK\x03\x04"
_MEMBER_BYTES = 1 << 26  # a member passes through memory whole, so large arrays are cut into pieces


class DamagedFileError(CheckpointError):
    """A file is cut short, altered or not Rollick's. An older checkpoint may serve in its place."""


class Contents(NamedTuple):
    """What a file holds: its kind, such as "agent", and JSON that refers to the `arrays` by their indices."""

    kind: str
    content: Any
    arrays: list[Array]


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


def write(path: Path, kind: str, content: Any, arrays: list[Array]) -> None:
    """Write a file of the given `kind`, atomically. `content` is JSON that refers to `arrays` by their indices."""
    manifest = {
        "format": f"{_FORMAT_PREFIX}{kind}",
        "format_version": FORMAT_VERSION,
        "written_by": catalogue.VERSION,
        "arrays": [[array.dtype.name, array.shape] for array in arrays],
        "content": content,
    }
    with atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        checksums = {}

        def add(name: str, data: bytes) -> None:
            archive.writestr(zipfile.ZipInfo(name), data)
            checksums[name] = hashlib.sha256(data).hexdigest()

        add(MANIFEST, json.dumps(manifest, allow_nan=False).encode())
        for index, pieces in enumerate(_array_members(arrays)):
            add(f"arrays-{index}.safetensors", safetensors.numpy.save(pieces))
        add(CHECKSUMS, json.dumps(checksums).encode())


def _array_members(arrays: list[Array]) -> Iterator[dict[str, Array]]:
    """The contents of each safetensors member: flat pieces, each named after its array and its first element."""
    pieces: dict[str, Array] = {}
    nbytes = 0
    for index, array in enumerate(arrays):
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


def locate(path: Path) -> Path:
    """`path`, with ".zip" added if only that names a file."""
    zipped = Path(f"{path}.zip")
    if not path.is_file() and zipped.is_file():
        return zipped
    return path


def read(path: Path, *kinds: str) -> Contents:
    """Read and verify a file, which must be of one of the `kinds`.

    Raises:
        DamagedFileError: The file is cut short, altered or not Rollick's.
        CheckpointError: The file can't be opened, is of another kind, or has a newer format.
    """
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            start = file.read(len(_ZIP_SIGNATURE))
            if not size:
                raise DamagedFileError(f"{path} is empty.")
            if not _ZIP_SIGNATURE.startswith(start):
                raise DamagedFileError(f"{path} is not a Rollick file: it is no zip archive.")
            if not zipfile.is_zipfile(file):
                raise DamagedFileError(f"{path} is cut short: the end of the archive is missing.")
            with reporting_damage(path), zipfile.ZipFile(file) as archive:
                return _read_members(path, archive, size, kinds)
    except OSError as error:
        raise CheckpointError(f"{path} can't be read: {error.strerror or error}.") from None


@contextlib.contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    """Turn any exception but a `CheckpointError` into a `DamagedFileError`, while a file's content is taken apart."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise DamagedFileError(f"{path} is damaged or was altered: {type(error).__name__}: {error}") from error


def _read_members(path: Path, archive: zipfile.ZipFile, size: int, kinds: tuple[str, ...]) -> Contents:
    """Read an open archive of `size` bytes. A `ValueError` means damage, which `reporting_damage` reports."""
    names = archive.namelist()
    _require_manifest(path, names)
    # We store without compression. There is some allowance for a file that was zipped again.
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > 4 * size + (1 << 24):
        raise ValueError(f"its members declare {unpacked:,} bytes, in a file of {size:,}")

    manifest = json.loads(archive.read(MANIFEST))
    kind = _kind_of(path, manifest)

    checksums = json.loads(archive.read(CHECKSUMS))
    if sorted([*checksums, CHECKSUMS]) != sorted(names):
        raise ValueError("members were added or removed")
    _read_verified(archive, MANIFEST, checksums)

    if kind not in kinds:
        raise CheckpointError(f"{path} is a Rollick file of the kind {kind!r}, not {' or '.join(map(repr, kinds))}.")
    arrays = _read_arrays(archive, manifest, checksums, most_bytes=unpacked)
    return Contents(kind, manifest["content"], arrays)


def _require_manifest(path: Path, names: list[str]) -> None:
    if MANIFEST in names:
        return
    hint = ""
    if "policy.pth" in names:
        hint = " It looks like one of Stable-Baselines3's. Read that with from_sb3, as in PPO.from_sb3(path, env)."
    raise DamagedFileError(f"{path} is not a Rollick file: it has no {MANIFEST}.{hint}")


def _kind_of(path: Path, manifest: Any) -> str:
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


def _read_verified(archive: zipfile.ZipFile, name: str, checksums: dict[str, str]) -> bytes:
    data = archive.read(name)
    if hashlib.sha256(data).hexdigest() != checksums[name]:
        raise ValueError(f"{name} doesn't match its checksum")
    return data


def _read_arrays(
    archive: zipfile.ZipFile, manifest: dict[str, Any], checksums: dict[str, str], most_bytes: int
) -> list[Array]:
    """Join the arrays that the manifest declares from their pieces. No more than `most_bytes` are allocated."""
    declared = [(np.dtype(name), shape) for name, shape in manifest["arrays"]]
    nbytes = sum(abs(math.prod(shape)) * dtype.itemsize for dtype, shape in declared)
    if nbytes > most_bytes or any(dtype.kind not in "biuf" for dtype, _ in declared):
        raise ValueError(f"it declares {nbytes:,} bytes of arrays that it doesn't hold")

    arrays = [np.zeros(shape, dtype) for dtype, shape in declared]
    filled = 0
    for name in checksums.keys() - {MANIFEST}:
        for key, piece in safetensors.numpy.load(_read_verified(archive, name, checksums)).items():
            index, first = map(int, key.split("."))
            np.copyto(arrays[index].reshape(-1)[first : first + len(piece)], piece, casting="no")
            filled += piece.nbytes
    if filled != nbytes:
        raise ValueError(f"it declares {nbytes:,} bytes of arrays, and holds {filled:,}")
    return arrays
