"""The migration of a store to format 2. No other code knows what earlier releases stored.

No node is moved or rewritten, so earlier output folders still find their weights. The migration only builds
a table, from the key that planning gives a piece of work to the key that this store keeps the work under:

- Format 1 hashed a list of `corrections` into some keys. The key without that list leads to such a node.
- Format 1's stages had default length limits, which their identities leave out. The key with those limits
  spelled out leads to such a stage. The stage's own key now means no limit, and leads to an unused key.
- The first release, commit 244468a, computed some results wrongly. Each of its keys leads to an unused key,
  so the work is done again beside the old node.

A node's identity names its inputs by their keys in this store. So the descendants of a reused node need no
entry, and the descendants of a node from the first release are never found again.
"""

import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from forklab.errors import InputError
from forklab.kinds import JUDGES, STAGES, Family
from forklab.store.atomic import flush_to_disk, read_json, write_json
from forklab.store.keys import KEY, digest_of, node_key
from forklab.wording import counted

FORMAT = 2
_TABLE = "keys.json"
# In the table, this marks a key that format 1 began and did not finish. No identity is stored for it.
_UNFINISHED = "unfinished "
# Format 1's defaults, for the kinds of stage that have the setting, and for a model that gives a reward.
_STAGE_DEFAULTS = {"max_len": 512, "max_new_tokens": 32}
_JUDGE_DEFAULTS = {"max_new_tokens": 32}

Manifests = Mapping[str, dict[str, Any]]  # The contents of each node.json, by key.
Settings = dict[str, Any]
Change = Callable[[Settings, Settings], Settings]  # From settings and their old defaults, to new settings.


def upgrade(root: Path, manifests: Manifests, started: Iterable[str] = ()) -> dict[str, str]:
    """Builds the table and saves it, unless the store is read-only. `started` are format 1's work folders.

    The format is raised last, so a migration that is killed starts again and comes to the same table.
    """
    children = _children(manifests)
    # Every later release writes `not_taken`.
    unsound = _with_descendants((key for key, node in manifests.items() if "not_taken" not in node), children)
    table = {key: _unused(key) for key in unsound}
    # A snapshot may have been stored before its stage, so a key that only an identity names counts too.
    named = _children({key: node for key, node in manifests.items() if node["format"] < FORMAT})
    table |= {_UNFINISHED + key: key for key in {*started, *named} - manifests.keys()}
    # Without the network, format 1 could store one piece of work twice. The copy with more built on it wins.
    for key in sorted(manifests.keys() - unsound, key=lambda k: (len(_with_descendants([k], children)), k)):
        identity = _without_corrections(manifests[key]["identity"])
        planned = node_key(_changed(identity, _spell_out) if manifests[key]["format"] < FORMAT else identity)
        table[planned] = key
        if key not in (planned, _unused(planned)):
            table.setdefault(key, _unused(key))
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


def stored_key(identity: dict[str, Any], table: Mapping[str, str]) -> str:
    """The key of a piece of work in a store with this table."""
    key = node_key(identity)
    if not table or key in table:
        return table.get(key, key)
    if begun := table.get(_UNFINISHED + node_key(_changed(identity, _leave_out))):
        return begun if _changed(identity, _spell_out) == identity else _unused(key)
    return key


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


def _unused(key: str) -> str:
    return f"{key.partition('-')[0]}-{digest_of([key, FORMAT])}"


def _spell_out(settings: Settings, defaults: Settings) -> Settings:
    return defaults | settings


def _leave_out(settings: Settings, defaults: Settings) -> Settings:
    return {name: value for name, value in settings.items() if (name, value) not in defaults.items()}


def _changed(identity: dict[str, Any], change: Change) -> dict[str, Any]:
    """The identity with a change to the settings of its stage. Format 1's evals are never reused."""
    if identity["kind"] != "stage":
        return identity
    settings = identity["settings"]
    settings = change(settings, _of_kind(STAGES, settings["kind"], _STAGE_DEFAULTS))
    if isinstance(reward := settings.get("reward"), dict) and "kind" in reward:
        reward = settings["reward"] = change(reward, _of_kind(JUDGES, reward["kind"], _JUDGE_DEFAULTS))
        if "assistant" in reward:  # The model that a rubric asks.
            reward["assistant"] = change(reward["assistant"], _JUDGE_DEFAULTS)
    return identity | {"settings": settings}


def _of_kind(family: Family, kind: str, defaults: Settings) -> Settings:
    """The defaults that a kind has lost. A plugin's kind inherits its settings, so its class is asked."""
    try:
        fields = family.load(kind).model_fields
    except InputError:  # Its plugin is missing. Its nodes had better be computed again than be mistaken.
        return defaults
    return {name: old for name, old in defaults.items() if name in fields and fields[name].default is None}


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
