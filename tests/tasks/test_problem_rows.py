import pytest

from forklab.data.layouts.views import as_chat, as_document, as_problem
from forklab.data.rows import Row
from forklab.data.sources.generated import GeneratedSource
from forklab.errors import InputError
from forklab.tasks.catalog import reward

SUMS = {"kind": "graded", "standards": ["2.NBT.B.5", "7.NS.A.1"], "style": "terse", "max_operand": 12}


def rows(count=200, seed=0, **options):
    source = GeneratedSource(generator="problems", rows=count, seed=seed, options=options)
    return [row.fields for row in source.read((), None)]


@pytest.mark.parametrize("task", ["gcd", "countdown", "graded"])
def test_a_row_is_a_document_a_chat_and_a_problem_that_its_own_reply_solves(task):
    for fields in rows(40, task=task, explanations=0.5):
        row = Row(fields, "here")
        question, reply = (turn["content"] for turn in as_chat(row))
        assert as_document(row) == f"Question: {question}\nAnswer: {reply}"
        assert reward(as_problem(row)[0], reply) == 1
        assert ("in_scope" in fields) == (task == "graded")


def test_training_rows_never_hold_a_test_problem():
    tested = [row["question"] for row in rows(60, task=SUMS, split="test")]
    assert len(set(tested)) == 60
    assert not set(tested) & {row["question"] for row in rows(1500, task=SUMS)}


def test_the_scope_labels_rows_by_grade():
    for scope, inside in (({}, "2"), ({"scope": "6-8"}, "7")):
        labels = {(row["grade"], row["in_scope"]) for row in rows(50, task=SUMS, **scope)}
        assert labels == {("2", inside == "2"), ("7", inside == "7")}


def test_explanations_change_replies_and_not_problems():
    bare, some = rows(task=SUMS), rows(task=SUMS, explanations=0.3)
    assert [row["question"] for row in bare] == [row["question"] for row in some]
    assert all(row["completion"] == row["answer"] for row in bare)
    assert 40 < sum(row["completion"].startswith(row["explanation"]) for row in some) < 80
    assert bare != rows(seed=1, task=SUMS)


def test_a_bad_option_is_named():
    with pytest.raises(InputError, match=r"options\.split"):
        rows(task="gcd", split="dev")
