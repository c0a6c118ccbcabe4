"""Which node trains a stage for the snapshots and optimiser states that the store lacks."""

import math
from collections.abc import Mapping
from dataclasses import replace

from forklab.nodes.node import Node
from forklab.nodes.stage import END, Snapshot, StageSpec

_Moment = tuple[float, int]  # The step, and 0 for an optimiser state or 1 for the weights that follow it.
# The second node stands in if the first finds itself cached or fails. Giving every node the list of all
# earlier snapshots would take time and memory that grow with the square of their number.
_NODES_THAT_WRITE = 2


def with_replays(pending: dict[str, Node], stages: Mapping[str, StageSpec]) -> dict[str, Node]:
    """Of a stage and its snapshots, the latest that is pending goes first, and writes the earlier ones."""
    linked = dict(pending)
    for stage_key, stage in stages.items():
        keys = {_moment(step, 0): state.key for step, state in stage.states.items()}
        keys |= {_moment(step, 1): snapshot.key for step, snapshot in stage.snapshots.items()}
        keys[_moment(END, 1)] = stage_key
        latest_first = [(at, key) for at, key in sorted(keys.items(), reverse=True) if key in pending]
        after: tuple[str, ...] = ()
        for number, (at, key) in enumerate(latest_first):
            spec = pending[key].spec
            assert isinstance(spec, StageSpec)
            if number < _NODES_THAT_WRITE:
                spec = replace(
                    spec, snapshots=_before(at, stage.snapshots, 1), states=_before(at, stage.states, 0)
                )
            linked[key], after = replace(pending[key], spec=spec, after=after), (key,)
    return linked


def _moment(step: int, part: int) -> _Moment:
    return math.inf if step == END else step, part


def _before(end: _Moment, stored: Mapping[int, Snapshot], part: int) -> dict[int, Snapshot]:
    return {step: each for step, each in stored.items() if _moment(step, part) < end}
