"""A file of results, in any format, read back for scoring or comparing."""

import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager, suppress

import attrs

from ....agents import ConfigError
from ....agents._base import Json, Object
from ..._rows import as_text, column_name, spread
from .._input import BadLine, Reading, Record, is_results_header, open_records, shown
from ._table import field_labels


@attrs.frozen(kw_only=True)
class Outcome:
    """One row's result. It is the same from every format, as far as the format can tell."""

    id: str
    status: str
    answer: dict[str, str]
    """The filled fields of the output, as text, by their dotted names. A plain answer's name is empty."""
    cells: Object
    """The user's own columns."""
    prompt: str
    """Empty unless the file holds it."""
    session: str
    cost: float | None
    tokens: int
    is_stale: bool


@contextmanager
def open_outcomes(path: str | os.PathLike[str]) -> Generator[Iterator[Outcome]]:
    """Raises `ConfigError` if the file cannot be read, or is not one of results."""
    reading = Reading(wanted={"iterations"})
    try:
        with open_records(path, reading) as records:
            yield _outcomes(records, reading)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; check the path") from error
    except BadLine as problem:
        place = f", {reading.unit} {problem.line}" if problem.line else ""
        raise ConfigError(f"{path}{place}: these are not the results of `creche batch` ({problem})") from None


def _outcomes(records: Iterable[Record], reading: Reading) -> Iterator[Outcome]:
    labels: dict[str, str] = {}
    for record in records:
        if isinstance(record, BadLine):
            raise record
        line, cells = record
        if not is_results_header(map(column_name, cells)):
            raise BadLine(line, "it has no status and no output")
        if reading.header:
            labels = labels or field_labels(reading.header)
            yield _of_table(cells, labels)
        else:
            yield _of_line(cells)


def _of_line(result: Object) -> Outcome:
    usage: Object = result.get("usage") or {}
    return _outcome(result, spread("", result.get("output")), result.get("metadata") or {}, usage)


def _of_table(cells: Object, labels: dict[str, str]) -> Outcome:
    fields = {label: field for field, label in labels.items()}
    result: Object = {}
    own: Object = {}
    groups: dict[str, Object] = {"output": {}, "usage": {}, "metadata": {}}
    for label, value in cells.items():
        group = next((it for it in groups if f"{label}.".startswith(f"{labels[it]}.")), None)
        if group:
            groups[group][label.removeprefix(labels[group])] = value
        elif column_name(label) in fields:
            result[fields[column_name(label)]] = value
        else:
            own[label] = value
    names = set(map(column_name, own))
    own |= {name[1:]: value for name, value in groups["metadata"].items() if name[1:] not in names}
    usage = {name[1:]: value for name, value in groups["usage"].items()}
    return _outcome(result, groups["output"], own, usage)


def _outcome(result: Object, output: Object, cells: Object, usage: Object) -> Outcome:
    answer = {name[1:]: _text(value) for name, value in output.items()}
    id = shown(result.get("id"))
    return Outcome(
        id=id,
        status=as_text(result.get("status")),
        answer={name: text for name, text in answer.items() if text},
        cells=cells,
        prompt=as_text(result.get("prompt")),
        session=as_text(result.get("session")) or id,
        cost=_number(result.get("cost")),
        tokens=round(sum(_number(usage.get(name)) or 0 for name in ("input_tokens", "output_tokens"))),
        is_stale=as_text(result.get("stale")).lower() == "true",
    )


def _text(value: Json) -> str:
    return (shown(value) if isinstance(value, float) else as_text(value)).strip()


def _number(value: Json) -> float | None:
    with suppress(TypeError, ValueError):
        return float(value)
    return None
