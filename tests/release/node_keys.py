"""The keys of the frozen studies' nodes, which are the same on any machine.

After a deliberate change of keys, `python -m release.node_keys` in tests/ writes keys.json again.
"""

import json
import os
import re
import shutil
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path
from unittest import mock

from support.filters import prose

import forklab
from forklab.store.keys import digest_of
from forklab.store.store import Store

HERE = Path(__file__).parent


def unpack(folder):
    """Copies the studies into a folder, with the files and the saved filter that they read."""
    for name in ("studies", "inputs"):
        shutil.copytree(HERE / name, folder / name)
    zipfile.ZipFile(HERE / "244468a/filter.zip").extractall(folder / "filter")
    # 9b8152a corrected the key of a filter that is fitted on a cell such as the first.
    rows = ["text,in_scope", "'=1,true", *(f"{each.text},{each.in_scope}" for each in prose(300, 0))]
    (folder / "studies/labels.csv").write_text("\n".join(rows) + "\n")
    return folder


def node_keys(study, store):
    """For each kind of node, how many there are and a digest of their keys."""
    Store(store).create()
    offline = {"HF_HUB_OFFLINE": "1", "FORKLAB_MIRROR": str(HERE / "inputs")}
    with (
        mock.patch.dict(os.environ, offline),
        mock.patch.object(Store, "recall", _invented_commit),
        mock.patch.object(metadata, "version", lambda library: "1.0"),
    ):
        nodes = forklab.plan(study, store=store).nodes
    kinds = sorted({node.kind for node in nodes.values()})
    keys = {kind: sorted(key for key, node in nodes.items() if node.kind == kind) for kind in kinds}
    return {kind: f"{len(found)} {digest_of(found)}" for kind, found in keys.items()}


def _invented_commit(store, topic):
    """Stands in for what a store remembers of the Hub."""
    commit = re.sub(r"\W", "", str(topic))
    return {"model": {"commit": commit, "config": {}}, "dataset": commit}.get(topic[0])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        studies = sorted(unpack(Path(scratch)).glob("studies/*.yaml"))
        keys = {study.stem: node_keys(study, Path(scratch, "store")) for study in studies}
    (HERE / "keys.json").write_text(json.dumps(keys, indent=1) + "\n")
