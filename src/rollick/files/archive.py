"""One zip of JSON and safetensors: written whole or not at all, and checked before it is believed.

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
from typing import IO, Any

import numpy as np
import safetensors
import safetensors.numpy

from rollick import catalogue
from rollick.errors import CheckpointError
from rollick.spaces.tree import Array

FORMAT_VERSION = 1
MANIFEST, CHECKSUMS = "manifest.json", "checksums.json"
PARTIAL = ".partial"
_MEMBER_BYTES = 1 << 26  # a member passes through memory whole, so large arrays are cut into pieces


class DamagedFileError(CheckpointError):
    """A file that once may have been whole. An older one may serve in its place."""


@contextlib.contextmanager
def atomically(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is wholly on the disk."""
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
            folder = os.open(path.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
    except OSError as error:
        raise CheckpointError(f"{path} can't be written: {error}. Earlier files are untouched.") from error


def write(path: Path, kind: str, content: Any, arrays: list[Array]) -> None:
    """`content` is JSON that refers to `arrays` by their places in the list."""
    manifest = {"format": f"rollick-{kind}", "format_version": FORMAT_VERSION, "written_by": catalogue.VERSION}
    manifest |= {"arrays": [[array.dtype.name, array.shape] for array in arrays], "content": content}
    with atomically(path) as file, zipfile.ZipFile(file, "w") as archive:
        checksums = {}

        def add(name: str, data: bytes) -> None:
            archive.writestr(zipfile.ZipInfo(name), data)
            checksums[name] = hashlib.sha256(data).hexdigest()

        add(MANIFEST, json.dumps(manifest, allow_nan=False).encode())
        for index, pieces in enumerate(_members(arrays)):
            add(f"arrays-{index}.safetensors", safetensors.numpy.save(pieces))
        add(CHECKSUMS, json.dumps(checksums).encode())


def _members(arrays: list[Array]) -> Iterator[dict[str, Array]]:
    """Flat pieces, each named after its array and its first element."""
    pieces: dict[str, Array] = {}
    size = 0
    for index, array in enumerate(arrays):
        flat, step = np.ascontiguousarray(array).reshape(-1), _MEMBER_BYTES // array.itemsize
        for first in range(0, len(flat), step):
            pieces[f"{index}.{first}"] = piece = flat[first : first + step]
            size += piece.nbytes
            if size >= _MEMBER_BYTES:
                yield pieces
                pieces, size = {}, 0
    if pieces:
        yield pieces


def located(path: Path) -> Path:
    """A file's name may be given without its ".zip"."""
    zipped = Path(f"{path}.zip")
    return zipped if not path.is_file() and zipped.is_file() else path


def read(path: Path, *kinds: str) -> tuple[str, Any, list[Array]]:
    """The kind, content and arrays of a file that is of one of the `kinds`."""
    try:
        with open(path, "rb") as file:
            size, start = os.fstat(file.fileno()).st_size, file.read(4)
            if not size:
                raise DamagedFileError(f"{path} is empty.")
            if not b"PK\x03\x04".startswith(start):
                raise DamagedFileError(f"{path} is not a Rollick file: it is no zip archive.")
            if not zipfile.is_zipfile(file):
                raise DamagedFileError(f"{path} is cut short: the end of the archive is missing.")
            with understanding(path), zipfile.ZipFile(file) as archive:
                return _read_members(path, archive, size, kinds)
    except OSError as error:
        raise CheckpointError(f"{path} can't be read: {error.strerror or error}.") from None


@contextlib.contextmanager
def understanding(path: Path) -> Iterator[None]:
    """Whatever goes wrong while a file's content is taken apart is a fault of the file."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise DamagedFileError(f"{path} is damaged or was altered: {type(error).__name__}: {error}") from error


def _read_members(
    path: Path, archive: zipfile.ZipFile, size: int, kinds: tuple[str, ...]
) -> tuple[str, Any, list[Array]]:
    names = archive.namelist()
    if MANIFEST not in names:
        theirs = " It looks like one of Stable-Baselines3's. Read that with from_sb3, as in PPO.from_sb3(path, env)."
        whose = theirs if "policy.pth" in names else ""
        raise DamagedFileError(f"{path} is not a Rollick file: it has no {MANIFEST}.{whose}")
    # We store without compression. There is some allowance for a file that was zipped again.
    unpacked = sum(member.file_size for member in archive.infolist())
    if unpacked > 4 * size + (1 << 24):
        raise ValueError(f"its members declare {unpacked:,} bytes, in a file of {size:,}")
    manifest = json.loads(archive.read(MANIFEST))
    found = str(manifest.get("format", "")) if isinstance(manifest, dict) else ""
    if not found.startswith("rollick-"):
        raise DamagedFileError(f"{path} is not a Rollick file: its {MANIFEST} is something else's.")
    if manifest["format_version"] > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has the newer format {manifest['format_version']}, and Rollick {catalogue.VERSION} reads up "
            f"to format {FORMAT_VERSION}. Upgrade Rollick."
        )
    checksums = json.loads(archive.read(CHECKSUMS))
    if sorted([*checksums, CHECKSUMS]) != sorted(names):
        raise ValueError("members were added or removed")

    def verified(name: str) -> bytes:
        data = archive.read(name)
        if hashlib.sha256(data).hexdigest() != checksums[name]:
            raise ValueError(f"{name} doesn't match its checksum")
        return data

    verified(MANIFEST)
    kind = found.removeprefix("rollick-")
    if kind not in kinds:
        raise CheckpointError(f"{path} is a Rollick file of the kind {kind!r}, not {' or '.join(map(repr, kinds))}.")
    declared = [(np.dtype(name), shape) for name, shape in manifest["arrays"]]
    nbytes = sum(abs(math.prod(shape)) * dtype.itemsize for dtype, shape in declared)
    if nbytes > unpacked or any(dtype.kind not in "biuf" for dtype, _ in declared):
        raise ValueError(f"it declares {nbytes:,} bytes of arrays that it doesn't hold")
    arrays, filled = [np.zeros(shape, dtype) for dtype, shape in declared], 0
    for name in checksums.keys() - {MANIFEST}:
        for key, piece in safetensors.numpy.load(verified(name)).items():
            index, first = map(int, key.split("."))
            np.copyto(arrays[index].reshape(-1)[first : first + len(piece)], piece, casting="no")
            filled += piece.nbytes
    if filled != nbytes:
        raise ValueError(f"it declares {nbytes:,} bytes of arrays, and holds {filled:,}")
    return kind, manifest["content"], arrays
