"""Every generator is checked by a solver that reads only the text of the problem."""

import re
from fractions import Fraction

import pytest

from forklab.study.tasks import STANDARDS, GradedTask
from forklab.tasks.catalog import problem_set, reward, worked_reply
from forklab.tasks.problems import GRADES, grade_of


def value(text, **variables):
    text = re.sub(r"(\d)([xy])", r"\1*\2", text).replace("^", "**").replace("% of", "/100*")
    return eval(re.sub(r"[\d.]+", r"Fraction('\g<0>')", text), {"Fraction": Fraction}, variables)


def holds(statement, **variables):
    left, right = statement.split("=")
    return value(left, **variables) == value(right, **variables)


def is_solution(prompt, answer):
    given = [Fraction(number) for number in re.findall(r"-?\d+", prompt)]
    found = [int(number) for number in re.findall(r"-?\d+", answer)]
    if "_" in prompt:
        left, right = map(value, prompt.split("_"))
        return {"<": left < right, ">": left > right, "=": left == right}[answer]
    if "factor" in prompt:
        return set(found) == {factor for factor in range(1, 101) if given[0] % factor == 0}
    if "perimeter" in prompt:
        return found == [2 * sum(given)]
    if "slope" in prompt:
        return given[1] + Fraction(answer) * (given[2] - given[0]) == given[3]
    if " R " in prompt:
        return tuple(found) == divmod(*given)
    if prompt.endswith("x, y = ?"):
        return all(holds(each, x=found[0], y=found[1]) for each in prompt.split(". ")[0].split(","))
    if prompt.endswith("x = ?"):
        return [holds(prompt.split(". ")[0], x=found[0] + step) for step in (0, 1)] == [True, False]
    if "=" not in prompt:
        return [*given, *found] == [given[0] + step for step in range(4)]
    return holds(prompt.replace("?", f"({answer})"))


def test_the_schema_and_the_generators_list_the_same_standards():
    assert tuple(dict.fromkeys(map(grade_of, STANDARDS))) == GRADES


@pytest.mark.parametrize("standard", STANDARDS)
def test_answers_explanations_and_wordings(standard):
    terse = problem_set(GradedTask(standards=standard, style="terse"), "train", 40, 0)
    words = problem_set(GradedTask(standards=standard), "train", 40, 0)
    for short, long in zip(terse, words, strict=True):
        assert is_solution(short.prompt, short.answer), short
        assert (short.id, short.answer, short.group) == (long.id, long.answer, standard[0])
        assert set(re.findall(r"\d+", short.prompt)) == set(re.findall(r"\d+", long.prompt))
        assert reward(long, worked_reply(long, True)) == reward(long, worked_reply(long, False)) == 1
        assert reward(long, long.prompt) == reward(short, short.prompt) == 0 or long.answer.isdigit(), long
        for step in re.findall(
            r"(?:^|(?<=[.:] ))([-\d(][-\d.+*/() ]* = -?\d+(?:[./]\d+)?)\.", long.explanation
        ):
            assert holds(step), long
        if standard[0] in "K12345":
            assert not re.search(r"-\d|\^|\bx\b", f"{short.prompt} {long.prompt} {worked_reply(long, True)}")
    assert len({re.sub(r"[-\d]+", "", problem.prompt) for problem in words}) >= 3


@pytest.mark.parametrize("split", ["train", "test"])
def test_every_standard_has_problems_under_the_lowest_bound(split):
    problems = problem_set(GradedTask(style="terse", max_operand=10), split, 2 * len(STANDARDS), 0)
    assert {problem.standard for problem in problems} == set(STANDARDS)
    for problem in problems:
        assert max(map(float, re.findall(r"\d+(?:\.\d+)?", problem.prompt))) <= 10
        assert is_solution(problem.prompt, problem.answer)


def test_signed_sums_are_never_primary_school_sums():
    task = GradedTask(standards="7.NS.A.1", style="terse", max_operand=30)
    assert all(
        re.search(r"-\d", f"{each.prompt} {each.answer}") for each in problem_set(task, "train", 300, 0)
    )
