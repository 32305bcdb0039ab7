"""Compiled kernels on disk. The cache is disposable: whatever goes wrong with it, we compile.

It holds code that will be executed, so it is used only if nobody else can write to it, and each
entry carries a checksum of its key and contents.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

MAX_ENTRIES = 4096
_CHECKSUM_BYTES = 32


def folder() -> Path:
    root = os.environ.get("PYDNN_CACHE_DIR") or platformdirs.user_cache_dir("pydnn", False)
    return Path(root, "kernels")


def read(key: str) -> bytes | None:
    path = _path(key)
    with contextlib.suppress(OSError):
        if _is_private(path.parent.stat()) and path.is_file():
            with path.open("rb") as file:
                checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
                if _is_private(os.fstat(file.fileno())) and checksum == _checksum(key, payload):
                    return payload
    return None


def write(key: str, payload: bytes) -> None:
    path = _path(key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not _is_private(path.parent.stat()):
            return
        handle, draft = tempfile.mkstemp(".draft", dir=path.parent)
        try:
            with open(handle, "wb") as file:
                file.write(_checksum(key, payload) + payload)
            os.replace(draft, path)
        finally:
            Path(draft).unlink(missing_ok=True)
        _drop_oldest(path.parent)


def _path(key: str) -> Path:
    return folder() / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.kernel"


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + b"\0" + payload).digest()


def _is_private(status: os.stat_result) -> bool:
    if not hasattr(os, "geteuid"):
        return True  # Windows keeps a user's cache folder private by its access lists
    return status.st_uid == os.geteuid() and not status.st_mode & 0o022


def _drop_oldest(directory: Path) -> None:
    names = [name for name in os.listdir(directory) if name.endswith((".kernel", ".draft"))]
    if len(names) > MAX_ENTRIES:
        paths = sorted((directory / name for name in names), key=os.path.getmtime)
        for path in paths[: len(paths) - MAX_ENTRIES * 3 // 4]:
            path.unlink(missing_ok=True)
