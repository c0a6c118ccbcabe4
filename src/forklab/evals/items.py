"""What every eval takes and gives."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forklab.data.layouts.views import view_rows
from forklab.data.rows import Row
from forklab.data.values import column_text
from forklab.evals.pieces import Pieces
from forklab.study.evals import DataEval
from forklab.study.sources import BaseSource
from forklab.study.stages import BaseStage
from forklab.text.examples import Example, reply_example
from forklab.text.render import Message, Renderer

if TYPE_CHECKING:
    from forklab.model.sample import Sample, Sampling
    from forklab.model.scorer import Scorer

WHOLE = "all"  # the item of a metric that is no mean over items
_ITEMS_PER_PIECE = 2048  # This is twice the sampler's slots, so that it can keep them busy.


@dataclass(frozen=True)
class Item:
    id: str
    text: str  # shown in reports, and looked for in training data
    content: Any = None  # whatever `measure` needs, as JSON values
    cluster: str | None = None
    group: str | None = None
    special_tokens: bool = False  # whether its text means the special tokens that it spells

    def renderer(self, renderer: Renderer) -> Renderer:
        """The renderer that reads this item's text as its source means it."""
        return renderer.with_special_tokens(self.special_tokens)


@dataclass(frozen=True)
class Reply:
    item: str
    text: str
    finished: bool


@dataclass(frozen=True)
class Measurement:
    values: dict[str, dict[str, float | None]] = field(default_factory=dict)  # metric -> item -> value
    replies: list[Reply] = field(default_factory=list)
    baselines: dict[str, float] = field(default_factory=dict)  # metric -> what guessing scores
    detail: dict[str, Any] = field(default_factory=dict)  # for figures


@dataclass(frozen=True)
class Sources:
    """The sources that an eval names."""

    specs: dict[str, BaseSource]
    rows: Callable[[str], Iterator[Row]]  # the held-out rows, if the source holds any out
    dropped: Counter[str]
    folder: Path  # the study's


@dataclass(frozen=True)
class EvalContext:
    """The checkpoint that is being measured, and what an eval may need beside it."""

    path: Path
    load: Callable[[Path], "Scorer"]
    renderer: Renderer
    references: dict[str, Path]  # the checkpoints that the spec's `references()` names
    seed: int  # the study's seed if the spec `is_random()`, else 0
    folder: Path  # the study's
    progress: Callable[[int, int], None]  # done, total
    # Applies a function to this rank's part of a list, and gives every rank all the results in order.
    map_over_ranks: Callable[[Callable[[list[Any]], list[Any]], list[Any]], list[Any]]
    # For an eval that loads the model in its own way.
    precision: str = "fp32"
    trust_remote_code: bool = False
    made_by: BaseStage | None = None  # The stage that trained it, or None for a base.
    parent: Path | None = None  # what that stage started from
    outside_sampler: Callable[..., list["Sample"]] | None = None  # It takes the place of ours in `sample`.
    pieces: Pieces | None = None  # Where `map_resumably` saves its results.

    @cached_property
    def scorer(self) -> "Scorer":
        return self.load(self.path)

    def map_resumably(
        self,
        function: Callable[[list[Any]], list[Any]],
        everything: list[Any],
        result_type: Any,
        size: int | None = None,
    ) -> list[Any]:
        """As `map_over_ranks`, but on `size` items at a time, whose results survive a kill.

        `result_type` is that of one item's result, which JSON must be able to hold.
        """
        size = size or _ITEMS_PER_PIECE
        in_pieces = partial(self.pieces.map, function, result_type, size) if self.pieces else function
        return self.map_over_ranks(in_pieces, everything)

    def sample(
        self,
        prompts: Sequence[Sequence[int]],
        sampling: "Sampling",
        seeds: Sequence[int],
        on_progress: Callable[[int, int], None] | None = None,
    ) -> list["Sample"]:
        """One sample for each prompt and its seed, from the sampler that the study has chosen."""
        from forklab.model.sample import sample

        return (self.outside_sampler or partial(sample, self.scorer))(prompts, sampling, seeds, on_progress)


def items_from_rows(spec: DataEval, sources: Sources, read: Callable[[Row], tuple[str, Any]]) -> list[Item]:
    """`read` gives a row's text and content. Items are numbered from 1, in the order of the rows."""

    def view(row: Row) -> tuple[str, Any, str | None, str | None]:
        return *read(row), _label(row, spec.cluster), _label(row, spec.group)

    items, first_copy = [], dict[str, str]()
    source = sources.specs[spec.data]
    rows = view_rows(sources.rows(spec.data), view, source.skip_bad_rows, sources.dropped)
    for number, (_, (text, content, cluster, group)) in enumerate(rows, start=1):
        # An item that is repeated is one piece of evidence, not two.
        original = first_copy.setdefault(json.dumps([text, content]), str(number))
        cluster = original if cluster is None else cluster
        items.append(Item(str(number), text, content, cluster, group, source.special_tokens))
    return items


def prompt_tokens(item: Item, renderer: Renderer) -> list[list[int]]:
    """What a model reads before it replies: the content's `prompts`, its chat, or else the item's text."""
    renderer = item.renderer(renderer)
    if isinstance(item.content, list) and item.content[-1]["role"] == "assistant":
        return [segment.tokens[: segment.scored.index(True)] for segment in renderer.chat(item.content)]
    if isinstance(item.content, dict) and "prompts" in item.content:
        prompts = item.content["prompts"]
    elif isinstance(item.content, dict) and item.content.get("messages"):
        prompts = [item.content["messages"]]
    else:
        prompts = [
            item.content if isinstance(item.content, list) else [{"role": "user", "content": item.text}]
        ]
    return [
        renderer.plain(prompt) if isinstance(prompt, str) else renderer.prompt(prompt) for prompt in prompts
    ]


def opener_examples(chat: Sequence[Message], openers: Sequence[str], renderer: Renderer) -> list[Example]:
    """Each opener as a reply that has not ended. One whose tokens continue another's would count twice."""
    rendered = [renderer.reply_start(chat, text) for text in openers]
    starts = {tuple(start): prompt for prompt, start in rendered}
    shortest = (s for s in sorted(starts) if not any(s[:size] in starts for size in range(1, len(s))))
    return [reply_example(starts[start], start) for start in shortest]


def _label(row: Row, column: str | None) -> str | None:
    return None if column is None else column_text(row, column)
