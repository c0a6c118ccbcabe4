"""What it will cost to tokenize, filter and search a study's sources, and where that can be avoided."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from forklab.data.sources.pinned import BYTES_PER_TOKEN, PinnedSource
from forklab.nodes.data.fitting import FilterSpec
from forklab.nodes.data.scans import OverlapSpec
from forklab.nodes.data.tokens import DataResult, DataSpec
from forklab.nodes.node import Node, result_of
from forklab.planning.plan import Plan
from forklab.study.spec import format_bytes, format_count
from forklab.wording import counted, some

# These are assumptions, not measurements.
TOKENS_PER_CPU_SECOND = 300_000
_STORED_BYTES_PER_TOKEN = 5
# These were measured, in bytes per CPU second. A search also decodes its tokens.
_FILTER_RATE, _SEARCH_RATE = 2_500_000, 4_000_000
_WORTH_SAMPLING, _SMALL_SHARE = 1_000_000, 0.1  # A source's tokens, and the share that a stage reads.


@dataclass(frozen=True)
class DataCost:
    tokens: int
    disk: int
    nodes: int  # The number of nodes that can run side by side.
    unknown: tuple[str, ...]


@dataclass(frozen=True)
class _Pass:
    """One reading of a source that is still to be done."""

    source: PinnedSource
    searches: bool  # Whether the pass is a search for eval items.
    kept: float | None  # The bytes of text that the pass uses.
    most: float | None  # The bytes that the pass may have to read, if a filter drops some.


def data_cost(plan: Plan) -> DataCost:
    tokens, disk, nodes, unknown = 0, 0, 0, dict[str, None]()
    for node in plan.pending.values():
        if not isinstance(spec := node.spec, DataSpec) or spec.source.settings.tokenized:
            continue
        if (size := spec.expected_tokens()) is None:
            unknown[spec.source.name] = None
        tokens += round((size or 0) * _share_left(plan, node))
        # The parts stay until their copy is whole.
        disk += _STORED_BYTES_PER_TOKEN * (size or 0) * (2 if node.parts else 1)
        nodes += sum(key in plan.pending for key in node.parts) or 1
    return DataCost(tokens, disk, nodes, tuple(unknown))


def describe_data_cost(plan: Plan) -> Iterator[str]:
    cost, passes = data_cost(plan), list(_passes(plan))
    sized = [each for each in passes if each.kept]
    if cost.tokens:
        yield (
            f"Data: about {format_count(cost.tokens)} tokens to tokenize in {counted(cost.nodes, 'node')}, "
            f"or {_cpu_time(cost.tokens / TOKENS_PER_CPU_SECOND)} at an assumed "
            f"{format_count(TOKENS_PER_CPU_SECOND)} a second."
        )
    if filtered := [each for each in sized if each.source.filter and not each.searches]:
        yield _describe_filtering(plan, filtered)
    if searched := sum(each.kept or 0 for each in sized if each.searches):
        yield (
            f"Decontamination: about {format_bytes(searched)} of text to search, or "
            f"{_cpu_time(searched / _SEARCH_RATE)} at {format_bytes(_SEARCH_RATE)} a second."
        )
    if sized and (unknown := [each.source.name for each in passes if each.kept is None]):
        yield f"Not counted, being of unknown size: {some(unknown)}."


def _describe_filtering(plan: Plan, passes: list[_Pass]) -> str:
    least = _cpu_time(sum(each.kept or 0 for each in passes) / _FILTER_RATE)
    most = _cpu_time(sum(each.most or 0 for each in passes) / _FILTER_RATE)
    count = f"{len(passes):,} passes" if len(passes) > 1 else "1 pass"
    line = (
        f"Filtering {some(each.source.name for each in passes)} in {count}: "
        f"{least} at {format_bytes(_FILTER_RATE)} a second"
    )
    if any(each.most is None for each in passes):
        line += " if it keeps everything, and more by as much as it drops"
    elif most != least:
        line += f" if it keeps everything, and {most} if it must read the whole source"
    # A filter keeps each neural model in a folder of its own.
    folders = {Path(each.source.filter.folder) for each in passes if each.source.filter}
    encodes = any(path.is_dir() for folder in folders for path in folder.glob("*"))
    encodes |= any(
        isinstance(node.spec, FilterSpec) and node.spec.embeddings for node in plan.pending.values()
    )
    return f"{line}. Its encoder is far slower, and is not counted." if encodes else f"{line}."


def _passes(plan: Plan) -> Iterator[_Pass]:
    for node in plan.pending.values():
        spec, scale = node.spec, BYTES_PER_TOKEN * _share_left(plan, node)
        if isinstance(spec, OverlapSpec) and not spec.is_part:
            stored = result_of(plan.stored.get(spec.data), DataResult)
            kept = min(filter(None, [spec.tokens, stored and stored["tokens"]]), default=None)
            yield _Pass(spec.source, True, kept and kept * scale, None)
        elif isinstance(spec, DataSpec) and not spec.source.settings.tokenized:
            # With a `limit`, the size of the source counts only the rows that are kept.
            kept, most = spec.expected_tokens(), None if spec.source.settings.limit else spec.source.tokens()
            yield _Pass(spec.source, False, kept and kept * scale, most and max(most, kept or 0) * scale)


def _share_left(plan: Plan, node: Node) -> float:
    return sum(key in plan.pending for key in node.parts) / len(node.parts) if node.parts else 1


def _cpu_time(seconds: float) -> str:
    if seconds < 120:
        return "under 2 CPU-minutes"
    return f"{seconds / 3600:,.0f} CPU-hours" if seconds >= 7200 else f"{seconds / 60:.0f} CPU-minutes"


def sampling_advice(plan: Plan) -> Iterator[str]:
    wholes = dict[str, None]()
    for planned in (planned for graph in plan.arms for planned in graph.stages.values()):
        for name, key in planned.data.items():
            spec, budget = plan.nodes[key].spec, planned.stage.exact_tokens()
            assert isinstance(spec, DataSpec)
            settings = spec.source.settings
            if spec.view.take_tokens or settings.limit or not settings.has_shards or not budget:
                continue
            size = spec.source.tokens() or 0
            if key in plan.pending and size >= _WORTH_SAMPLING and budget <= _SMALL_SHARE * size:
                wholes[name] = None
    if wholes:
        yield f"All of {some(wholes)} is tokenized for a far smaller budget. `sample: per_seed` avoids that."
