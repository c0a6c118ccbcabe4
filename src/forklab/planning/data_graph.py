"""Adding the nodes that read a training source, split into parts where the work is large."""

import math
from dataclasses import asdict, replace
from itertools import pairwise
from typing import Any

import numpy as np

from forklab.data.row_groups import GROUP_DRAW_VERSION
from forklab.data.schedule import RngKey
from forklab.data.shards import DRAW_VERSION, ORDERED_PIECE_BYTES, OrderedPieces
from forklab.data.sources.base import BaseSource
from forklab.data.sources.pinned import PinnedSource
from forklab.nodes.data.reader import FIXED_DRAW, Lane
from forklab.nodes.data.tokens import DataSpec, Quota, TokensPartSpec
from forklab.planning.resolver import NodeTable
from forklab.study.stages import BaseStage, View

# None of these changes a result. A part is a few minutes of work at most, until there would be too many.
PART_BYTES, PART_TOKENS, MOST_PARTS = 1 << 25, 50_000_000, 256
# Parts read this much past their share, since one process must tokenize whatever they fall short by.
_MARGIN = 1.05


def draw_of(source: BaseSource, view: View, name: str, stage: BaseStage, seed: int) -> RngKey | None:
    """The key that draws a stage's sample, the same in all arms. None if the stage draws no sample."""
    if source.samples_by_default():  # Only a stream stops at a budget, and a `limit` is a sample already.
        if source.limit or not view.take_tokens:
            return None
        return FIXED_DRAW if source.compares_rows() else (*FIXED_DRAW, name)
    if not source.is_drawn() or not (view.take_tokens or source.limit):
        return None
    # A `limit` fixes the rows for all stages. A budget does not, or a window would reread its parent's text.
    if source.sample == "once":
        return FIXED_DRAW if source.limit else (*FIXED_DRAW, name)
    return (seed,) if source.limit else (seed, name, getattr(stage, "reshuffle", 0))


def add_data(graph: NodeTable, identity: dict[str, Any], spec: DataSpec, tokenizer: str) -> str:
    source, inputs = spec.source, {"tokenizer": tokenizer}
    label = f"data {source.name}"
    if spec.draw is not None:
        version = GROUP_DRAW_VERSION if source.settings.streams else DRAW_VERSION
        identity = identity | {"draw": list(spec.draw), "draw version": version}
        if source.settings.sample == "per_seed":
            label += f"/seed {spec.draw[0]}"
    drawn = source.settings.is_drawn() or (spec.draw is not None and not source.settings.compares_rows())
    spec = replace(spec, in_pieces=drawn or _is_divisible(source))
    lanes, parts = _lanes(spec), {}
    whole = spec.quota()
    for number, lane in enumerate(lanes):
        quota = Quota(
            *(size and math.ceil(size * _MARGIN / len(lanes)) for size in (whole.tokens, whole.rows))
        )
        own = {"of": identity, "lane": asdict(lane), "quota": asdict(quota), "piece": ORDERED_PIECE_BYTES}
        own |= _layout(spec)
        part = TokensPartSpec(spec, lane, quota)
        parts[f"part:{number}"] = graph.add(f"{label}, part {number + 1} of {len(lanes)}", own, part, inputs)
    return graph.add(label, identity, spec, inputs | parts)


def _is_divisible(source: PinnedSource) -> bool:
    """Whether the source is large enough to cut, and its pieces would give the same rows as the whole."""
    settings = source.settings
    in_sequence = settings.limit or settings.compares_rows()
    if (
        in_sequence
        or (source.filter and (source.filter.let_through or source.filter.at_random))
        or settings.streams
    ):
        return False
    return (source.stored_bytes() or 0) > ORDERED_PIECE_BYTES


def _layout(spec: DataSpec) -> dict[str, int]:
    """A file's name, which is in no key, can decide whether it is cut. Parts must agree on the cuts."""
    source = spec.source
    return (
        {} if spec.draw is not None else {"pieces": len(OrderedPieces(source.settings.shards(source.files)))}
    )


def _lanes(spec: DataSpec) -> list[Lane]:
    source = spec.source
    if spec.draw is not None and spec.in_pieces:
        budget = spec.view.take_tokens or 0
        size = source.settings.declared_size("tokens") or source.stored_bytes() or budget
        count = min(MOST_PARTS, min(budget, size) // PART_TOKENS)
        return [Lane(number, None, count) for number in range(count)] if count > 1 else []
    if not (spec.in_pieces and source.files):
        return []
    count = min(MOST_PARTS, (source.stored_bytes() or 0) // PART_BYTES)
    if count < 2:
        return []
    # Neighbouring pieces go together, so that a part opens few files.
    pieces = OrderedPieces(source.settings.shards(source.files))
    ends = np.cumsum([pieces.size(number) for number in range(len(pieces))])
    cuts = np.searchsorted(ends, ends[-1] * np.arange(1, count) / count, side="right")
    edges = sorted({0, *cuts.tolist(), len(pieces)})
    return [Lane(start, stop) for start, stop in pairwise(edges)] if len(edges) > 2 else []
