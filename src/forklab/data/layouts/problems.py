"""The view of a row as a problem: a prompt, and an answer to check replies against."""

from typing import Any

from forklab.data.layouts.turns import decode_cell, is_given, message
from forklab.data.layouts.views import as_question, question_of
from forklab.data.rows import Row, column_key, excerpt
from forklab.errors import InputError
from forklab.tasks.problems import QUESTION_COLUMNS, Problem, problem_from_fields
from forklab.text.template import Message

_ANSWER = ("answer", "ground_truth", "reference_answer", "solution")


def as_problem(row: Row) -> tuple[Problem, list[Message]]:
    """The problem, and the chat that poses it."""
    fields = {column_key(name): value for name, value in row.fields.items()}
    # A blank cell gives way to the next column that can hold the question.
    filled = {
        name: value
        for name, value in row.fields.items()
        if column_key(name) not in QUESTION_COLUMNS or is_given(value)
    }
    messages = as_question(Row(filled, row.origin, row.roles & filled.keys()))
    if messages:
        fields["question"] = question_of(messages)
    problem = problem_from_fields(fields | _answer(row, fields), row.origin)
    if messages == [message("user", fields.get("question", ""))] or not messages:
        messages = [message("user", problem.prompt)]
    return problem, messages


def _answer(row: Row, fields: dict[str, Any]) -> dict[str, Any]:
    if "answer" not in row.roles and not is_given(fields.get("answer")) and fields.get("reward_model"):
        where = row.where("reward_model")
        reward = decode_cell(fields["reward_model"], where)
        if not isinstance(reward, dict) or reward.get("style") not in (None, "rule"):
            raise InputError(
                f"{where}: {excerpt(reward)} is not a rule with a `ground_truth`. Give the stage a `reward`."
            )
        truth = reward.get("ground_truth")
        return {"answer": truth[0] if isinstance(truth, list) and len(truth) == 1 else truth}
    # A worked solution must not stand in for the blank cell of a row that has an answer column.
    column = next(
        (name for name in sorted(_ANSWER, key=lambda n: n not in row.roles) if name in fields), None
    )
    return {"answer": fields[column]} if column else {}
