"""Results as workbooks, Parquet, gzip and tables with the user's own columns."""

import csv
import datetime
import gzip
import json
from pathlib import Path

import openpyxl
import polars
import pytest

from creche.agents import Agent, ConfigError
from creche.supervisor.batch import diff, open_input, score

SAVED = Path(__file__).with_name("fixtures") / "saved_by_libreoffice.xlsx"
FORMATS = ["out.jsonl", "out.csv", "out.xlsx", "out.parquet", "out.jsonl.gz", "out.csv.gz"]


def sheet(name="out.xlsx"):
    header, *rows = openpyxl.load_workbook(name).active.iter_rows()
    return [{label.value: cell for label, cell in zip(header, row, strict=True)} for row in rows]


def answer_with(desk, reply):
    desk.agent = Agent(desk.model, output_type={"type": "object"})
    desk.model.reply = lambda messages: json.dumps(reply(messages[-1].content))


async def test_a_workbook_keeps_the_user_s_columns_and_their_types(desk):
    answer_with(desk, lambda prompt: {"total": 1.5, "ok": True, "big": 10**16})
    await desk.run(SAVED, "out.xlsx")
    first, second = sheet()
    own = ["ID", "Prompt", "Zip Code", "Amount", "Due", "Paid", "Twice"]
    assert list(first)[:11] == [*own, "output.total", "output.ok", "output.big", "status"]
    values = [cell.value for cell in first.values()]
    assert values[2:10] == ["01234", 12.5, datetime.datetime(2024, 2, 1), True, 25, 1.5, True, str(10**16)]
    assert (first["ID"].value, second["ID"].value, first["Due"].number_format) == ("007", 8, "dd/mm/yyyy")


async def test_text_in_a_workbook_is_never_a_formula_and_has_no_apostrophe(desk):
    texts = ["=1+1", "{=A1}", "'tis", "007", "http://example.com", "<r><t>x</t></r>", "_x0041_", "-5"]
    desk.write("id,prompt,=cmd\n" + "".join(f"{n},{n},{text}\n" for n, text in enumerate(texts)))
    desk.model.reply = lambda messages: texts[int(messages[-1].content)]
    await desk.run(output="out.xlsx")
    assert {row[label].data_type for row in sheet() for label in ("output", "=cmd")} == {"s"}
    with open_input("out.xlsx", prompt="{output} {=cmd}") as rows:
        assert [row.prompt for row in rows] == [f"{text} {text}" for text in texts]


async def test_parquet_has_a_type_for_each_column(desk):
    day = datetime.date(2024, 2, 1)
    polars.DataFrame({"n": range(1100), "Prompt": "Hi", "Day": day}).write_parquet("in.parquet")
    answer_with(desk, lambda prompt: {"tags": ["a"], "x": len(desk.model.asked) % 2 or 0.5})
    await desk.run("in.parquet", "out.parquet")
    frame = polars.read_parquet("out.parquet")
    assert frame["n"].to_list() == list(range(1100))
    assert frame.select("Prompt", "Day", "output.tags", "stale").row(-1) == ("Hi", day, '["a"]', False)
    assert set(frame["output.x"]) == {1.0, 0.5}


async def test_a_name_that_ends_in_gz_is_gzip(desk):
    desk.write("id,prompt\na,cat\nb,dog\n")
    for limit in (1, 2):
        await desk.run(output="out.jsonl.gz", limit=limit)
    lines = gzip.decompress(Path("out.jsonl.gz").read_bytes()).splitlines()
    assert [json.loads(line)["output"] for line in lines] == ["echo cat", "echo dog"]


async def test_no_column_of_the_user_s_is_lost_to_a_field_of_the_same_name(desk):
    desk.write("Key,id,status,Cost,output,Prompt\nk,i,open,9,mine,cat\n")
    for output in ("out.csv", "out.xlsx"):
        await desk.run(output=output, reading={"id_column": "key"})
    (row,) = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert list(row)[:7] == ["Key", "input.id", "input.status", "Cost", "input.output", "Prompt", "output"]
    assert (row["id"], row["status"], row["metadata.status"], row["Cost"]) == ("k", "completed", "open", "9")
    (row,) = ({label: cell.value for label, cell in cells.items()} for cells in sheet())
    assert list(row.values())[:9] == ["k", "i", "open", "9", "mine", "cat", "echo cat", "k", "completed"]
    assert "result.status" in row
    assert diff("out.csv", "out.xlsx").changes == []
    for output in ("out.csv", "out.xlsx"):
        assert score(output, expect="status").marks["k"].expected == "open"


@pytest.mark.parametrize("output", FORMATS)
async def test_a_batch_reads_its_own_output_as_what_it_stands_for(desk, output):
    answers = {"007": "=SUM(A1:A3)", "1-2": "-5 degrees", "c": "'tis so"}
    desk.write("ID,prompt\n" + "".join(f"{id},{id}\n" for id in answers))
    desk.model.reply = lambda messages: answers[messages[-1].content]
    await desk.run(output=output)
    with open_input(output, prompt="Check: {output}") as rows:
        assert {row.id: row.prompt for row in rows} == {id: f"Check: {it}" for id, it in answers.items()}


@pytest.mark.parametrize("output", ["out.xlsx", "out.parquet", "out.jsonl.gz"])
async def test_a_packed_file_that_is_not_creche_s_is_left_alone(desk, output):
    desk.write("id,prompt\na,cat\n")
    await desk.run(output=output)
    if output.endswith("xlsx"):
        openpyxl.load_workbook(output).save(output)
    elif output.endswith("parquet"):
        polars.read_parquet(output).write_parquet(output)
    else:
        Path(output).write_bytes(gzip.compress(b"my notes"))
    saved = Path(output).read_bytes()
    with pytest.raises(ConfigError, match=r"saved again|not creche's output"):
        await desk.run(output=output)
    assert Path(output).read_bytes() == saved


async def test_an_output_inside_the_input_folder_is_refused(desk):
    desk.write("Hello", "a.txt")
    with pytest.raises(ConfigError, match="would become a row"):
        await desk.run(".", "out.csv")
