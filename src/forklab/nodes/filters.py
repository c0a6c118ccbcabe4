"""A source's `filter`: pinning a saved one, and the node that fits one from a labelled source."""

from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from forklab.data.layouts import view_rows
from forklab.errors import InputError
from forklab.nodes.node import Node, Workspace, make_node
from forklab.nodes.sources import PinnedSource, check_unchanged, open_rows
from forklab.store.keys import UNRESOLVED, digest_of
from forklab.store.store import Store
from forklab.study.sources import SourceFilter


def pin_filter(
    source: PinnedSource,
    settings: SourceFilter,
    labelled: PinnedSource | None,
    folder: Path,
    store: Store,
    fetch: bool,
) -> PinnedSource:
    """The source as its filter leaves it. Unless `fetch`, a folder that is not made yet is unresolved."""
    found: dict[str, Any]
    if labelled:
        fit = {"max_leak": settings.max_leak, "preset": settings.preset}
        identity, spec = fit | {"labelled": labelled.id}, {"fit": fit, "source": asdict(labelled)}
        node = make_node("filter", f"filter from {labelled.name}", identity, spec)
        id, found = node.key, {"folder": str(store.path(node.key) / "filter"), "node": asdict(node)}
    else:
        from forklab.curate.filter import filter_digest

        path = (folder / Path(settings.path or "").expanduser()).absolute()
        id = filter_digest(path) if fetch or path.exists() else UNRESOLVED
        found = {"folder": str(path), "digest": id}
    mark = f"{UNRESOLVED} " if id == UNRESOLVED or source.id.startswith(UNRESOLVED) else ""
    return replace(
        source,
        id=mark + digest_of([source.id, id, settings.let_through]),
        filter=found | {"let_through": settings.let_through},
    )


def filters_read_by(node: Node) -> list[Node]:
    """The nodes that fit the filters of the sources in this node's spec."""
    sources = [*node.spec.get("sources", ()), node.spec.get("source") or {}]
    filters = (source.get("filter") or {} for source in sources)
    return [Node(**found["node"]) for found in filters if "node" in found]


def make_filter(space: Workspace) -> dict[str, Any]:
    from forklab.curate.fit import fit_filter
    from forklab.curate.inputs import as_labelled

    source, dropped = PinnedSource(**space.node.spec["source"]), Counter[str]()
    try:
        rows = view_rows(
            open_rows(source, "train", dropped), as_labelled, source.source.skip_bad_rows, dropped
        )
        fitted = fit_filter(
            [document for _, document in rows],
            space.out / "filter",
            progress=lambda note: space.progress(0, None, note),
            **space.node.spec["fit"],
        )
    except InputError as error:
        problem = str(error).replace("--max-leak", "max_leak")
        raise InputError(f"data.{source.name}, which a filter is fitted on: {problem}") from None
    check_unchanged(source, space.store)
    return dict(fitted.summary) | {"dropped": dict(dropped)}
