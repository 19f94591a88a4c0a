"""Finding a journal, and the status file that a running batch keeps beside it for `creche top`."""

import contextlib
import glob
import os
import time
from pathlib import Path

import msgspec

from ...agents import ConfigError
from ._progress import Snapshot

_APPLICATION_ID = b"CRCH"  # What the format of a journal puts in SQLite's header.
_STALE = 10  # Seconds after which a status file is that of a batch that was killed.


def path_of(journal: str) -> Path | None:
    """`None` for a URL."""
    return None if "://" in journal else Path(journal).expanduser()


def journals_here() -> list[str]:
    return sorted(path.name for path in Path().iterdir() if _is_journal(path))


def find_journal(given: str | None) -> str:
    """The journal that was named, itself or by its batch's output, or else the only one in this folder."""
    if given and not _is_journal(Path(given)) and _is_journal(Path(f"{given}.journal")):
        return f"{given}.journal"
    found = [given] if given else journals_here()
    if not found:
        raise ConfigError("there is no journal in this folder; go to the batch's results, or use --journal")
    if len(found) > 1:
        raise ConfigError(f"this folder has several journals; choose one with --journal: {', '.join(found)}")
    return found[0]


def journal_flag(journal: str) -> list[str]:
    """What a command in this folder needs, to find `journal`."""
    return [] if journals_here() == [journal] else ["--journal", journal]


def write_status(journal: str, snapshot: Snapshot | None) -> None:
    """With `None`, remove the file. It is a courtesy, so trouble with it stops nothing."""
    if (path := _status_path(journal)) is None:
        return
    with contextlib.suppress(OSError):
        if snapshot is None:
            path.unlink()
            return
        draft = path.with_name(f"{path.name}-draft")
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW
        with os.fdopen(os.open(draft, flags, 0o600), "wb") as file:
            file.write(msgspec.json.encode(snapshot))
        draft.replace(path)


def read_status(journal: str) -> Snapshot | None:
    with contextlib.suppress(OSError, msgspec.DecodeError):
        if (path := _status_path(journal)) and time.time() - path.stat().st_mtime < _STALE:
            return msgspec.json.decode(path.read_bytes(), type=Snapshot)
    return None


def _status_path(journal: str) -> Path | None:
    return (path := path_of(journal)) and Path(f"{path.resolve()}-status")


def _is_journal(path: Path) -> bool:
    with contextlib.suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                header = file.read(72)
            # A young journal's mark is still in its write-ahead log, but then its runner has left a file.
            return header.startswith(b"SQLite format 3\0") and (
                header[68:] == _APPLICATION_ID or any(path.parent.glob(f"{glob.escape(path.name)}-runner-*"))
            )
    return False
