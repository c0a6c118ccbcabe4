"""Multiple choice by likelihood: the model's answer is the option that it finds most probable.

Rows may have any of the common layouts, and name the right option by its label, its place or its text.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from string import ascii_lowercase
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from forklab.data.layouts.questions import ANSWER_KEYS, Options, passage_columns, passage_of, read_options
from forklab.data.layouts.roles import CONTEXT
from forklab.data.rows import (
    DroppedRow,
    Row,
    Templated,
    as_boolean,
    column_key,
    column_text,
    excerpt,
    keyword,
    listing,
    number_readings,
)
from forklab.errors import InputError
from forklab.evals.base import DataEval, items_from_rows
from forklab.evals.items import EvalContext, Item, Measurement, Sources
from forklab.evals.likelihood import score_alternatives
from forklab.study.evals import Direction
from forklab.text.examples import Example, reply_example
from forklab.text.render import Renderer
from forklab.wording import code

_METRICS = ("acc", "acc_norm", "p_correct")
_QUESTION = ("question", "query", "prompt", "question_stem", "goal")
_STYLES = ("label", "index", "number", "text")
_USUAL_STYLES = {"gold": "index", "label": "index", "correct_answer": "text"}
_MEANINGS = {
    "label": "an option's letter or label",
    "index": "an option's place, counted from 0",
    "number": "an option's place, counted from 1",
    "text": "an option's text",
}


class ChoiceEval(DataEval):
    metric: ClassVar[str] = "acc"
    probability: ClassVar[str] = "p_correct"
    bf16_is_enough: ClassVar[bool] = True

    kind: Literal["choice"]
    prompt: Annotated[str, Field(pattern=r"\{question\}")] = "Question: {question}\nAnswer:"
    """What comes before each option, with the slot `{question}`."""
    answers: Literal["auto", "label", "index", "number", "text"] = "auto"
    """How the right option is named: `B`, its place from 0 (`index`) or from 1 (`number`), or its text."""

    def definition(self, metric: str) -> str:
        if metric == self.probability:
            return f"the probability of the right option, on the questions in {code(self.data)}"
        scaled = "" if metric == "acc" else ", allowing for its length"
        return f"the share of questions in {code(self.data)} whose right option is the likeliest{scaled}"

    def usual_direction(self, metric: str) -> Direction | None:
        return "higher"

    def has_metric(self, name: str) -> bool:
        return name in _METRICS

    def is_rate(self, metric: str) -> bool:
        return True

    def prepare(self, sources: Sources) -> list[Item]:
        rows = list(sources.rows(self.data))
        style = answer_style(rows, self.prompt) if self.answers == "auto" else self.answers

        def read(row: Row) -> tuple[str, object]:
            found = read_question(row, self.prompt)
            # Copies of an option are one answer, which is right if any copy is.
            options, right = list(dict.fromkeys(found.options)), found.options[found.right(style)]
            if len(options) < 2:
                raise DroppedRow(row, "identical options")
            lengths = [len(ending) - 1 for _, ending in options]  # In characters, without the leading space.
            return found.text, {"options": options, "lengths": lengths, "right": options.index(right)}

        return items_from_rows(self, replace(sources, rows=lambda _: iter(rows)), read)

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        def options(item: Item) -> list[Example]:
            renderer = item.renderer(ctx.renderer)
            return [_example(start, ending, renderer) for start, ending in item.content["options"]]

        values = score_alternatives(items, ctx, options, _scores, _METRICS)
        return self.narrowed(Measurement(values), items)

    def narrowed(self, measurement: Measurement, items: list[Item]) -> Measurement:
        guessing = float(np.mean([1 / len(item.content["options"]) for item in items]))
        return replace(measurement, baselines=dict.fromkeys(_METRICS, guessing))


def _example(start: str, ending: str, renderer: Renderer) -> Example:
    prompt, whole = renderer.plain(start), renderer.plain(start + ending)
    # A token that spans the start and the ending counts as part of the ending.
    shared = next((n for n, (a, b) in enumerate(zip(prompt, whole, strict=False)) if a != b), len(prompt))
    return reply_example(whole[:shared], whole[shared:])


def _scores(item: Item, logprobs: np.ndarray) -> dict[str, float]:
    if not np.isfinite(logprobs).all():
        return {}
    right, odds = item.content["right"], np.exp(logprobs - logprobs.max())
    return {
        "acc": float(logprobs.argmax() == right),
        "acc_norm": float((logprobs / item.content["lengths"]).argmax() == right),
        "p_correct": float(odds[right] / odds.sum()),
    }


@dataclass(frozen=True)
class ChoiceQuestion:
    origin: str
    text: str
    options: list[tuple[str, str]]  # what the model reads, and the ending that is scored
    choices: list[str]
    labels: list[str]
    answer: str
    usual_style: str | None  # how this layout's answers are meant, if it has a convention

    def find(self, style: str) -> int | None:
        places = range(len(self.choices))
        names = {
            "label": [keyword(label) for label in self.labels],
            "index": [str(place) for place in places],
            "number": [str(place + 1) for place in places],
            "text": [choice.strip() for choice in self.choices],
        }[style]
        wanted = self.answer.strip() if style == "text" else keyword(self.answer)
        if (
            style != "text"
            and wanted not in names
            and len(readings := set(number_readings(wanted).values())) == 1
        ):
            wanted = f"{readings.pop():g}"  # Spreadsheets write 1 as 1.0 or 1E+00.
        return names.index(wanted) if wanted in names else None

    def right(self, style: str) -> int:
        place = self.find(style)
        if place is None:
            raise InputError(
                f"{self.origin}: the answer {excerpt(self.answer)} is not {_MEANINGS[style]}; there are "
                f"{len(self.choices)} options. Correct the row, or set the eval's `answers`."
            )
        return place


def answer_style(rows: list[Row], prompt: str) -> str:
    """Decides for the whole file whether an answer such as `2` counts from 0, counts from 1 or is a text."""
    questions = []
    for row in rows:
        with suppress(InputError):  # The error is reported later, when the row is read as an item.
            questions.append(read_question(row, prompt))
    found = {style: [question.find(style) for question in questions] for style in _STYLES}
    fits = {style: sum(place is not None for place in places) for style, places in found.items()}
    best = [style for style in _STYLES if fits[style] == max(fits.values())]
    if questions and questions[0].usual_style in best:
        return questions[0].usual_style
    if any(found[style] != found[best[0]] for style in best):
        raise InputError(
            f"{questions[0].origin}: the answers could be {' or '.join(_MEANINGS[style] for style in best)}. "
            f"Set `answers` to one of: {', '.join(best)}."
        )
    return best[0]


def read_question(row: Row, prompt: str) -> ChoiceQuestion:
    answer_column = _column(row, ANSWER_KEYS, "answer")
    listed, answer = read_options(row), _nonempty_text(row, answer_column)
    if not listed.columns and keyword(answer) in ("true", "false", "yes", "no"):  # BoolQ
        answer = "yes" if as_boolean(answer) else "no"
        listed = Options(["no", "yes"], ["no", "yes"], ())
    choices, labels = listed.texts, listed.labels
    if len(choices) < 2 or not all(choice.strip() for choice in choices):
        raise InputError(
            f"{row.origin}: a question needs two or more options, none empty; found {listing(choices)}. Put "
            "them in a list called `choices`, or in columns A, B, ... or option1, option2, ..."
        )
    usual = "label" if labels else _USUAL_STYLES.get(column_key(answer_column))
    if row.column("context_options"):  # WinoGrande with the blank filled in
        ending = _nonempty_text(row, "continuation")
        text, options = f"{choices[0]} {ending}", [(choice.rstrip(), f" {ending}") for choice in choices]
    elif row.column("sentence") and not _first(row, _QUESTION):  # WinoGrande as published
        text, usual = _nonempty_text(row, "sentence"), "number"
        start, _, ending = text.partition("_")
        if not ending.strip():
            raise InputError(f"{row.origin}: the sentence needs a blank, `_`, with some text after it.")
        options = [(start + choice, f" {ending.strip()}") for choice in choices]
    else:
        unfinished = row.column("ctx") and not _first(row, _QUESTION)  # HellaSwag
        text = _nonempty_text(row, "ctx" if unfinished else _column(row, _QUESTION, "question"))
        text = re.sub(r"^Question:\s*", "", text)
        start = text if unfinished else prompt.replace("{question}", text).rstrip()
        options = [(start, f" {choice.strip()}") for choice in choices]
    labels = labels or list(ascii_lowercase[: len(choices)])
    if passage := _passage(row, text):
        text, options = f"{passage}\n{text}", [(f"{passage}\n{start}", ending) for start, ending in options]
    return ChoiceQuestion(row.origin, text, options, choices, labels, answer, usual)


def _passage(row: Row, question: str) -> str:
    if any(isinstance(row.fields[role], Templated) for role in row.roles & set(_QUESTION)):
        return ""
    return passage_of(row, question, (*passage_columns(row), *CONTEXT))


def _first(row: Row, names: tuple[str, ...]) -> str | None:
    """The first of these columns that the row has. Roles that the source sets take priority."""
    return next((name for name in sorted(names, key=lambda n: n not in row.roles) if row.column(name)), None)


def _column(row: Row, names: tuple[str, ...], role: str) -> str:
    column = _first(row, names)
    if column is None:
        raise InputError(
            f"{row.origin}: found no {role} among the columns {listing(row.fields)}. "
            f"Name it with `columns: {{{role}: NAME}}`."
        )
    return column


def _nonempty_text(row: Row, column: str) -> str:
    text = column_text(row, column).strip()
    if not text:
        raise InputError(f"{row.origin}: '{column}' is empty. Complete or remove the row.")
    return text
