"""Replaces a file whole or not at all."""

import contextlib
import glob
import os
import secrets
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO

# Windows neither renames nor replaces an open file, and a virus scanner may hold one for a moment.
_PATIENCE_SECONDS = 2.0
_ABANDONED_AFTER_SECONDS = 60


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Yields a draft file, which replaces ``path`` once it is complete and on the disk.

    Drafts that were left by killed processes are removed.
    """
    target = Path(path).resolve()
    refusal = f"cannot save to {path}"
    mode = _writable_mode(target, refusal)
    for older in target.parent.glob(f".{glob.escape(target.name)}.{'[0-9a-f]' * 8}.tmp"):
        with contextlib.suppress(OSError):
            _remove_if_abandoned(older)
    while True:
        draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.tmp")
        try:
            with draft.open("xb") as file:
                with contextlib.suppress(OSError):  # where nobody can lock, nobody removes drafts
                    _lock(file, wait=True)
                if not draft.exists():  # another writer found it just before it was locked
                    continue
                if mode is not None:
                    draft.chmod(mode)
                yield file
                file.flush()
                os.fsync(file.fileno())
                if sys.platform == "win32":
                    file.close()
                    _replace_once_closed(draft, target, refusal)
                else:
                    draft.replace(target)
                return
        finally:
            draft.unlink(missing_ok=True)


def _writable_mode(target: Path, refusal: str) -> int | None:
    """The mode of the file to be replaced, if there is one."""
    if not target.parent.is_dir():
        raise FileNotFoundError(f"{refusal}: there is no folder {target.parent}")
    if not target.exists():
        return None
    mode = target.stat().st_mode
    if not stat.S_ISREG(mode):
        kind = IsADirectoryError if stat.S_ISDIR(mode) else OSError
        raise kind(f"{refusal}: it is not a regular file. Choose another name")
    # Renaming ignores the file's permissions, and `access` lets root write to anything.
    if not (mode & 0o222 and os.access(target, os.W_OK)):
        raise PermissionError(
            f"{refusal}: it is read-only. Make it writable, or choose another name"
        )
    return mode


def _remove_if_abandoned(draft: Path) -> None:
    """Raises `OSError` if its writer still holds it."""
    if sys.platform == "win32":
        # An open file cannot be removed, but a writer closes its draft just before renaming it.
        if time.time() - draft.stat().st_mtime > _ABANDONED_AFTER_SECONDS:
            draft.unlink()
    else:
        with draft.open("r+b") as file:
            _lock(file, wait=False)
            draft.unlink()


def _replace_once_closed(draft: Path, target: Path, refusal: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            draft.replace(target)
            return
        except PermissionError as error:
            if time.monotonic() > deadline:
                raise PermissionError(
                    f"{refusal}: Windows will not replace it, most likely because it is open. "
                    "Close it, or choose another name"
                ) from error
            time.sleep(0.05)


def _lock(file: IO[bytes], wait: bool) -> None:
    if sys.platform != "win32":  # There, being open protects a file.
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
