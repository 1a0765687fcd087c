"""The user's cache of optimized models.

An entry is a folder, named by a hash of all that its model follows from. Its record is written
last and holds a checksum of everything in it, so a torn or damaged entry is simply absent. Its lock
file is held shared while the model is opened, and exclusively to write or remove the entry.
"""

from __future__ import annotations

import contextlib
import fcntl
import functools
import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnxruntime as ort

from onnxopt.custom_ops.devices.cuda_device import Gpu
from onnxopt.errors import InvalidInputError, UnavailableError
from onnxopt.models import model_files
from onnxopt.models.external_data import is_external, tensors
from onnxopt.models.model_files import Model
from onnxopt.serving.log import log
from onnxopt.support import atomic, records

_LIMIT_VARIABLE, _DEFAULT_LIMIT_GIB = "ONNXOPT_CACHE_GIB", "10"
_MODEL, _RECORD, _LOCK = "model.onnx", "record.json", "lock"
_KEY_DIGITS = 32
_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Record:
    """What is known of one model on one kind of GPU."""

    name: str  # of the original, when it was first seen
    gpu: str
    helps: bool  # by `inspect`'s verdict
    verdict: str
    regions: int
    optimized: bool  # whether the entry holds a model, and not just the verdict


@dataclass(frozen=True)
class CachedModel:
    """One entry, as `onnxopt cache` lists it."""

    key: str
    bytes: int
    last_used: float  # seconds since the epoch
    record: Record | None  # None if it is damaged, or still being written


def folder() -> Path:
    """Return where the entries are. It need not exist."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(base, "onnxopt", "models")


def limit() -> int:
    """Return the most bytes that the cache keeps."""
    text = os.environ.get(_LIMIT_VARIABLE) or _DEFAULT_LIMIT_GIB
    if not re.fullmatch(r"\d+(\.\d+)?", text):
        raise InvalidInputError(f"{_LIMIT_VARIABLE} is {text!r}, expected a number such as 10")
    return int(float(text) * 2**30)


def key(model: Model, gpu: Gpu) -> str:
    """Hash the model's content, the kind of GPU, and the code that would optimize it."""
    # ONNX Runtime computes the lookup tables.
    versions = (_source_digest(), ort.__version__, gpu.arch, gpu.multiprocessors)
    digest = hashlib.sha256(repr(versions).encode())
    digest.update(model.proto.SerializeToString(deterministic=True))
    for tensor in filter(is_external, tensors(model.proto)):
        for chunk in model.chunks(tensor):
            digest.update(chunk)
    return digest.hexdigest()[:_KEY_DIGITS]


@functools.cache
def _source_digest() -> str:
    """Stands for our version, and unlike its number also tells two checkouts apart."""
    package = Path(__file__).parents[1]
    digest = hashlib.sha256()
    # In a checkout, some of the packages are links.
    walk = os.walk(package, followlinks=True)
    for file in sorted(Path(at, name) for at, _, names in walk for name in names):
        if file.suffix == ".py":
            digest.update(file.read_bytes())
    return digest.hexdigest()


