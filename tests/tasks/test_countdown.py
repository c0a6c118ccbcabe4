import operator
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forklab.study.tasks import CountdownTask
from forklab.tasks.puzzles import evaluate

seeded = settings(derandomize=True, max_examples=150, deadline=None, database=None)
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def join(left, symbol, right):
    undefined = None in (left[2], right[2]) or (symbol == "/" and right[2] == 0)
    value = None if undefined else OPERATIONS[symbol](left[2], right[2])
    return f"({left[0]} {symbol} {right[0]})", left[1] + right[1], value


trees = st.recursive(
    st.integers(0, 30).map(lambda number: (str(number), [number], Fraction(number))),
    lambda branch: st.builds(join, branch, st.sampled_from("+-*/"), branch),
    max_leaves=8,
)


@seeded
@given(trees)
def test_an_expression_has_the_value_of_the_tree_that_wrote_it(tree):
    text, numbers, value = tree
    assert evaluate(text) == (None if value is None else (tuple(sorted(numbers)), value))


@seeded
@given(st.text("0345 ()+-*/.=x\n", max_size=20))
def test_only_a_solution_with_all_three_numbers_scores(text):
    assert not CountdownTask.is_correct("(3 + 4) * 5", text) or set("345*+") <= set(text.replace("x", "*"))


@pytest.mark.parametrize(
    "completion",
    [
        "5*(4+3)",
        "3 + 4 = 7.\nAnswer: (3 + 4) × 5 = 7 × 5 = 35.",
        "<think>3 * 4 + 5</think><answer>[3 + 4] x 5</answer>",
        "So $\\boxed{5 \\times \\left(3+4\\right)}$",
        "The answer is **35 = (3 + 4) * 5**",
        "**(3 + 4) * 5**",
    ],
)
def test_any_solution_scores(completion):
    assert CountdownTask.is_correct("(3 + 4) * 5", completion)


@pytest.mark.parametrize(
    "completion",
    [
        "35",
        "7 * 5",
        "3 + 4 * 5 = 35",
        "(3 + 4) * 5 * 1",
        "(3 + 4) * 5 * 5 / 5",
        "(3 + 4) * 5.5",
        "(3 + 4) * 5 ** 2",
        "(3 + 4) * 5²",
        "(3 + 4) * 5\n3 * 4 * 5",
        "9**9**9**9",
        "__import__('math').floor(35)",
        pytest.param("(" * 5000 + "3+4" + ")" * 5000, id="deep"),
        pytest.param("1+" * 50_000, id="long"),
    ],
)
def test_what_breaks_the_rules_does_not(completion):
    assert not CountdownTask.is_correct("(3 + 4) * 5", completion)


def test_steps_may_pass_through_fractions_exactly():
    assert evaluate("8 / (3 - 8 / 3)") == ((3, 3, 8, 8), 24)
