"""The migration of a store to format 2. No other code knows what earlier releases stored.

No node is moved or rewritten, so earlier output folders still find their weights. The migration only builds
a table, from the key that planning gives a piece of work to the key that this store keeps the work under:

- Format 1 hashed a list of `corrections` into some keys. The key without that list leads to such a node.
- The first release, commit 244468a, computed some results wrongly. Each of its keys leads to an unused key,
  so the work is done again beside the old node.

A node's identity names its inputs by their keys in this store. So the descendants of a reused node need no
entry, and the descendants of a node from the first release are never found again.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from forklab.store.atomic import flush_to_disk, read_json, write_json
from forklab.store.keys import KEY, digest_of, node_key
from forklab.wording import counted

FORMAT = 2
_TABLE = "keys.json"

Manifests = Mapping[str, dict[str, Any]]  # The contents of each node.json, by key.


def upgrade(root: Path, manifests: Manifests) -> dict[str, str]:
    """Builds the table and saves it, unless the store is read-only.

    The format is raised last, so a migration that is killed starts again and comes to the same table.
    """
    children = _children(manifests)
    # Every later release writes `not_taken`.
    unsound = _with_descendants((key for key, node in manifests.items() if "not_taken" not in node), children)
    table = {key: f"{key.partition('-')[0]}-{digest_of([key, FORMAT])}" for key in unsound}
    # Without the network, format 1 could store one piece of work twice. The copy with more built on it wins.
    for key in sorted(manifests.keys() - unsound, key=lambda k: (len(_with_descendants([k], children)), k)):
        table[node_key(_without_corrections(manifests[key]["identity"]))] = key
    table = {planned: stored for planned, stored in table.items() if planned != stored}
    with suppress(OSError):
        write_json(root / _TABLE, table)
        flush_to_disk(root / _TABLE)
        write_json(root / "store.json", {"format": FORMAT})
    if unsound:
        logging.getLogger(__name__).warning(
            "The store %s holds %s from forklab's first release (244468a) or built on its results, some of "
            "which were wrong. Reports and exports still read them, but studies compute them again.",
            root,
            counted(len(unsound), "node"),
        )
    return table


def upgrade_apply_folder(root: Path) -> None:
    """Before the `_work` folder of `curate apply` was a store, each task kept its files at the top of it.

    They move to the work folder of the task's node, which then resumes or finds that it is done.
    """
    run = plan.get("run") if isinstance(plan := read_json(root / "plan.json"), dict) else None
    for ending, name in (("kept", "kept"), ("dropped", "dropped"), ("progress", "record.json")):
        for old in root.glob(f"{'[0-9]' * 5}.{ending}"):
            work = root / "work" / node_key({"kind": "shard", "run": run, "number": int(old.stem)})
            work.mkdir(exist_ok=True)
            old.replace(work / name)


def saved_table(root: Path) -> dict[str, str] | None:
    """The table of a store in the present format. None if it is damaged."""
    return read_json(root / _TABLE) if (root / _TABLE).exists() else {}


def _without_corrections(identity: dict[str, Any]) -> dict[str, Any]:
    """A judge's identity stands under `judge` in its node's, and a data node's under `of` in each part's."""
    return {
        name: _without_corrections(value) if name in ("judge", "of") else value
        for name, value in identity.items()
        if name != "corrections"
    }


def _children(manifests: Manifests) -> dict[str, list[str]]:
    children = defaultdict(list)
    for key, node in manifests.items():
        for parent in KEY.findall(json.dumps(node["identity"])):
            children[parent].append(key)
    return children


def _with_descendants(keys: Iterable[str], children: Mapping[str, list[str]]) -> set[str]:
    found, queue = set[str](), list(keys)
    while queue:
        if (key := queue.pop()) not in found:
            found.add(key)
            queue += children.get(key, ())
    return found
