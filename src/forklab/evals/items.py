"""What every eval takes and gives, and the saved pieces that let a killed eval go on where it was."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from forklab.data.layouts.questions import ItemText
from forklab.data.rows import Row
from forklab.data.sources.base import BaseSource
from forklab.store.atomic import read_json, write_json
from forklab.store.keys import digest_of
from forklab.study.stages import BaseStage
from forklab.text.examples import Example, reply_example
from forklab.text.render import Message, Renderer

if TYPE_CHECKING:
    from forklab.model.sample import Sample, Sampling
    from forklab.model.scorer import Scorer

WHOLE = "all"  # the item of a metric that is no mean over items
ITEMS_PER_PIECE = 2048  # Twice the sampler's slots, which keeps the slots busy.
TokenNats = tuple[list[str], list[float]]  # The text of each token, and its loss.


@dataclass(frozen=True)
class Item:
    id: str
    text: str  # shown in reports, and looked for in training data unless it has `parts`
    content: Any = None  # whatever `measure` needs, as JSON values
    cluster: str | None = None
    group: str | None = None
    special_tokens: bool = False  # whether its text means the special tokens that it spells
    parts: dict[str, str] | None = None  # The fields of an `ItemText`, if the item has more than its text.

    def searched(self) -> ItemText:
        """What is looked for in training data."""
        return ItemText(**self.parts) if self.parts else ItemText(self.text)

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
    tallies: dict[str, list[str]] = field(default_factory=dict)  # item -> the counts of pairs that it is in
    tokens: dict[str, TokenNats] = field(default_factory=dict)  # item -> its first scored tokens


@dataclass(frozen=True)
class Sources:
    """The sources that an eval names."""

    specs: dict[str, BaseSource]
    rows: Callable[[str], Iterator[Row]]  # the held-out rows, if the source holds any out
    dropped: Counter[str]
    folder: Path  # the study's
    named: tuple[str, ...] = ()  # may name columns that the study's other evals and its rewards read


class Pieces:
    """One rank's saved results. Sizes are fixed, so a resumed eval batches as an unbroken one does."""

    def __init__(self, folder: Path, progress: Callable[..., None]) -> None:
        """The folder must be for one node, rank and placement alone."""
        self._folder, self._progress, self._lists = folder, progress, 0
        self._running: tuple[int, int, int] | None = None  # The piece's start and size, and the list's size.

    def progress(self, done: int, total: int | None, *note: str) -> None:
        """Reports the progress within a piece as progress through the whole list."""
        if self._running and total:
            start, size, whole = self._running
            done, total = start + size * done // total, whole
        self._progress(done, total, *note)

    def map(
        self, function: Callable[[list[Any]], list[Any]], result_type: Any, size: int, everything: list[Any]
    ) -> list[Any]:
        self._lists += 1
        if len(everything) <= size:
            return function(everything)
        adapter, results = TypeAdapter(list[result_type]), list[Any]()
        for start in range(0, len(everything), size):
            piece = everything[start : start + size]
            file = self._folder / f"{self._lists}-{start}-{size}.json"
            if (text := _saved_results(file)) is None:
                self._running = start, len(piece), len(everything)
                text = json.dumps(adapter.dump_python(function(piece)), default=float)
                self._running = None
                # The last piece always runs, so that every attempt records which fast paths it passed over.
                if start + size < len(everything):
                    write_json(file, {"results": text, "checksum": digest_of(text)})
            results += adapter.validate_python(json.loads(text))
        return results


def _saved_results(file: Path) -> str | None:
    saved = read_json(file)
    intact = isinstance(saved, dict) and saved.get("checksum") == digest_of(saved.get("results"))
    return saved["results"] if intact else None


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
    made_by: BaseStage | None = None  # The stage that trained the checkpoint, or None for a base.
    parent: Path | None = None  # The checkpoint that `made_by` started from.
    outside_sampler: Callable[..., list["Sample"]] | None = None  # Replaces forklab's sampler in `sample`.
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

        `result_type` is the type of one item's result, which JSON must be able to hold.
        """
        size = size or ITEMS_PER_PIECE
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
    """Each opener as a reply that has not ended. An opener that continues another is left out."""
    rendered = [renderer.reply_start(chat, text) for text in openers]
    starts = {tuple(start): prompt for prompt, start in rendered}
    shortest = (s for s in sorted(starts) if not any(s[:size] in starts for size in range(1, len(s))))
    return [reply_example(starts[start], start) for start in shortest]
