"""A user's own function as an eval: of each reply, or of the checkpoint's folder."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field

from forklab.data.layouts.views import as_document
from forklab.data.rows import Row, excerpt
from forklab.errors import InputError, NodeError
from forklab.evals.generation import GenerationEval, read_prompt
from forklab.evals.items import EvalContext, Item, Measurement, Reply, Sources, items_from_rows
from forklab.study.code import Code, CodeField
from forklab.study.evals import OpenEval
from forklab.study.keying import Files
from forklab.tasks.user_code import exit_as_error, import_function


class CustomEval(OpenEval, GenerationEval):
    kind: Literal["custom"]
    function: CodeField
    """`f(prompt, completion, row)` gives a number, or a mapping of metrics to numbers."""
    reads: Literal["reply", "checkpoint"] = "reply"
    """With `checkpoint` it is `f(folder, rows)`, and gives one such result per row."""
    main_metric: str = Field(default="score", alias="metric")
    """The name of a lone number, and the metric that contrasts use unless they name another."""
    rate: bool = False
    """Whether all its metrics lie between 0 and 1, so that reports show them in points."""
    files: Files = ()
    """Other files that the function depends on. Their bytes are part of the key."""

    def reply_tokens(self) -> int | None:
        return self.max_new_tokens if self.reads == "reply" else None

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

        def metrics(item: Item, result: Any) -> dict[str, float | None]:
            return read_metrics(self.function, self.metric, self.rate, f"item {item.id}", result)

        def of_checkpoint(part: list[Item]) -> list[dict[str, float | None]]:
            rows = [item.content["row"] for item in part]
            results = call_function(self.function, "", lambda: _listed(function(ctx.path, rows)))
            if not isinstance(results, list) or len(results) != len(part):
                raise NodeError(
                    f"{self.function.function} returned {excerpt(results)} for {len(part)} rows. Return one "
                    "result per row, or remove `reads: checkpoint` if it scores replies."
                )
            return [metrics(item, result) for item, result in zip(part, results, strict=True)]

        def of_replies(part: list[tuple[Item, Reply]]) -> list[dict[str, float | None]]:
            return [
                metrics(
                    item,
                    call_function(
                        self.function,
                        f" on item {item.id}",
                        function,
                        item.text,
                        reply.text,
                        item.content["row"],
                    ),
                )
                for item, reply in part
            ]

        if self.reads == "reply":
            prompts = [replace(item, content=item.content["messages"]) for item in items]
            replies = self.sample(prompts, ctx)
            scores = ctx.map_over_ranks(of_replies, list(zip(items, replies, strict=True)))
        else:
            scores = ctx.map_over_ranks(of_checkpoint, items)
        names = dict.fromkeys(name for score in scores for name in score)
        return Measurement(
            {
                name: {item.id: score.get(name) for item, score in zip(items, scores, strict=True)}
                for name in names
            },
            replies,
        )


def _any_text(row: Row) -> str:
    """What to show of a row, and to look for in training data. The function may read any layout."""
    with suppress(InputError):
        return read_prompt(row)[0]
    with suppress(InputError):
        return as_document(row)
    return " ".join(value for value in row.fields.values() if isinstance(value, str))


def _listed(results: Any) -> Any:
    return (
        list(results) if isinstance(results, Iterable) and not isinstance(results, Mapping | str) else results
    )


def call_function(code: Code, where: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        with exit_as_error():
            return function(*arguments)
    except Exception as error:
        raise NodeError(f"{code.function} raised {type(error).__name__}{where}: {error}") from error


def read_metrics(code: Code, metric: str, rate: bool, where: str, result: Any) -> dict[str, float | None]:
    named = result if isinstance(result, Mapping) else {metric: result}
    problem = f"{code.function} returned {excerpt(result)} for {where}."
    if metric not in named:
        raise NodeError(f"{problem} Include '{metric}', or name another as the eval's `metric`.")
    if not all(
        value is None or (hasattr(value, "__float__") and not getattr(value, "ndim", 0))
        for value in named.values()
    ):
        raise NodeError(f"{problem} Return a number, None for no value, or a mapping of names to those.")
    numbers = {str(name): math.nan if value is None else float(value) for name, value in named.items()}
    if rate and any(number < 0 or number > 1 for number in numbers.values()):
        raise NodeError(f"{problem} With `rate: true`, every value lies between 0 and 1.")
    return {name: number if math.isfinite(number) else None for name, number in numbers.items()}
