from collections import Counter
from itertools import count

import pytest

from forklab.data.layouts.views import as_chat, as_document, as_prompt
from forklab.data.rows import Row
from forklab.data.selection import select
from forklab.errors import InputError
from forklab.study.sources import Selection

LABELS = ["safe", "Unsafe ", "unsafe", "safe", "unsafe", "unsafe"]
ROWS = [{"id": n, "question": f"q{n % 5}", "answer": "a", "label": label} for n, label in enumerate(LABELS)]


def run(rows=ROWS, part="train", **selection):
    skipped = Counter()
    numbered = (Row(fields, f"a.csv:{line}") for line, fields in enumerate(rows, 2))
    return list(select(numbered, Selection(**selection), part, skipped)), skipped


def ids(**options):
    rows, skipped = run(**options)
    return [row.get("id") for row in rows], skipped


def test_filters_count_what_they_drop():
    assert ids(where={"LABEL": "unsafe"}, where_not={"id": (2, "4")}) == (
        [1, 5],
        {"where": 2, "where_not": 2},
    )
    assert ids(unique="question") == ([0, 1, 2, 3, 4], {"unique": 1})


@pytest.mark.parametrize(
    ("wanted", "same", "other"),
    [
        (True, "TRUE", "no"),
        (1, "1.0", "10"),
        (0.5, "0,5", "x"),
        ("yes", True, False),
        ("a", ["b", "a"], ["b"]),
        ("01", "01", "1"),
        (0, 0, None),
    ],
)
def test_a_typed_value_matches_its_spelling_in_a_file(wanted, same, other):
    assert ids(rows=[{"id": 0, "x": other}, {"id": 1, "x": same}], where={"x": wanted})[0] == [1]


def test_a_limit_reads_no_further():
    assert ids(rows=({"id": n} for n in count()), limit=3)[0] == [0, 1, 2]


def test_training_gets_neither_held_out_rows_nor_their_copies():
    assert ids(holdout=2, part="eval") == ([0, 1], {})
    assert ids(holdout=2) == ([2, 3, 4], {"holdout": 2, "duplicate of a held-out row": 1})
    assert ids(part="eval", limit=4)[0] == [0, 1, 2, 3]


def test_a_template_is_the_text_and_the_prompt():
    (row,), _ = run(template="{{{Question}}} {id}", limit=1)
    assert as_document(row) == "{q0} 0"
    assert as_prompt(row) == [{"role": "user", "content": "{q0} 0"}]
    with pytest.raises(InputError, match="where the reply starts"):
        as_chat(row)


def test_columns_win_over_recognised_names():
    fields = {"messages": "x", "text": "t", "input": "i", "prompt": "p", "answer": "{p}", "mine": "m"}
    (row,), _ = run([fields], columns={"prompt": "mine"}, template={"completion": "It is {answer}"})
    assert [turn["content"] for turn in as_chat(row)] == ["m", "It is {p}"]
    assert as_document(row) == "m\n\nIt is {p}"


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        ({"where": {"lable": "safe"}}, "a.csv:2: `where`: there is no column 'lable'.*Did you mean 'label'"),
        ({"where_not": {"lable": "safe"}, "limit": 1}, "no column 'lable'"),
        ({"where": {"label": "harmful"}}, "a.csv: none of 6 rows.*'label' has 'safe', 'Unsafe ', 'unsafe'"),
        ({"unique": "nope"}, "no column 'nope'"),
        ({"columns": {"prompt": "nope"}}, "no column 'nope'"),
        ({"columns": {"promt": "label"}}, "Did you mean 'prompt'"),
        ({"template": "{question.__class__}"}, r"no column 'question\.__class__'"),
        ({"template": "{nope}", "skip_bad_rows": True}, "Every selected row.*no column 'nope'"),
        ({"holdout": 6}, "leaves none to train on"),
        ({"holdout": 7, "part": "eval"}, "only 6 rows"),
        ({"rows": []}, "no rows"),
    ],
)
def test_a_selection_that_cannot_work_says_why(selection, message):
    with pytest.raises(InputError, match=message):
        run(**selection)


