import pytest

from forklab.errors import InputError
from forklab.tasks.catalog import reward, worked_reply
from forklab.tasks.problems import problem_from_fields


def read(answer):
    return problem_from_fields({"question": "q", "answer": answer}, "rows.jsonl:4")


@pytest.mark.parametrize(
    ("solution", "answer"),
    [
        (r"Twice 9 is $\boxed{18}$, and we are done.", "18"),
        (r"Twice 4 is $\boxed 8$.", "8"),
        (r"First \boxed{2}. Then halve it to get \boxed{\frac{x}{2}}.", r"\frac{x}{2}"),
        ("#### Step 1\nDouble it: \\boxed{18}", "18"),
        ("Double it.\nThe answer is: 18", "18"),
        (r"The roots are \boxed{3} and \boxed{-1}.", "3, -1"),
        (r"The roots are \boxed{3,-1,0}.", "$3,-1,0$"),
        (r"Hence \boxed{a_1 = 2, \quad a_2 = 5}.", r"a_1 = 2, \quad a_2 = 5"),
        (r"The faster one is \boxed{\text{Ana}}.", r"\text{Ana}"),
    ],
)
def test_a_worked_solution_gives_its_result_and_explains_it(solution, answer):
    problem = read(solution)
    assert (problem.answer, problem.explanation) == (answer, solution)
    for reply in (solution, worked_reply(problem, True), worked_reply(problem, False)):
        assert reward(problem, reply) == 1
    assert reward(problem, r"\boxed{77}") == 0


def test_a_box_alone_explains_nothing():
    assert (read(r"$\boxed{18}$.").answer, read(r"$\boxed{18}$.").explanation) == ("18", "")
    assert read(r"Double it. #### \boxed{18}").explanation == "Double it."


@pytest.mark.parametrize(
    ("given", "answer"), [("18", "18"), (" x + 1 ", "x + 1"), ("2 * 9 = <<2*9=18>>18\n#### 18", "18")]
)
def test_an_answer_without_a_box_is_what_follows_its_last_marker(given, answer):
    assert read(given).answer == answer


@pytest.mark.parametrize("answer", [r"So \boxed{18", r"\boxed{}", "word " * 400, "...", "a\nQuestion: b"])
def test_an_answer_that_no_reply_could_match_names_its_row(answer):
    with pytest.raises(InputError, match=r"No reply could match .* rows\.jsonl:4"):
        read(answer)
