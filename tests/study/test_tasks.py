import pytest
from pydantic import TypeAdapter, ValidationError

from forklab.study.tasks import GcdTask, Task

read = TypeAdapter(Task).validate_python


def test_a_bare_word_is_a_kind():
    assert read("gcd") == read({"kind": "gcd"}) == GcdTask()


def test_grades_have_one_spelling_and_add_to_standards():
    assert read({"kind": "graded", "grades": "k-1"}) == read({"kind": "graded", "grades": [1, 0, "K"]})
    task = read({"kind": "graded", "grades": "K", "standards": "7.NS.A.1"})
    assert task.chosen_standards == ("K.CC.A.2", "K.CC.C.7", "K.OA.A.2", "7.NS.A.1")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "graded", "grades": 9}, "not a grade"),
        ({"kind": "graded", "grades": "5-K"}, "not a grade"),
        ({"kind": "graded", "standards": "7.NS.A1"}, "Did you mean '7.NS.A.1'"),
        ({"kind": "graded", "max_operand": 3}, "10"),
        ({"kind": "gcd", "max_number": 30, "max_answer": 20}, "at least"),
    ],
)
def test_impossible_settings_say_why(settings, message):
    with pytest.raises(ValidationError, match=message):
        read(settings)
