"""A folder of documents and images, in which each file is a row."""

import mimetypes
import os
from collections.abc import Iterator
from pathlib import Path

from ....agents._base import Object
from ._reading import BadLine, Reading, Record
from ._text import whole_text

TEXT, ATTACHMENT = "text", "attachment"
"""The columns that hold a file's content. A row has one of them filled."""

_LITTER = ("thumbs.db", "desktop.ini")


def read_folder(folder: Path, reading: Reading) -> Iterator[Record]:
    """Files come in the order of their paths, which are their ids. Hidden ones are left out."""
    reading.unit = "file"
    reading.header = ["id", "name"]
    for number, path in enumerate(_files(folder), 1):
        id = path.relative_to(folder).as_posix()
        try:
            yield (
                number,
                {"id": id, "name": path.name, TEXT: "", ATTACHMENT: ""} | _content(path, id, reading),
            )
        except BadLine as problem:
            yield BadLine(number, f"{id!r}: {problem}")
        except OSError as error:
            yield BadLine(number, f"cannot read {id!r}: {error.strerror}")


def _files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for name in sorted(names):
            path = Path(parent, name)
            if not name.startswith((".", "~$")) and name.lower() not in _LITTER and path.is_file():
                yield path


def _content(path: Path, id: str, reading: Reading) -> Object:
    media_type = mimetypes.guess_type(path.name)[0] or ""
    is_picture = media_type.startswith("image/") and media_type != "image/svg+xml"
    if is_picture or path.suffix.lower() in (".pdf", ".webp"):
        return {ATTACHMENT: id}
    of_file = Reading(wanted=set(), encoding=reading.encoding)
    text = whole_text(path, of_file)
    for note in of_file.notes:
        reading.note(note.replace("The input", "Some file"))
    if not text.strip():
        raise BadLine(None, "the file is empty; move it out of the folder")
    return {TEXT: text.strip()}
