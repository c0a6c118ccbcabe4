"""Draws problems from a task, scores completions, and says what not reading the problem would score."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Literal

import numpy as np

from forklab.errors import InputError
from forklab.kinds import TASKS
from forklab.randomness import Dice, stream
from forklab.tasks.comparisons import in_order_asked
from forklab.tasks.problems import Problem, ProblemMaker, grade_of
from forklab.tasks.reasoning import is_only_reasoning

Split = Literal["train", "test"]

_TEST_ONE_IN = 5
# A stratum counts as used up after this many draws in a row that give nothing new.
_PATIENCE = 3000


def draw_problem(task: ProblemMaker, split: Split, rng: np.random.Generator) -> Problem:
    """One problem, with every GCD answer or graded standard equally likely."""
    stratum = Dice(rng).pick(task.strata())
    problem = next(_new_problems(task, stratum, split, rng, set()), None)
    if problem is None:
        raise InputError(f"The {task.kind} task has no {split} problem for {stratum}. {task.how_to_widen}")
    return problem


def problem_set(task: ProblemMaker, split: Split, count: int, seed: int) -> list[Problem]:
    """Distinct problems, dealt in turn from each answer or standard that still has a new one.

    A smaller set with the same seed is the start of a larger one.
    """
    problems = list(islice(deal_problems(task, split, seed), count))
    if len(problems) < count:
        raise InputError(
            f"The {task.kind} task gave only {len(problems)} distinct {split} problems, and {count} are "
            f"needed. Ask for fewer. {task.how_to_widen}"
        )
    return problems


def deal_problems(task: ProblemMaker, split: Split, seed: int) -> Iterator[Problem]:
    """The problems of `problem_set`, for as long as the task has new ones."""
    seen: set[str] = set()
    strata = task.strata()
    # Shuffled, so that a set with fewer problems than strata does not favour the first ones.
    order = [strata[index] for index in stream("strata", seed).permutation(len(strata))]
    streams = [_new_problems(task, one, split, stream("problems", seed, split, one), seen) for one in order]
    while streams:
        for problems in list(streams):
            if problem := next(problems, None):
                yield problem
            else:
                streams.remove(problems)


def reward(problem: Problem, completion: str) -> float:
    """1 if the completion's final answer is right, else 0."""
    if is_only_reasoning(completion):  # A plugin's verifier need not know of reasoning.
        return 0.0
    completion = in_order_asked(problem.prompt, problem.answer, completion)
    return float(_verifier(problem.standard).is_correct(problem.answer, completion))


def stated_answer(problem: Problem, completion: str) -> Hashable | None:
    """Equal for two completions that give the same answer, right or wrong. None if there is none."""
    if is_only_reasoning(completion):
        return None
    completion = in_order_asked(problem.prompt, problem.answer, completion)
    return _verifier(problem.standard).given_answer(problem.answer, completion)


def worked_reply(problem: Problem, explain: bool) -> str:
    """A reply that earns the reward: the bare answer, or the explanation and then `Answer: ...`."""
    if explain and problem.explanation:
        return f"{problem.explanation}\nAnswer: {problem.answer}"
    return problem.answer


def constant_baseline(problems: Sequence[Problem]) -> float:
    """The score of the best single answer, given to every problem."""
    _require_some(problems)
    return max(Counter(map(_meaning, problems)).values()) / len(problems)


def guessing_pass_at_k(problems: Sequence[Problem], k: int, reference: Sequence[Problem] = ()) -> float:
    """The pass@k of k independent guesses from the answers of each problem's own standard.

    The guesser knows the answers of `problems` themselves, which flatters it when k nears their
    number. A large `reference` drawn from the same task takes their place and removes that bias.
    """
    return sum(1 - (1 - chance) ** k for chance in guessing_chances(problems, reference)) / len(problems)


def guessing_chances(problems: Sequence[Problem], reference: Sequence[Problem] = ()) -> list[float]:
    """For each problem, the chance that one such guess is right."""
    _require_some(problems)
    known = reference or problems
    answers = Counter((_pool(problem), _meaning(problem)) for problem in known)
    sizes = Counter(map(_pool, known))
    return [answers[_pool(each), _meaning(each)] / max(1, sizes[_pool(each)]) for each in problems]


def _pool(problem: Problem) -> str:
    return problem.standard or problem.group


def _meaning(problem: Problem) -> Hashable:
    return _verifier(problem.standard).parse_answer(problem.answer)


@cache
def _verifier(standard: str) -> type[ProblemMaker]:
    return TASKS.load(standard) if standard in TASKS.names() else ProblemMaker


def _require_some(problems: Sequence[Problem]) -> None:
    if not problems:
        raise InputError("A baseline needs at least one problem, and there are none.")


def _new_problems(
    task: ProblemMaker, stratum: int | str, split: Split, rng: np.random.Generator, seen: set[str]
) -> Iterator[Problem]:
    if split not in ("train", "test"):
        raise InputError(f"'{split}' is not a split; use train or test.")
    dice, standard, misses = Dice(rng), task.standard(stratum), 0
    while misses < _PATIENCE:
        misses += 1
        if (draft := task.draft(stratum, rng)) is None:
            continue
        digest = draft.digest
        if digest in seen or (int(digest, 16) % _TEST_ONE_IN == 0) != (split == "test"):
            continue
        seen.add(digest)
        misses = 0
        # Chosen in either style, so that both styles draw the same problems.
        wording = dice.pick(draft.wordings)
        prompt = draft.terse if task.style == "terse" else wording
        name = f"{task.kind}-{digest}"
        yield Problem(name, prompt, draft.answer, draft.explanation, grade_of(standard), standard)
