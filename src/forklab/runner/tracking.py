"""Copying the stages' step logs to TensorBoard while they are written."""

import json
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from forklab.errors import require
from forklab.planning.plan import Plan

_SECONDS_BETWEEN_COPIES = 5
_EVENTS = "events.out.tfevents.forklab"


@contextmanager
def tensorboard(plan: Plan, folder: Path) -> Iterator[None]:
    """Writes one TensorBoard run for each stage node, even for those that are cached."""
    require("tensorboard", "tensorboard")
    for earlier in folder.glob(f"*/{_EVENTS}"):
        earlier.unlink()
    copied, stop = {key: 0 for key, node in plan.nodes.items() if node.kind == "stage"}, threading.Event()

    def copy_new_steps() -> None:
        for key in list(copied):
            finished = plan.store.path(key).exists()
            with suppress(FileNotFoundError):
                log = (plan.store.path(key) if finished else plan.store.work(key)) / "log.jsonl"
                lines = log.read_text().split("\n")[copied[key] : -1]
                name = re.sub(r"[^\w=,\[\]+-]+", "_", plan.nodes[key].label)
                _write(folder / name, list(map(json.loads, lines)))
                copied[key] += len(lines)
            if finished:
                del copied[key]

    def follow() -> None:
        while not stop.wait(_SECONDS_BETWEEN_COPIES):
            copy_new_steps()

    follower = threading.Thread(target=follow, daemon=True)
    follower.start()
    try:
        yield
    finally:
        stop.set()
        follower.join()
        copy_new_steps()


def _write(folder: Path, entries: list[dict[str, Any]]) -> None:
    # tensorboardX and torch's own writer both import torch, which a cached run must not do.
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter

    if not entries:
        return
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _EVENTS).open("ab") as file:
        for entry in entries:
            tags = (tag for tag in entry if tag not in ("step", "rows"))
            values = [Summary.Value(tag=tag, simple_value=entry[tag]) for tag in tags]
            event = Event(wall_time=time.time(), step=entry["step"], summary=Summary(value=values))
            RecordWriter(file).write(event.SerializeToString())
