"""The shapes in which pandas' `to_json` and `to_dict` write a whole frame as one object."""

from ....agents._base import Json, Object, is_array
from ..._rows import column_name

_INDEXES = {"index", "index_names", "column_names"}


def rows_of_frame(whole: Object, wanted: set[str]) -> list[Object] | None:
    """The frame's rows, or `None` if `whole` is better taken as one row."""
    data: Json = whole.get("data")
    if whole.keys() == {"schema", "data"} and _are_all(data, dict):  # orient="table"
        return data
    if whole.keys() - _INDEXES == {"columns", "data"} and _are_all(data, list):  # orient="split" or "tight"
        return _from_lists(whole["columns"], data)
    parts = list(whole.values())
    has_columns = wanted <= set(map(column_name, whole))
    if has_columns and _are_all(parts, list) and _are_columns(parts):  # orient="list"
        return [dict(zip(whole, row, strict=True)) for row in zip(*parts, strict=True)]
    if not _are_all(parts, dict) or any(part.keys() != parts[0].keys() for part in parts):
        return None
    # A template that reaches into the parts shows that they are neither rows nor columns.
    if wanted <= set(map(column_name, parts[0])):  # orient="index"
        return parts
    if has_columns or all(key.isdigit() for key in parts[0]):  # The default, orient="columns".
        return [{name: column[index] for name, column in whole.items()} for index in parts[0]]
    return parts if all(key.isdigit() for key in whole) else None


def _are_columns(lists: list[list[Json]]) -> bool:
    """Whether there are several, each with the same several rows. Less is likelier to be one row's cells."""
    return len(lists) > 1 and all(len(each) == len(lists[0]) > 1 for each in lists)


def _from_lists(names: Json, rows: list[list[Json]]) -> list[Object] | None:
    if not is_array(names) or any(len(row) != len(names) for row in rows):
        return None
    return [dict(zip(map(str, names), row, strict=True)) for row in rows]


def _are_all(values: Json, kind: type) -> bool:
    return is_array(values) and bool(values) and all(isinstance(value, kind) for value in values)