class Entry:
    """One model's folder. Use it only while it is `locked`."""

    def __init__(self, key: str) -> None:
        self.folder = folder() / key
        self.model_path = self.folder / _MODEL

    @contextlib.contextmanager
    def locked(self, *, exclusive: bool, wait: bool = True) -> Iterator[None]:
        """Raises OSError where the cache cannot be used, or if the lock is held and not `wait`."""
        operation = fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
        while True:
            with contextlib.suppress(FileNotFoundError), contextlib.ExitStack() as stack:
                descriptor = self._open_lock(writable=exclusive)
                stack.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
                except BlockingIOError:
                    if not wait:
                        raise
                    log("waiting for another session that is preparing the same model")
                    fcntl.flock(descriptor, operation)
                # Whoever held the lock may have removed the entry.
                if os.path.samestat(os.fstat(descriptor), (self.folder / _LOCK).stat()):
                    held = stack.pop_all()
                    break
            _make_private(self.folder.parent)
            self.folder.mkdir(mode=0o700, exist_ok=True)
        with held:
            yield

    def _open_lock(self, *, writable: bool) -> int:
        _check_private(self.folder.parent)
        # Read-only where that suffices, so that a cache on a read-only file system still serves.
        flags = os.O_RDWR if writable else os.O_RDONLY
        return os.open(self.folder / _LOCK, flags | os.O_CREAT | os.O_NOFOLLOW, 0o600)

    def read(self) -> Record | None:
        """Return the record if the entry is whole, and mark the entry as just used."""
        record, checksum = self._stored()
        try:
            if record is None or checksum != self._checksum(record):
                return None
        except OSError:
            return None
        with contextlib.suppress(OSError):
            (self.folder / _RECORD).touch()
        return record

    def write(self, record: Record, model: Model | None) -> None:
        """Replace the entry. A failure leaves it empty."""
        self.empty()
        try:
            if model is not None:
                model_files.save(model, self.model_path)
            stored = {"record": records.to_json(record), "checksum": self._checksum(record)}
            atomic.write_bytes(self.folder / _RECORD, json.dumps(stored).encode())
        except BaseException:
            self.empty()
            raise

    def remove(self) -> bool:
        """Remove the entry, unless a session is using it just now."""
        try:
            with self.locked(exclusive=True, wait=False):
                self.empty()
                (self.folder / _LOCK).unlink()  # last, or a newcomer would start to write
        except BlockingIOError:
            return False
        with contextlib.suppress(OSError):  # a newcomer is there
            self.folder.rmdir()
        return True

    def describe(self) -> CachedModel:
        """It takes no lock, and does not verify the files."""
        statuses = [file.stat() for file in self.folder.iterdir()]
        last_used = max((status.st_mtime for status in statuses), default=0)
        size = sum(status.st_size for status in statuses)
        return CachedModel(self.folder.name, size, last_used, self._stored()[0])

    def _stored(self) -> tuple[Record | None, object]:
        try:
            stored = json.loads((self.folder / _RECORD).read_bytes())
            return records.from_json(Record, stored["record"], _RECORD), stored["checksum"]
        except (OSError, ValueError, TypeError, KeyError, InvalidInputError):
            return None, None

    def _checksum(self, record: Record) -> int:
        """A CRC, since it guards against accidents only, and every start pays for it."""
        checksum = zlib.crc32(repr(record).encode())
        for path in sorted(self.folder.glob(f"{_MODEL}*")):  # with its external data
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    checksum = zlib.crc32(chunk, checksum)
        return checksum

    def empty(self) -> None:
        """Delete all but the lock."""
        for file in self.folder.iterdir():
            if file.name != _LOCK:
                file.unlink()


def _make_private(path: Path) -> None:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    _check_private(path)


def _check_private(path: Path) -> None:
    """An entry holds GPU code, so nobody else may have been able to write it."""
    if path.parts[0] == "~":
        raise PermissionError("this user has no home folder")
    status = path.stat()
    if status.st_uid != os.getuid():
        raise PermissionError(f"{path} belongs to another user")
    if status.st_mode & 0o022:
        raise PermissionError(f"other users can write to {path}, which should have mode 700")


def entries() -> list[CachedModel]:
    """Return the entries, the most recently used first."""
    found = []
    for path in folder().glob("[0-9a-f]" * _KEY_DIGITS):
        with contextlib.suppress(OSError):  # it was just removed, or is no entry of this user's
            found.append(Entry(path.name).describe())
    return sorted(found, key=lambda entry: entry.last_used, reverse=True)


def shrink(most_bytes: int) -> None:
    """Remove the entries that were used longest ago. Those in use stay."""
    listed = entries()
    total = sum(entry.bytes for entry in listed)
    try:
        for entry in reversed(listed):
            if (total > most_bytes or not most_bytes) and Entry(entry.key).remove():
                total -= entry.bytes
    except OSError as error:
        raise UnavailableError(f"cannot clear the cache in {folder()}: {error}") from error
