"""Read-only tools over one folder.

Every path is resolved, links included, before it is judged. Only regular files are opened.
"""

import fnmatch
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import attrs
import jsonschema_rs

from .._base import ConfigError, ToolError
from .._core import Tool, tool
from ._secrets import holds_private_key, is_private

_MAX_OUTPUT = 20_000
_MAX_LINE = 2000
_MAX_MATCH = 300
_MAX_FILE = 10_000_000
_MAX_SECONDS = 20

# Left out of listings and searches, unless asked for by path.
_GENERATED = ("node_modules", "__pycache__", ".venv", "venv", ".tox", ".hypothesis", ".*_cache", "*.egg-info")


def project_tools(path: str | os.PathLike[str]) -> list[Tool]:
    """`list_files`, `read_file` and `search_files`, confined to the folder at `path`."""
    root = Path(os.path.realpath(Path(path).expanduser()))
    if not root.is_dir():
        raise ConfigError(f"project_tools needs a folder, and {os.fspath(path)!r} is not one")
    project = _Project(root)
    methods = (project.list_files, project.read_file, project.search_files)
    return [tool(method, idempotent=True) for method in methods]


@attrs.frozen
class _Project:
    root: Path

    def list_files(self, path: str = ".", glob: str = "*") -> str:
        """List the project's files, those nearest the top first.

        Args:
            path: A folder, relative to the project's root.
            glob: Which files to list, such as *.py.
        """
        names = map(self._name, self._files(path, glob))
        return _bounded(names, "give a narrower path or glob") or "No files."

    def read_file(self, path: str, start_line: int = 1) -> str:
        """Read a text file, with line numbers.

        Args:
            path: The file, relative to the project's root.
            start_line: The line to start from, to go on with a long file.
        """
        lines, start = _lines(self._locate(path), path), max(start_line, 1)
        if start > len(lines):
            return f"{path} has {len(lines)} lines."
        numbered = (f"{n + 1}: {_clipped(lines[n], _MAX_LINE)}" for n in range(start - 1, len(lines)))
        return _bounded(numbered, f"the file has {len(lines)} lines; use start_line to go on")

    def search_files(self, pattern: str, path: str = ".", glob: str = "*") -> str:
        """Find the lines that match a pattern, in any letter case.

        Args:
            pattern: Plain text, or a regular expression.
            path: A folder or a file, relative to the project's root.
            glob: Which files to search, such as *.py.
        """
        if not 0 < len(pattern) <= _MAX_MATCH:
            raise ToolError(f"The pattern must have 1 to {_MAX_MATCH} characters.")
        return _bounded(self._matches(_matcher(pattern), path, glob), "narrow the search") or "No matches."

    def _matches(self, matches: Callable[[str], bool], path: str, glob: str) -> Iterator[str]:
        deadline = time.monotonic() + _MAX_SECONDS
        for file in self._files(path, glob):
            try:
                lines = _lines(file.resolve(), file.name)
            except ToolError:
                continue
            for number, line in enumerate(lines, 1):
                if time.monotonic() > deadline:
                    raise TimeoutError
                if matches(line):
                    yield f"{self._name(file)}:{number}: {_clipped(line.strip(), _MAX_MATCH)}"

    def _files(self, path: str, glob: str) -> Iterator[Path]:
        deadline, queue = time.monotonic() + _MAX_SECONDS, [self._locate(path)]
        patterns = (glob, glob.replace("**/", ""))
        for place in queue:  # It grows as folders are found, so the walk is breadth first.
            if time.monotonic() > deadline:
                raise TimeoutError
            try:
                if place.is_dir():
                    queue += filter(self._is_listed, sorted(place.iterdir()))
                elif place.is_file() and (_fits(place.name, patterns) or _fits(self._name(place), patterns)):
                    yield place
            except OSError:
                continue

    def _is_listed(self, place: Path) -> bool:
        try:
            if place.is_symlink():  # A link to a folder may lead in a circle.
                return self._locate(str(place)).is_file() and not is_private(place)
            generated = place.is_dir() and (_fits(place.name, _GENERATED) or (place / "pyvenv.cfg").exists())
            return not (generated or is_private(place))
        except (OSError, ToolError):
            return False

    def _locate(self, path: str) -> Path:
        try:
            place = Path(os.path.realpath(self.root / path, strict=True))
        except (OSError, ValueError):
            place = None
        # One message for both, so that it tells nothing of what lies outside.
        if place is None or not place.is_relative_to(self.root):
            raise ToolError(f"{path[:200]!r} is not in the project. Give a path as list_files shows it.")
        inside = place.relative_to(self.root)
        if any(is_private(self.root / each) for each in (inside, *inside.parents) if each.name):
            raise ToolError(f"{path[:200]!r} may hold credentials, so it is not shown.")
        return place

    def _name(self, place: Path) -> str:
        return place.relative_to(self.root).as_posix()


def _fits(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _is_open_database(file: Path) -> bool:
    """Whether it is part of a SQLite journal in use. Opening it would drop this process's locks on it."""
    bases = (file.name, file.name.removesuffix("-shm"), file.name.rpartition("-runner-")[0])
    return any(os.path.lexists(f"{file.parent / base}-shm") for base in bases)


def _lines(file: Path, name: str) -> list[str]:
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            raise ToolError(f"{name} is not a regular file. For a folder, use list_files.")
        if status.st_size > _MAX_FILE:
            raise ToolError(f"{name} has {status.st_size:,} bytes; the limit is {_MAX_FILE:,}.")
        if _is_open_database(file):
            raise ToolError(f"{name} is a binary file.")
        with file.open("rb") as stream:
            data = stream.read(_MAX_FILE)
    except OSError as error:
        raise ToolError(f"{name} cannot be read: {error.strerror}.") from None
    if b"\0" in data:
        raise ToolError(f"{name} is a binary file.")
    if holds_private_key(data):
        raise ToolError(f"{name} holds a private key, so it is not shown.")
    return [line.decode(errors="replace") for line in data.splitlines()]


def _matcher(pattern: str) -> Callable[[str], bool]:
    """Python's `re` can backtrack for hours and hold the GIL. The schema validator's engine is linear."""
    text, options = pattern.lower(), jsonschema_rs.RegexOptions(size_limit=1_000_000)
    try:
        regex = jsonschema_rs.validator_for({"pattern": f"(?i){pattern}"}, pattern_options=options)
    except ValueError:
        return lambda line: text in line.lower()
    return lambda line: text in line.lower() or regex.is_valid(line[:_MAX_LINE])


def _clipped(line: str, length: int) -> str:
    return line if len(line) <= length else f"{line[:length]} [line cut]"


def _bounded(lines: Iterable[str], remedy: str) -> str:
    kept: list[str] = []
    room = _MAX_OUTPUT
    try:
        for line in lines:
            if (room := room - len(line) - 1) < 0:
                kept.append(f"[There is more: {remedy}.]")
                break
            kept.append(line)
    except TimeoutError:
        kept.append(f"[Stopped after {_MAX_SECONDS} s: {remedy}.]")
    return "\n".join(kept)
