"""Workbooks, Parquet, gzip, folders, conversations and pandas' JSON, as input."""

import base64
import datetime
import decimal
import gzip
import io
import json
import runpy
import subprocess
import sys
import zipfile
from pathlib import Path

import openpyxl
import pandas
import polars
import pytest

from creche.agents import ConfigError
from creche.supervisor.batch import open_input

FIXTURES = Path(__file__).with_name("fixtures")
PNG = b"\x89PNG\r\n\x1a\n" + bytes(20)
make_workbook = runpy.run_path(str(FIXTURES / "make_workbook.py"))["make_workbook"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def read(path, content=None, **options):
    if content is not None:
        Path(path).write_bytes(content.encode() if isinstance(content, str) else content)
    with open_input(path, **options) as rows:
        return list(rows)


def prompts(*arguments, **options):
    return [row.prompt for row in read(*arguments, **options)]


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(data := io.BytesIO())
    return data.getvalue()


def with_part(data, name, content):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(out := io.BytesIO(), "w", 8) as new:
        for part in {*old.namelist(), name}:
            new.writestr(part, content if part == name else old.read(part))
    return out.getvalue()


@pytest.mark.parametrize("path", ["made.xlsx", FIXTURES / "saved_by_libreoffice.xlsx"])
def test_a_workbook_s_cells_mean_what_they_show(path):
    make_workbook("made.xlsx")
    first, second = read(path)
    assert (first.id, first.prompt, first.line) == ("007", "Où est\nma commande?", 4)
    assert (second.id, second.prompt, second.line) == ("8", "=1+1", 6)
    assert first.metadata == {
        "zip code": "01234",
        "amount": "12.5",
        "due": "2024-02-01",
        "paid": "TRUE",
        "twice": "25",
    }
    assert list(second.metadata.values()) == ["98765", "3", "", "FALSE", "6"]


def test_a_row_has_the_same_id_in_a_workbook_and_in_csv():
    (in_workbook,) = read("in.xlsx", workbook(A=[["Prompt", "n"], ["Hi", 3]]))
    assert in_workbook.id == read("in.csv", "prompt,N\nHi,3\n")[0].id


def test_the_sheet_is_the_first_with_the_columns_unless_it_is_named():
    data = workbook(Notes=[["Hello"]], May=[["prompt"], ["a"]], June=[["prompt"], ["b"]])
    assert prompts("in.xlsx", data) == ["a"]
    with open_input("in.xlsx") as rows:
        assert "'May' was read" in rows.notes[0]
    assert prompts("in.xlsx", sheet="june") == prompts("in.xlsx", sheet="3") == ["b"]
    with pytest.raises(ConfigError, match="did you mean 'June'"):
        read("in.xlsx", sheet="Juno")


@pytest.mark.parametrize(("cell", "message"), [("#N/A", "shows the error #N/A"), ("=A2", "never worked out")])
def test_a_needed_cell_with_no_value_is_no_prompt(cell, message):
    data = workbook(A=[["a", "b"], ["x", "y"], ["x", cell]])
    with pytest.raises(ConfigError, match=f"row 3: .*{message}"):
        read("in.xlsx", data, prompt="{a} {b}")
    assert prompts("in.xlsx", prompt="{a}") == ["x", "x"]


SHEET = "xl/worksheets/sheet1.xml"
LAUGHS = b'<!DOCTYPE w [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]><worksheet>&b;</worksheet>'
FAR_ROW = (
    b'<worksheet xmlns="http://schemas.openxmlformats.org/spreadsheetml/2006/main"><sheetData>'
    b'<row r="1"><c t="inlineStr"><is><t>prompt</t></is></c></row>'
    b'<row r="999999999999"/></sheetData></worksheet>'
)
GOOD = workbook(A=[["prompt"], ["a"]])
BROKEN = {
    "damaged": lambda: GOOD[: len(GOOD) // 2],
    "damaged .*ParseError": lambda: with_part(GOOD, SHEET, b"<worksheet><oops"),
    "workbook is damaged": lambda: with_part(GOOD, SHEET, LAUGHS),
    "past Excel's last row": lambda: with_part(GOOD, SHEET, FAR_ROW),
    "encrypted workbook": lambda: b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(600),
    "save it as .xlsx": lambda: with_part(GOOD, "content.xml", b""),
    "unpacks to over 200 times": lambda: with_part(GOOD, SHEET, bytes(60_000_000)),
    "too large: its part 'xl/styles.xml'": lambda: with_part(GOOD, "xl/styles.xml", bytes(21_000_000)),
    "a row unpacks to over 20 MB": lambda: with_part(GOOD, SHEET, b"<row>" + b"<c/>" * 5_500_000),
    "200 times its size.*unpack it": lambda: gzip.compress(bytes(1_000_000)) * 100,
    "Parquet file is damaged .*does not end": lambda: b"PAR1\x15" + bytes(100),
    "Parquet file is damaged": lambda: b"PAR1\x15" + b"\xff" * 100 + b"PAR1",
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_encrypted_or_oversized_file_is_refused(message):
    with pytest.raises(ConfigError, match=message):
        read("in", BROKEN[message]())


def test_results_mean_the_same_when_a_spreadsheet_saves_them_in_the_other_format():
    header = ["id", "output", "status", "reason", "error", "approvals", "iterations", "tool_calls"]
    guarded = [["'007", "'=1+1"], ["'1-2", "''tis so"]]
    rows = read("in.xlsx", workbook(A=[header, *guarded]), prompt="{output}")
    assert [(row.id, row.prompt) for row in rows] == [("007", "=1+1"), ("1-2", "'tis so")]
    assert prompts("in.csv", ",".join(header) + "\na,'tis so,,,,,,", prompt="{output}") == ["'tis so"]


def test_parquet_keeps_its_types():
    row = {
        "id": 2**62,
        "text": "Hi",
        "price": decimal.Decimal("1.10"),
        "day": datetime.date(2024, 2, 1),
        "who": {"name": "Zoë"},
        "tags": ["a"],
        "gap": float("nan"),
    }
    polars.DataFrame([row]).write_parquet("in.parquet")
    (found,) = read("in.parquet", prompt="{text} {who.name} {tags[0]} {price} {day}{gap}")
    assert (found.id, found.prompt) == (str(2**62), "Hi Zoë a 1.10 2024-02-01")
    assert found.metadata["who"] == {"name": "Zoë"}


def test_parquet_s_empty_rows_narrow_floats_and_bytes_are_read_as_they_were_meant():
    size = polars.Series([0.1, None, None], dtype=polars.Float32)
    polars.DataFrame({"text": [b"Hi", None, None], "size": size, "note": ["", None, " "]}).write_parquet("in")
    assert prompts("in", prompt="{text} {size}") == ["Hi 0.1"]
    polars.DataFrame({"prompt": [PNG]}).write_parquet("in")
    with pytest.raises(ConfigError, match="'prompt' holds bytes"):
        read("in")


def test_packed_files_are_known_by_their_bytes_and_can_be_piped():
    table = gzip.compress("id;prompt\n1;Où\n".encode("cp1252"))
    assert prompts("in.csv.gz", table) == prompts("in.csv", table) == ["Où"]
    program = (
        "from creche.supervisor.batch import open_input\nwith open_input('-') as rows: print(rows[0].prompt)"
    )
    done = subprocess.run([sys.executable, "-c", program], input=gzip.compress(GOOD), capture_output=True)
    assert done.stdout == b"a\n"


@pytest.mark.parametrize("orient", ["columns", "index", "records", "split", "table"])
@pytest.mark.parametrize("index", [[0, 1], ["x", "y"]])
def test_pandas_json_gives_a_row_for_each_index(orient, index):
    frame = pandas.DataFrame({"text": ["cat", "dog"], "lang": ["fr", "de"]}, index)
    assert prompts("in.json", frame.to_json(orient=orient), prompt="{text} in {lang}") == [
        "cat in fr",
        "dog in de",
    ]


@pytest.mark.parametrize("orient", ["list", "tight"])
def test_a_frame_s_dict_gives_a_row_for_each_index(orient):
    whole = pandas.DataFrame({"text": ["cat", "dog"], "n": [1, 2]}).to_dict(orient)
    assert prompts("in.json", json.dumps(whole), prompt="{text} {n}") == ["cat 1", "dog 2"]
    assert prompts("in.json", '{"items": [1, 2]}', prompt="Add {items}") == ["Add [1,2]"]


def test_a_frame_by_index_may_hold_conversations():
    frame = pandas.DataFrame({"id": ["a", "b"], "messages": [CHAT, CHAT]})
    assert prompts("in.json", frame.to_json(orient="index")) == ["Hi", "Hi"]


def test_a_frame_that_cannot_be_read_is_named_for_what_it_is():
    frame = pandas.DataFrame({"prompt": ["cat", "dog"]})
    with pytest.raises(ConfigError, match='orient="records"'):
        read("in.json", frame.to_json(orient="values"))
    frame.to_pickle("in.pkl")
    with pytest.raises(ConfigError, match="pickle"):
        read("in.pkl")


def test_a_template_reaches_into_one_row_that_looks_like_a_frame():
    row = '{"From": {"name": "Ann"}, "to": {"name": "Bob"}}'
    assert prompts("in.json", row, prompt="{from.name} {to.NAME}") == ["Ann Bob"]
    assert prompts("in.csv", "a.b\nx\n", prompt="{a.b}") == ["x"]
    with pytest.raises(ConfigError, match="no 'nmae' in 'to'; did you mean 'name'"):
        read("in.json", prompt="{to.nmae}")


CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]


@pytest.mark.parametrize(
    "row",
    [
        {"id": "a", "messages": CHAT},
        {"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": {"messages": CHAT}},
        {"custom_id": "a", "url": "/v1/responses", "body": {"instructions": "Be brief.", "input": "Hi"}},
        {"custom_id": "a", "params": {"system": "Be brief.", "messages": CHAT[1:]}},
    ],
)
def test_messages_keep_their_roles(row):
    (found,) = read("in.jsonl", json.dumps(row))
    assert found.id == "a"
    assert [{"role": it.role, "content": it.content} for it in found.messages()] == CHAT
    assert "Be brief" not in str(found.metadata)


def test_a_message_s_image_is_attached():
    url = "data:image/png;base64," + base64.b64encode(PNG).decode()
    parts = [{"type": "text", "text": "What?"}, {"type": "image_url", "image_url": {"url": url}}]
    (row,) = read("in.jsonl", json.dumps({"messages": [{"role": "user", "content": parts}]}))
    (message,) = row.messages()
    assert (message.content, message.attachments[0].data) == ("What?", PNG)


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([], "nothing to answer"),
        ([*CHAT, {"role": "assistant", "content": "Hello"}], "nothing to answer"),
        ([{"role": "user", "content": None}], "last message is empty"),
        (["Hi"], "write each message as"),
        ([{"role": "robot", "content": "Hi"}], "not 'robot'"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "'input_audio'"),
    ],
)
def test_bad_messages_are_refused(messages, problem):
    with pytest.raises(ConfigError, match=f"line 1: .*{problem}"):
        read("in.jsonl", json.dumps({"messages": messages}))


