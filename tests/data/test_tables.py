import csv
import gzip

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from forklab.data.readers.csv_rows import unguard_formula
from forklab.data.readers.files import read_rows
from forklab.data.readers.tables import csv_cell, number_column, read_table, write_cells, write_csv
from forklab.data.rows import as_boolean, as_number, as_text
from forklab.errors import InputError
from forklab.report.importers.table import parse_seed, read_items


@pytest.fixture
def table(tmp_path):
    def table(text, name="items.csv", required=("arm", "value")):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return read_table(tmp_path / name, required)

    return table


@pytest.mark.parametrize(
    ("text", "number"),
    [
        (" 0,5", 0.5),
        ("0,125", 0.125),
        ("1.234", 1.234),
        ("1,234.5", 1234.5),
        ("1.234,5", 1234.5),
        ("1\xa0234,5", 1234.5),
        ("−1E-2", -0.01),
        ("１２", 12),
        ("1,234,567", 1234567),
        (3, 3),
    ],
)
def test_numbers_as_people_write_them(text, number):
    assert as_number(text) == number


@pytest.mark.parametrize(
    "value", ["1,234", "", None, "NA", "nan", "1e999", 10**400, "5%", "1_0", "1,2,3", True, [1]]
)
def test_what_is_not_plainly_a_number_is_refused(value):
    with pytest.raises(InputError, match=r"^a\.csv:3: "):
        as_number(value, "a.csv:3")


def test_truth_values_and_text():
    assert [as_boolean(value) for value in ["TRUE", " yes", 1, 1.0, "No", "0", False]] == [True] * 4 + [
        False
    ] * 3
    assert [as_text(value) for value in ["null", 7, True]] == ["null", "7", "true"]
    for read, value in [
        (as_boolean, "2"),
        (as_boolean, None),
        (as_boolean, ""),
        (as_text, None),
        (as_text, []),
    ]:
        with pytest.raises(InputError):
            read(value)


def test_a_messy_table_keeps_its_text_and_its_line_numbers(table):
    found = table('Run;one;two\n\n Arm ;VALUE;Some Note\n NA ;0,5;"a\nb"\n\nnull;1,250;\ncafe\u0301;2;x\n')
    assert found.to_dict("list") == {
        "arm": ["NA", "null", "café"],
        "value": ["0,5", "1,250", "2"],
        "some_note": ["a\nb", "", "x"],
    }
    assert list(found.index) == ["items.csv:4", "items.csv:7", "items.csv:8"]
    assert number_column(found, "value").tolist() == [0.5, 1.25, 2]


@pytest.mark.parametrize("other", ["WEB", "web.", "ｗｅｂ"])
def test_names_that_look_alike_are_pointed_out(table, caplog, other):
    assert table(f"arm,value\nweb,1\nweb,1.\n{other},1\n")["arm"].nunique() == 2
    (notice,) = caplog.messages
    assert notice.startswith(f"items.csv:4: arm '{other}' is kept apart from 'web'")


def test_a_json_table_may_bring_columns_late(table):
    found = table('{"arm": "=a", "value": true}\n{"Arm": "b", "value": 0, "metric": "m"}\n', "items.jsonl")
    assert found.to_dict("list") == {"arm": ["=a", "b"], "value": ["true", "0"], "metric": ["", "m"]}
    assert number_column(found, "value").tolist() == [1, 0]


@pytest.mark.parametrize(
    "cells",
    [
        ("1", "1,250"),
        ("0,5", "0.25"),
        ("0,5", "1.250"),
        ("0.5", "1,250"),
        ("1", "nan"),
        ("1", ""),
        ("0.5", "yes"),
    ],
)
def test_a_doubtful_number_is_named_by_line(table, cells):
    with pytest.raises(InputError, match=r"items\.csv:3, column 'value'"):
        number_column(table("arm;value\na;{}\nb;{}\n".format(*cells)), "value")


def test_an_allowed_empty_cell_is_unknown_and_not_zero(table):
    assert (
        str(number_column(table("arm,value\na,\nb,2\n"), "value", allow_empty=True).tolist()) == "[nan, 2.0]"
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "arm,valu\na,1\n", "no column 'value'.*Did you mean 'valu'"),
        ("a.csv", "arm,value\n", "no rows"),
        ("a.json", "[]", "no rows"),
    ],
)
def test_a_table_without_what_is_required_is_refused(table, name, text, message):
    with pytest.raises(InputError, match=message):
        table(text, name)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.text("=+-@'\"\t\r\n ,;|1aé", max_size=6), min_size=1, max_size=4))
