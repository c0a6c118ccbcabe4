"""The nodes that search what the stages read for eval items.

They decode the stored tokens, so they see what the model sees, and nothing is fetched or filtered again.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, TypedDict

import numpy as np

from forklab.data.layouts.questions import ItemText
from forklab.data.overlap import Overlap, best_overlaps, find_overlap, unchecked_items
from forklab.data.pretokenized.arrays import ArrayRows, tokenized_rows
from forklab.data.sources.pinned import PinnedSource
from forklab.errors import InputError, NodeError
from forklab.nodes.carry import start_after
from forklab.nodes.data.reader import with_progress
from forklab.nodes.evals import read_items
from forklab.nodes.node import NodeSpec, Workspace
from forklab.nodes.stage import Earlier
from forklab.text.render import Message, Renderer
from forklab.text.tokenizer import load_renderer
from forklab.train.first_rows import PreviewInputs
from forklab.train.stage import TrainedStage

_ROWS = "rows.npy"
_FILLER = "Qzxj"  # A turn's text that no chat template holds.
_LABEL = re.compile(r"^\w+: ")  # As in "Question: ".

Document = tuple[str, list[str]]  # Where it comes from, and its turns. Plain text is one turn.


@dataclass(frozen=True)
class RowsReadSpec(NodeSpec):
    """Which rows of a data node some stage reads, by the samplers that training will use."""

    kind, prepares, on_demand = "rowsread", True, True

    data: str
    readers: tuple[tuple[Earlier, ...], ...]  # Each stage, after the stages that it continues.
    trust_remote_code: bool

    def compute(self, space: Workspace) -> dict[str, int]:
        renderer = load_renderer(space.input("tokenizer"), trust_remote_code=self.trust_remote_code)
        rows = np.empty(0, int)
        for stages in self.readers:
            start, own = start_after(stages, space.store, renderer, space.folder), stages[-1]
            assert isinstance(own.stage, TrainedStage)
            inputs = PreviewInputs(renderer, start.datasets, start.rng_key, space.folder)
            sampler = own.stage.batch_sampler(inputs)
            assert sampler
            for name in (name for name, key in own.data.items() if key == self.data):
                rows = np.union1d(rows, sampler.rows_read(name))
        np.save(space.out / _ROWS, rows)
        return {"rows": len(rows)}


class OverlapResult(TypedDict):
    found: list[dict[str, Any]]  # Each match names its `item` as ITEMS_KEY/ID.
    unchecked: list[str]  # Items so short that only a whole turn or line counts as a copy.


@dataclass(frozen=True)
class OverlapSpec(NodeSpec):
    """Finds items whole, in part or lightly edited.

    In generated rows only whole copies count, since all that a generator writes is alike by design.
    """

    kind, version, prepares = "overlap", 3, True

    source: PinnedSource
    data: str  # A part has no input for it, which would hash all of its tokens.
    is_chat: bool
    trust_remote_code: bool
    tokens: int | None  # About how many are searched, for the plan.
    share: tuple[int, int] = (0, 1)  # Its number among so many parts.

    def compute(self, space: Workspace) -> OverlapResult:
        texts = {item: text for item, text in _item_texts(space) if text.whole.strip()}
        if parts := [space.input_result(f"part:{n}", OverlapResult) for n in range(len(space.node.parts))]:
            found = [Overlap(**match) for part in parts for match in part["found"]]
        else:
            found = self._search(texts, with_progress(self._documents(space), space)) if texts else []
        best = best_overlaps(texts, found)
        return OverlapResult(found=list(map(asdict, best)), unchecked=unchecked_items(texts))

    def _search(self, texts: dict[str, ItemText], documents: Iterable[Document]) -> list[Overlap]:
        wanted: dict[str, list[str]] = {}
        for item, text in texts.items():
            wanted.setdefault(_normalised(text.whole), []).append(item)
        copies: list[Overlap] = []

        def joined() -> Iterator[tuple[str, str]]:
            for origin, turns in documents:
                text = "\n\n".join(turns)
                for whole in _wholes(text, turns):
                    copies.extend(Overlap(item, "exact", origin, 1.0) for item in wanted.pop(whole, ()))
                yield origin, text

        stream = joined()
        found = [] if self.source.settings.generated else find_overlap(texts, stream)
        for _ in stream:  # The search reads nothing if all the items are short.
            pass
        return [*found, *copies]

    def _documents(self, space: Workspace) -> Iterator[Document]:
        if not space.store.manifest(self.data):
            raise NodeError(f"It needs the tokens of {self.source.name}, which did not finish.")
        renderer = load_renderer(space.input("tokenizer"), trust_remote_code=self.trust_remote_code)
        rows, (part, parts) = tokenized_rows(space.store.path(self.data), space.store), self.share
        read = np.load(space.input("rows") / _ROWS, "r") if "rows" in space.node.inputs else range(len(rows))
        numbers = map(int, read[len(read) * part // parts : len(read) * (part + 1) // parts])
        if isinstance(rows, ArrayRows):
            yield from ((origin, [text]) for origin, text in rows.texts(renderer.tokenizer, numbers))
            return
        markup = _markup(renderer, self.is_chat)
        for row in numbers:
            for tokens in rows.sequences(row):
                turns = [turn for turn in markup.split(renderer.text(tokens.tolist())) if turn.strip()]
                yield f"{self.source.name} (stored row {row + 1})", turns


@dataclass(frozen=True)
class OverlapPartSpec(OverlapSpec):
    kind, on_demand, is_part = "overlappart", True, True


def _item_texts(space: Workspace) -> list[tuple[str, ItemText]]:
    """The items that the node searches for: the name ITEMS_KEY/ID, and the text."""
    keys = [key for role, key in space.node.inputs.items() if role.startswith("items:")]
    return [
        (f"{key}/{item.id}", item.searched()) for key in keys for item in read_items(space.store.path(key))
    ]


def _markup(renderer: Renderer, is_chat: bool) -> re.Pattern[str]:
    """Matches the special tokens and, in a chat, all that the template puts around the turns."""
    pieces = set(renderer.tokenizer.all_special_tokens)
    for roles in (["user"], ["user", "assistant", "user"], ["system", "user"]) if is_chat else ():
        chat: Sequence[Message] = [{"role": role, "content": _FILLER} for role in roles]
        with suppress(InputError):  # Some templates have no system turn.
            for tokens in (renderer.prompt(chat), renderer.reply(chat, _FILLER).tokens):
                pieces.update(piece.strip() for piece in renderer.text(tokens).split(_FILLER))
    return re.compile("|".join(map(re.escape, sorted(pieces - {""}, key=len, reverse=True))))


def _wholes(text: str, turns: list[str]) -> Iterator[str]:
    """Every part of a row that could be an item by itself."""
    lines = text.splitlines()
    return map(_normalised, {text, *turns, *lines, *(_LABEL.sub("", line) for line in lines)})


def _normalised(text: str) -> str:
    return " ".join(text.casefold().split())