def test_a_folder_s_files_are_rows(folder):
    (folder / "docs" / "may").mkdir(parents=True)
    (folder / "docs" / "may" / "b.txt").write_bytes("Grüße {name}\r\n".encode("utf-16"))
    (folder / "docs" / "a.png").write_bytes(PNG)
    (folder / "docs" / ".DS_Store").write_bytes(bytes(9))
    image, text = read("docs", prompt="Read {name}.")
    assert (text.id, text.prompt) == ("may/b.txt", "Read b.txt.\n\nGrüße {name}")
    assert (image.id, image.messages()[0].attachments[0].data) == ("a.png", PNG)
    assert prompts("docs") == ["", "Grüße {name}"]
    (folder / "docs" / "c.docx").write_bytes(GOOD)
    with pytest.raises(ConfigError, match=r"'c\.docx': this is a binary file"):
        read("docs")


def test_a_column_of_paths_is_attached_from_beside_the_input(folder):
    (folder / "job").mkdir()
    (folder / "job" / "a.png").write_bytes(PNG)
    table = 'id,Scan\n1,"a.png\nhttps://example.com/b.pdf"\n'
    (row,) = read("job/in.csv", table, prompt="What is the total?", attach=["scan"])
    assert [(it.name, it.data) for it in row.messages()[0].attachments] == [("a.png", PNG), ("b.pdf", b"")]
    with pytest.raises(ConfigError, match=r"line 2: there is no file 'job/c\.png'"):
        read("job/in.csv", "id,scan\n1,c.png\n", attach=["scan"])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", 'id,prompt\na,x\nb,\nc,1,2\nd,"5" wide\na,twin\ne,y\n'),
        ("in.jsonl", '"x"\n{"prompt": ""}\n{"prompt": "cut\n{"promt": "a"}\n{"id": [], "prompt": "z"}\n"y"'),
    ],
)
def test_broken_rows_can_be_skipped_and_are_reported(name, content):
    with pytest.raises(ConfigError, match="--skip-bad"):
        read(name, content)
    with open_input(name, skip_bad=True) as rows:
        assert ([row.prompt for row in rows], rows.skipped, len(rows.notes)) == (["x", "y"], 4, 4)
        assert "line 3" in rows.notes[0] + rows.notes[1]


def test_a_quote_that_swallows_rows_is_never_skipped():
    with pytest.raises(ConfigError, match="line 3: a cell opens"):
        read("in.csv", 'id,prompt\na,x\nb,"open\nc,y\nd,z\n', skip_bad=True)


def test_where_picks_rows_and_ignores_faults_in_the_others():
    Path("in.csv").write_text("prompt,Lang,n\na,fr,1\nb,DE,1\n,es,1\nd,fr,2\n")

    def picked(*where):
        with open_input("in.csv", where=where) as rows:
            return "".join(row.prompt for row in rows if rows.matches[row.index])

    assert (picked("lang=fr"), picked("lang=fr", "lang=de", "n!=2"), picked("prompt!=")) == (
        "ad",
        "ab",
        "abd",
    )
    for where, message in [("lnag=fr", "did you mean 'lang'"), ("lang=it", "'fr', 'de'"), ("fr", "=VALUE")]:
        with pytest.raises(ConfigError, match=message):
            picked(where)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(ConfigError, match=r"creche\[tables\]"):
        read("in.xlsx", GOOD)
