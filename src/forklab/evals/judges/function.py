"""A user's own function as a judge of replies, and as the `custom` eval, which can also read a checkpoint."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from forklab.data.layouts.views import as_document
from forklab.data.rows import Row, excerpt
from forklab.errors import InputError, NodeError
from forklab.evals.base import OpenEval, items_from_rows
from forklab.evals.generation import GenerationEval, ScorerEval, exchange_of, read_prompt
from forklab.evals.items import EvalContext, Item, Measurement, Reply, Sources
from forklab.evals.judges.base import BaseJudge, Exchange, Judgement, LabelKind, Scoring
from forklab.study.code import Code, CodeField
from forklab.study.keying import Files
from forklab.study.spec import Spec
from forklab.tasks.reasoning import is_only_reasoning
from forklab.user_code import exit_as_error, import_function
from forklab.wording import code

_Metrics = dict[str, float | None]


class FunctionSettings(Spec):
    function: CodeField
    """`f(prompt, completion, row)` gives a number, None for no score, or a mapping of metrics to either."""
    main_metric: str = Field(default="score", alias="metric")
    """The name of a lone number, and the metric that contrasts use unless they name another."""
    rate: bool = False
    """Whether all its metrics lie between 0 and 1, so that reports show them in points."""


class FunctionJudge(FunctionSettings, BaseJudge):
    """Your own function scores each reply."""

    kind: Literal["function"] = "function"

    def metric_names(self) -> tuple[str, ...]:
        return (self.main_metric,)

    def reads_prompt(self) -> bool:
        return True

    def check_tools(self, folder: Path) -> None:
        import_function(self.function, folder)

    def scoring(self, folder: Path) -> Scoring:
        function = import_function(self.function, folder)

        def score(exchanges: Sequence[Exchange], cache: Path | None) -> Judgement:
            scores = _score_replies(self, function, exchanges)
            names = dict.fromkeys([self.main_metric, *(name for found in scores for name in found)])
            return Judgement({name: [found.get(name) for found in scores] for name in names})

        return score

    def label_kind(self) -> LabelKind:
        return "probability" if self.rate else "number"


class FunctionEval(ScorerEval, FunctionJudge):
    """The mean of your own function over the replies."""

    kind: Literal["function"]

    def definition(self, metric: str) -> str:
        return f"the mean {code(metric)} that the study's own function gives replies to {code(self.data)}"

    def has_metric(self, name: str) -> bool:
        return True

    def is_rate(self, metric: str) -> bool:
        return self.rate


class CustomEval(FunctionSettings, OpenEval, GenerationEval):
    kind: Literal["custom"]
    reads: Literal["reply", "checkpoint"] = "reply"
    """With `checkpoint` the function is `f(folder, rows)`, and gives one result per row."""
    files: Files = ()
    """Other files that the function depends on. Their bytes are part of the key."""

    def definition(self, metric: str) -> str:
        return f"the mean {code(metric)} that the study's own function gives on {code(self.data)}"

    def reply_tokens(self) -> int | None:
        return super().reply_tokens() if self.reads == "reply" else None

    def reads_weight_files(self) -> bool:
        return self.reads == "checkpoint"

    def is_rate(self, metric: str) -> bool:
        return self.rate

    def prepare(self, sources: Sources) -> list[Item]:
        import_function(self.function, sources.folder)

        def read(row: Row) -> tuple[str, object]:
            text, messages = read_prompt(row) if self.reads == "reply" else (_any_text(row), None)
            return text, {"messages": messages, "row": json.loads(json.dumps(row.fields, default=str))}

        return items_from_rows(self, sources, read)

    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        function, replies = import_function(self.function, ctx.folder), list[Reply]()

        def of_checkpoint(part: list[Item]) -> list[_Metrics]:
            with _naming_errors(self.function, ""):
                results = function(ctx.path, [item.content["row"] for item in part])
                if isinstance(results, Iterable) and not isinstance(results, Mapping | str):
                    results = list(results)
            if not isinstance(results, list) or len(results) != len(part):
                raise NodeError(
                    f"{self.function.function} returned {excerpt(results)} for {len(part)} rows. Return one "
                    "result per row, or remove `reads: checkpoint` if it scores replies."
                )
            return [_read_metrics(self, f"item {i.id}", r) for i, r in zip(part, results, strict=True)]

        if self.reads == "reply":
            replies = self.sample(items, ctx)
            exchanges = [exchange_of(item, reply.text) for item, reply in zip(items, replies, strict=True)]
            scores = ctx.map_over_ranks(partial(_score_replies, self, function), exchanges)
        else:
            scores = ctx.map_over_ranks(of_checkpoint, items)
        scored = list(zip(items, scores, strict=True))
        names = dict.fromkeys(name for score in scores for name in score)
        return Measurement({name: {item.id: s.get(name) for item, s in scored} for name in names}, replies)


def _any_text(row: Row) -> str:
    """What to show of a row, and to look for in training data. The function may read any layout."""
    with suppress(InputError):
        return read_prompt(row)[0]
    with suppress(InputError):
        return as_document(row)
    return " ".join(value for value in row.fields.values() if isinstance(value, str))


def call_function(code: Code, function: Callable[..., Any], exchange: Exchange, where: str) -> Any:
    """Calls the `f(prompt, completion, row)` that `code` names. `where` tells the user which reply failed."""
    with _naming_errors(code, f" on {where}"):
        return function(exchange.prompt, exchange.reply, dict(exchange.row.fields))


@contextmanager
def _naming_errors(code: Code, where: str) -> Iterator[None]:
    try:
        with exit_as_error():
            yield
    except Exception as error:
        raise NodeError(f"{code.function} raised {type(error).__name__}{where}: {error}") from error


def _score_replies(
    spec: FunctionSettings, function: Callable[..., Any], exchanges: Sequence[Exchange]
) -> list[_Metrics]:
    return [
        {spec.main_metric: None}
        if is_only_reasoning(each.reply)
        else _read_metrics(
            spec, each.row.origin, call_function(spec.function, function, each, each.row.origin)
        )
        for each in exchanges
    ]


def _read_metrics(spec: FunctionSettings, where: str, result: Any) -> _Metrics:
    """The metrics in a function's result. A value that is None or not finite is a missing score."""
    metric = spec.main_metric
    named = result if isinstance(result, Mapping) else {metric: result}
    problem = f"{spec.function.function} returned {excerpt(result)} for {where}."
    if metric not in named:
        raise NodeError(f"{problem} Include '{metric}', or name another as the eval's `metric`.")
    if not all(
        value is None or (hasattr(value, "__float__") and not getattr(value, "ndim", 0))
        for value in named.values()
    ):
        raise NodeError(f"{problem} Return a number, None for no value, or a mapping of names to those.")
    numbers = {str(name): math.nan if value is None else float(value) for name, value in named.items()}
    if spec.rate and any(number < 0 or number > 1 for number in numbers.values()):
        raise NodeError(f"{problem} With `rate: true`, every value lies between 0 and 1.")
    return {name: number if math.isfinite(number) else None for name, number in numbers.items()}