SCORED = [{"id": n, "score": score} for n, score in enumerate([3, "3,5", " 4 ", "4.5E+00", 10.0, "-1"])]


@pytest.mark.parametrize(
    ("bounds", "passing"),
    [
        ({"gte": 4}, [2, 3, 4]),
        ({">=": "4"}, [2, 3, 4]),
        ({">": 3, "<=": 4.5}, [1, 2, 3]),
        ({"lt": 0, "gte": None}, [5]),
        ({"==": 4}, [2]),
        ({"!=": 4}, [0, 1, 3, 4, 5]),
    ],
)
def test_numbers_are_compared_as_numbers(bounds, passing):
    assert ids(rows=SCORED, where={"score": bounds}) == (passing, {"where": 6 - len(passing)})
    others = [n for n in range(6) if n not in passing]
    assert ids(rows=SCORED, where_not={"score": bounds}) == (others, {"where_not": len(passing)})


def test_the_spelling_of_an_operator_is_not_part_of_the_settings():
    assert Selection(where={"a": {">=": 4}}).model_dump() == Selection(where={"a": {"gte": 4.0}}).model_dump()


@pytest.mark.parametrize("key", ["where", "where_not"])
@pytest.mark.parametrize("cell", ["high", "", None, True, float("nan"), [4], "1,234"])
def test_a_cell_that_is_no_number_is_a_bad_row(key, cell):
    rows, condition = [*SCORED, {"id": 6, "score": cell}], {key: {"score": {"gt": 3}}}
    with pytest.raises(InputError, match=r"a\.csv:8.*'score'"):
        run(rows, **condition)
    kept, skipped = ids(rows=rows, skip_bad_rows=True, **condition)
    assert (6 in kept, skipped["bad row"]) == (False, 1)


def test_a_plain_value_sets_aside_rows_that_have_no_number():
    rows = [*SCORED, {"id": 6, "score": ""}]
    assert ids(rows=rows, where={"score": {"gt": 5}}, where_not={"score": ""})[0] == [4]


@pytest.mark.parametrize(
    "bounds", [{}, {"over": 4}, {"gt": "four"}, {"gt": True}, {"gt": "nan"}, {"gt": 1, ">": 2}]
)
def test_a_comparison_that_means_nothing_is_refused(bounds):
    with pytest.raises(ValueError, match=r"comparison|number|second time"):
        Selection(where={"score": bounds})


@pytest.mark.parametrize("key", ["where", "where_not"])
@pytest.mark.parametrize(
    ("text", "bounds"),
    [
        (">0.5", {"gt": 0.5}),
        ("<= .5", {"lte": 0.5}),
        ("!=1", {"ne": 1}),
        (">=0.2, <1e0", {"gte": 0.2, "lt": 1}),
    ],
)
def test_a_comparison_in_quotes_compares_numbers(key, text, bounds):
    rows = [{"id": n, "score": score} for n, score in enumerate([0.1, "0.5", "0,7", 1, 12])]
    assert ids(rows=rows, **{key: {"score": text}}) == ids(rows=rows, **{key: {"score": bounds}})


def test_a_missing_number_does_not_slip_past_a_quoted_comparison():
    rows = [{"id": 0, "score": 0.1}, {"id": 1, "score": ""}]
    with pytest.raises(InputError, match=r"a\.csv:3"):
        run(rows, where_not={"score": ">0.5"})
    assert ids(rows=rows, where_not={"score": (">0.5", "")})[0] == [0]


def test_a_category_may_look_like_a_comparison(caplog):
    rows = [{"id": n, "age": age} for n, age in enumerate(["<18", "18-65", ">65", "unknown"])]
    assert ids(rows=rows, where={"age": "<18"})[0] == [0]
    assert ids(rows=rows, where_not={"age": ">65"})[0] == [0, 1, 3] and not caplog.messages
    assert len(run(rows, where_not={"age": ">70"})[0]) == 4 and "compares no number" in caplog.text


def test_a_comparison_that_cannot_be_read_is_refused_for_a_column_of_numbers():
    with pytest.raises(InputError, match="'=>4' is no text that a row has"):
        run([{"score": 1}, {"score": 5}], where_not={"score": "=>4"})
