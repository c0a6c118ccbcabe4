"""Computing a stage that someone else trained: its checkpoint is copied into the store."""

from typing import Any

from forklab.model.load import load_model, save_model
from forklab.model.weights import relative_norm, squared_changes
from forklab.nodes.node import Workspace
from forklab.text.tokenizer import load_renderer


def fetch_published(space: Workspace) -> dict[str, Any]:
    spec = space.node.spec
    where = spec["location"], spec["revision"], spec["trust_remote_code"]
    if space.ranks.is_main:
        save_model(load_model(*where), load_renderer(*where), space.out)
        return {"update_norm": relative_norm(squared_changes(space.input("parent"), space.out).values())}
    return {}
