import itertools
import json
import math
import re
from collections import Counter

import pytest

from forklab.errors import InputError
from forklab.randomness import stream
from forklab.study.tasks import CountdownTask, GcdTask, GradedTask
from forklab.tasks.catalog import (
    constant_baseline,
    draw_problem,
    guessing_pass_at_k,
    problem_set,
    reward,
    worked_reply,
)
from forklab.tasks.problems import Problem, problem_from_fields


def numbers(problem):
    return tuple(sorted(map(int, re.findall(r"\d+", problem.prompt))))


def test_gcd_answers_are_right_and_balanced():
    problems = problem_set(GcdTask(), "test", 200, 0)
    assert all(int(each.answer) == math.gcd(*numbers(each)) < numbers(each)[0] for each in problems)
    assert Counter(each.answer for each in problems) == {str(answer): 10 for answer in range(1, 21)}
    assert constant_baseline(problems) == 0.05
    drawn = [draw_problem(GcdTask(max_answer=4), "train", stream(index)) for index in range(400)]
    assert constant_baseline(drawn) < 0.32


def test_the_splits_partition_all_gcd_problems_whatever_their_order_or_wording():
    every = {(a, b) for b in range(2, 21) for a in range(2, b) if math.gcd(a, b) < min(3, a)}
    task = GcdTask(max_number=20, max_answer=2)
    found = {}
    for split in ("train", "test"):
        with pytest.raises(InputError, match="max_number") as failure:
            problem_set(task, split, 1000, 0)
        count = int(re.search(r"only (\d+)", str(failure.value))[1])
        found[split] = [numbers(problem) for problem in problem_set(task, split, count, 0)]
    assert sorted(found["train"] + found["test"]) == sorted(every)
    assert all(numbers(draw_problem(task, "test", stream(index))) in found["test"] for index in range(50))


def test_a_sum_is_in_one_split_in_every_grade():
    def sums(standard, split):
        task = GradedTask(standards=standard, style="terse", max_operand=10)
        drawn = [draw_problem(task, split, stream(index)) for index in range(200)]
        return {("+" in problem.prompt, numbers(problem)) for problem in drawn}

    assert sums("K.OA.A.2", "test") & sums("2.NBT.B.5", "test")
    assert not sums("K.OA.A.2", "test") & sums("2.NBT.B.5", "train")


def test_a_set_depends_on_its_seed_alone_and_grows_at_the_end():
    small, large, other = (problem_set(GradedTask(), "test", *both) for both in ((40, 1), (90, 1), (40, 2)))
    assert small == large[:40] != other
    assert len({problem.id for problem in large}) == 90
    assert set(Counter(problem.standard for problem in large).values()) == {3}


@pytest.mark.parametrize("size", [2, 3, 6])
def test_countdown_solutions_use_the_given_numbers_and_reach_the_target(size):
    problems = problem_set(CountdownTask(numbers=size, style="terse"), "test", 30, 0)
    for problem, another in itertools.pairwise(problems):
        target, *given = map(int, re.findall(r"\d+", problem.prompt))
        assert eval(problem.answer) == target <= 100
        assert sorted(map(int, re.findall(r"\d+", problem.answer))) == sorted(given)
        assert reward(problem, worked_reply(problem, True)) == 1
        assert reward(problem, another.answer) == reward(problem, str(target)) == 0
    assert constant_baseline(problems) == 1 / 30


def test_baselines_equal_brute_force():
    answers = {"a": ["1/2", "0.5", "3"], "b": ["3", "3.0", "4", "5"]}
    problems = [Problem("", "?", answer, standard=name) for name in answers for answer in answers[name]]
    best = max(sum(reward(each, guess.answer) for each in problems) for guess in problems)
    assert constant_baseline(problems) == best / 7 == 3 / 7
    for k in (1, 3):
        passed = 0
        for problem in problems:
            tries = list(itertools.product(answers[problem.standard], repeat=k))
            passed += sum(any(reward(problem, guess) for guess in each) for each in tries) / len(tries)
        assert guessing_pass_at_k(problems, k) == pytest.approx(passed / 7)
    assert guessing_pass_at_k(problems[-1:], 2, reference=problems) == 1 - 0.75**2


def test_rows_of_each_layout():
    gsm = {"question": "How many?", "answer": "2 * 600 = <<2*600=1200>>1200.\n#### 1,200"}
    assert problem_from_fields(gsm, "7") == Problem("7", "How many?", "1,200", "2 * 600 = 1200.")
    camps = {"statement": "Add.", "answer": "70.0000000000000", "standard": "7.NS.A.1-decimal"}
    assert problem_from_fields(camps, "7") == Problem("7", "Add.", "70", "", "7", "7.NS.A.1-decimal")
    own = {"Question ": "Subtract.", "Answer": 0, "grade": 3.0, "explanation": "Nothing is left."}
    assert problem_from_fields(own, "7") == Problem("7", "Subtract.", "0", "Nothing is left.", "3")
    assert problem_from_fields({"question": "q", "answer": 1e-7}, "7").answer == "0.0000001"


@pytest.mark.parametrize("answer", [None, " ", "work ####", float("nan"), [1]])
def test_a_row_without_an_answer_is_named(answer):
    with pytest.raises(InputError, match=r"q\.csv:3"):
        problem_from_fields({"question": "q", "answer": answer}, "q.csv:3")


def test_public_rows_earn_their_own_reward(shared_data):
    rows = json.loads((shared_data / "mathcamps.json").read_text())[::10]
    rows += map(json.loads, (shared_data / "train.jsonl").read_text().splitlines()[:300])
    for row in rows:
        problem = problem_from_fields(row, "row")
        assert reward(problem, worked_reply(problem, True)) == reward(problem, row["answer"]) == 1, row