@example(["'=1", "-5", "=SUM(A1)", "id"])
def test_written_text_is_never_a_formula_and_reads_back(tmp_path_factory, texts):
    path = tmp_path_factory.getbasetemp() / "round-trip.csv"
    write_cells(path, [["id", "text"], *(["1", csv_cell(text)] for text in texts)])
    assert [unguard_formula(row.need("text")) for row in read_rows(path)] == texts
    write_csv(path, ["id", "text"], enumerate(texts))
    once = path.read_bytes()
    write_csv(path, ["id", "text"], [list(row.fields.values()) for row in read_rows(path)])
    assert path.read_bytes() == once
    with path.open(newline="", encoding="utf-8") as file:
        for _, cell in csv.reader(file):
            if cell.startswith(("\t", "\r")) or cell.lstrip().startswith(tuple("=+-@")):
                float(cell.replace(",", "."))


@pytest.mark.parametrize("separator", ";\t|")
def test_a_formula_after_another_separator_stays_inside_quotes(tmp_path, separator):
    write_csv(tmp_path / "a.csv", "ab", [(1, f"x{separator}=2")])
    assert (tmp_path / "a.csv").read_text() == f'a,b\n1,"x{separator}=2"\n'


def test_a_column_that_first_appears_in_a_later_batch_is_empty_before_it(table):
    found = table('{"arm": "a", "value": 1}\n' * 500 + '{"arm": "b", "value": 0, "metric": "m"}', "a.jsonl")
    assert found["metric"].tolist() == [""] * 500 + ["m"]
    assert found.index[-1] == "a.jsonl:501"


def test_numbers_stay_numbers(tmp_path):
    write_csv(tmp_path / "a.csv", "abcde", [(-0.1, -3, None, float("nan"), "-x")])
    assert (tmp_path / "a.csv").read_text() == "a,b,c,d,e\n-0.1,-3,,,'-x\n"


def test_a_leading_quote_is_part_of_a_cell(tmp_path):
    (tmp_path / "a.csv").write_text("'=name,b\n'@home' is a tag,'- so he said\n")
    assert next(read_rows(tmp_path / "a.csv")).fields == {"'=name": "'@home' is a tag", "b": "'- so he said"}


@pytest.mark.parametrize(
    ("header", "names", "read"),
    [
        ("arm,seed,stage,eval,metric,item,value", ["'=a", "''@b"], ["=a", "'@b"]),
        ("arm,seed,stage,eval,metric,item,value", ["'=a", "=a"], ["'=a", "=a"]),
        ("arm,seed,eval,stage,metric,item,value", ["'@home' is a tag", "b"], ["'@home' is a tag", "b"]),
    ],
)
def test_only_a_table_that_forklab_could_have_written_is_unescaped(tmp_path, header, names, read):
    (tmp_path / "a.csv").write_text("\n".join([header, *(f"web,0,s,e,m,{name},'-1" for name in names)]))
    items = read_items(tmp_path / "a.csv").items
    assert (items["item"].tolist(), items["value"].tolist()) == (read, [-1, -1])


def test_labels_and_seeds_may_be_written_as_any_number():
    assert [as_boolean(text) for text in ("1E+00", "1.00", "+1", "1,00E+00", "1,0")] == [True] * 5
    assert [as_boolean(text) for text in ("0E+00", "0.000", "-0")] == [False] * 3
    assert parse_seed("4.20E+01", "") == 42
    for read, text in [(as_boolean, "1,000"), (as_boolean, "1E+01"), (parse_seed, "1.23E+08")]:
        with pytest.raises(InputError):
            read(text, "")


def test_a_long_untidy_table_keeps_every_row_and_its_line(tmp_path):
    rows = "".join(f" e\u0301{n % 3} ; {n}\n" for n in range(45_000))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(f"Title\n\narm;value\n{rows}".encode()))
    found = read_table(tmp_path / "a.csv.gz", ["arm", "value"])
    assert found["arm"].tolist() == ["é0", "é1", "é2"] * 15_000
    assert number_column(found, "value").tolist() == list(range(45_000))
    assert found.index[-1] == "a.csv.gz:45003"


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_csv(tmp_path / "a.csv", ["a"], [[1]])
    with pytest.raises(ZeroDivisionError):
        write_csv(tmp_path / "a.csv", ["a"], ([1 / n] for n in (1, 0)))
    assert [file.read_text() for file in tmp_path.iterdir()] == ["a\n1\n"]
