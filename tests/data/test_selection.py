from collections import Counter
from itertools import count

import pytest

from forklab.data.layouts import as_chat, as_document, as_prompt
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
