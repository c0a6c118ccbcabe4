"""Adding the searches for eval items: one for each data node, over the rows that the stages read of it."""

from dataclasses import replace
from typing import Any

from forklab.data.sources.pinned import BYTES_PER_TOKEN
from forklab.evals.base import evals_of
from forklab.kinds import plugin_of
from forklab.nodes.carry import as_earlier
from forklab.nodes.data.scans import OverlapPartSpec, OverlapSpec, RowsReadSpec
from forklab.nodes.data.tokens import DataSpec, source_size
from forklab.nodes.node import Node
from forklab.nodes.stage import StageSpec
from forklab.planning import data_graph
from forklab.planning.resolver import NodeTable
from forklab.study.load import Study

# A smaller source is searched whole, so that more seeds or arms need no new search and leave out no new item.
SMALL_TOKENS, SMALL_ROWS = 1_000_000, 20_000


def evals_of_training_data(study: Study) -> frozenset[str]:
    """The evals that name a source which holds nothing out and which some stage trains on."""
    stages = (stage for arm in study.arms for stage in arm.recipe.stages.values() if not stage.skip)
    data = study.file.data
    trained = {name for stage in stages for name in stage.sources() if name in data}
    whole = {name for name in trained if data[name].has_rows and not data[name].holdout}
    return frozenset(
        name for name, spec in evals_of(study.file).items() if whole.intersection(spec.sources())
    )


def add_scans(graph: NodeTable, items: list[str]) -> list[str]:
    """`items` are the keys of the evals' items, all of which one search looks for together."""
    readers: dict[str, list[Node]] = {}
    for node in (node for node in graph.nodes.values() if type(node.spec) is StageSpec):
        for key in dict.fromkeys(as_earlier(node).data.values()):
            readers.setdefault(key, []).append(node)
    return [_add_scan(graph, key, stages, items) for key, stages in readers.items()]


def _add_scan(graph: NodeTable, key: str, stages: list[Node], items: list[str]) -> str:
    data = _data(graph, key)
    inputs = {"tokenizer": graph.nodes[key].inputs["tokenizer"]} | {f"items:{each}": each for each in items}
    identity: dict[str, Any] = {"data": key, "items": items}
    tokens = data.expected_tokens()
    if not _is_searched_whole(data, stages):
        identity["rows"] = inputs["rows"] = _add_rows_read(graph, key, stages)
        budgets = [_budget(graph, stage) for stage in stages]
        tokens = min(filter(None, [tokens, sum(budgets) if all(budgets) else None]), default=None)
    label = f"overlap with {data.source.name}"
    spec = OverlapSpec(data.source, key, data.view.kind != "text", data.trust_remote_code, tokens)
    count, parts = min(data_graph.MOST_PARTS, (tokens or 0) * BYTES_PER_TOKEN // data_graph.PART_BYTES), {}
    for number in range(count if count > 1 else 0):
        own = replace(OverlapPartSpec(**vars(spec)), share=(number, count))
        part = graph.add(
            f"{label}, part {number + 1} of {count}", identity | {"share": list(own.share)}, own, inputs
        )
        graph.nodes[part] = replace(graph.nodes[part], after=(key,))
        parts[f"part:{number}"] = part
    return graph.add(label, identity, spec, inputs | {"data": key} | parts)


def _is_searched_whole(data: DataSpec, stages: list[Node]) -> bool:
    """Whether the data is small, or holds no more than the stages read."""
    rows, tokens = source_size(data.source.settings, None).rows, data.source.tokens()
    if data.view.take_tokens or (tokens and tokens <= SMALL_TOKENS) or (rows and rows <= SMALL_ROWS):
        return True
    settings = [as_earlier(node).stage for node in stages]
    # A plugin's stage may choose its rows in a way of its own.
    return any(plugin_of(type(stage)) or (getattr(stage, "epochs", None) or 0) >= 1 for stage in settings)


def _add_rows_read(graph: NodeTable, key: str, stages: list[Node]) -> str:
    data, readers = _data(graph, key), []
    for node in stages:
        assert isinstance(node.spec, StageSpec)
        readers.append((*node.spec.earlier, as_earlier(node)))
    inputs = {f"data:{each}": each for legs in readers for leg in legs for each in leg.data.values()}
    return graph.add(
        f"rows read of {data.source.name}",
        {"data": key, "stages": sorted(node.key for node in stages)},
        RowsReadSpec(key, tuple(readers), data.trust_remote_code),
        inputs | {"tokenizer": graph.nodes[key].inputs["tokenizer"]},
    )


def _budget(graph: NodeTable, node: Node) -> int:
    """About how many tokens a stage reads of all its sources, or 0 if that is not known."""
    own = as_earlier(node)
    sizes = {name: source_size(_data(graph, key).source.settings, None) for name, key in own.data.items()}
    return own.stage.estimate(sizes).tokens or 0


def _data(graph: NodeTable, key: str) -> DataSpec:
    spec = graph.nodes[key].spec
    assert isinstance(spec, DataSpec)
    return spec
