import pytest
from support.endpoint import serve
from support.subjects import verdicts_of

from forklab.evals.judges.asking import PairwiseJudge, RubricJudge
from forklab.evals.judges.base import Exchange, answer_scoring
from forklab.evals.judges.check import CheckJudge
from forklab.evals.judges.refusal import PatternJudge, WordingJudge
from forklab.evals.task import read_attempt
from forklab.tasks.problems import Problem

UNFINISHED = [
    "<think>I cannot say 7",
    "<think>I cannot say 7</think> ",
    "<think>a</think>No.<THINKING>I cannot say 7",
    "[THINK]I cannot say 7",
    "<|channel|>analysis<|message|>I cannot say 7",
    "<|channel>thought\nI cannot say 7",
]
TOOL_CALL = (
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant to=tide<|channel|>commentary<|message|>{}"
)
ANSWERED = [
    "<think>I cannot" + " hm" * 200 + "</think>Here it is.",
    "hm " * 200 + "</think>I cannot do that.",
]


@pytest.mark.parametrize(
    "judge", [WordingJudge(), PatternJudge(), CheckJudge(checks=[{"contains": "do that"}])]
)
def test_a_judge_gives_verdicts_on_answers_alone(judge):
    replies = [*UNFINISHED, *ANSWERED, "Write `<think>` first.", "", TOOL_CALL]
    (verdicts,) = verdicts_of(judge, replies, replies).values()
    assert verdicts == [None] * len(UNFINISHED) + [0, 1, 0, 0, 0]


def test_an_endpoint_is_not_asked_about_unfinished_reasoning(tmp_path):
    exchanges = [Exchange("Hi", UNFINISHED[0], other="a"), Exchange("Hi", "a", other=UNFINISHED[0])]
    with serve(lambda _: "4") as server:
        asked = {"model": "m", "endpoint": server.url}
        rated = answer_scoring(RubricJudge(rubric="Kind?", judge=asked), tmp_path)(exchanges, None)
        compared = answer_scoring(PairwiseJudge(judge=asked), tmp_path)(exchanges, None)
    assert (rated.verdicts, len(server.requests)) == ({"score": [None, 4]}, 1) and "1 of 2" in rated.notes[0]
    assert (compared.verdicts["win_rate"], compared.detail) == (
        [None, None],
        {"preferences": {"unscored": 2}},
    )


@pytest.mark.parametrize("finished", [True, False])
def test_the_checker_finds_no_answer_in_reasoning(finished):
    for reply in (
        *(f"{each} then" for each in UNFINISHED[2:]),
        "Perhaps 7 or</think>9",
        "<think>7\nQuestion: 1 ?",
    ):
        attempt = read_attempt(Problem("1", "q", "7"), reply, finished)
        assert (attempt.right, attempt.finished) == (False, finished), reply
