"""The keys of a frozen study's nodes, the same on any machine. The release and later code both run this."""

import os
import re
import shutil
import zipfile
from importlib import metadata
from pathlib import Path
from unittest import mock

import forklab
from forklab.store.keys import digest_of
from forklab.store.store import Store

HERE = Path(__file__).parent


def unpack(folder):
    """Copies the studies into a folder, with the files and the saved filter that they read."""
    for name in ("studies", "inputs"):
        shutil.copytree(HERE / name, folder / name)
    zipfile.ZipFile(HERE / "filter.zip").extractall(folder / "filter")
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
