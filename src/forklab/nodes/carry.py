"""Storing a stage's optimiser state, and handing over to a later stage what it carries."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from forklab.data.pretokenized.arrays import tokenized_rows
from forklab.data.schedule import TokenizedDataset
from forklab.errors import NodeError
from forklab.nodes.node import Node, Workspace
from forklab.nodes.stage import END, Earlier, StageSpec
from forklab.store.store import Store
from forklab.text.render import Renderer
from forklab.train.continuation import Leg, Start, find_start
from forklab.train.first_rows import PreviewInputs
from forklab.train.stage import TrainedStage

if TYPE_CHECKING:
    from forklab.train.learner import Learner
    from forklab.train.optimiser import Optimiser


class OptimiserResult(TypedDict):
    weights_digest: str  # Of the checkpoint that the state belongs to.


def as_earlier(node: Node) -> Earlier:
    spec = node.spec
    assert isinstance(spec, StageSpec)
    data = {name: node.inputs[f"data:{name}"] for name in spec.source_ids}
    return Earlier(spec.name, spec.stage, spec.seed, spec.source_ids, data, spec.stop_at)


def stage_start(node: Node, store: Store, renderer: Renderer, folder: Path) -> Start:
    assert isinstance(node.spec, StageSpec)
    return start_after((*node.spec.earlier, as_earlier(node)), store, renderer, folder)


def start_after(stages: Sequence[Earlier], store: Store, renderer: Renderer, folder: Path) -> Start:
    """Where the last of these stages starts, each of which continues the one before it."""
    legs = []
    for each in stages:
        assert isinstance(each.stage, TrainedStage)
        keys = {name: each.data[name] for name in each.stage.sources() if name in each.data}
        datasets = {
            n: TokenizedDataset(each.source_ids[n], tokenized_rows(store.path(keys[n]), store)) for n in keys
        }
        legs.append(Leg(each.name, each.stage, each.seed, datasets, keys, each.stop))
    return find_start(legs, lambda start: PreviewInputs(renderer, start.datasets, start.rng_key, folder))


class Moments:
    """All ranks must call its methods together."""

    def __init__(self, spec: StageSpec, space: Workspace, learner: "Learner", optimiser: "Optimiser") -> None:
        assert isinstance(spec.stage, TrainedStage)
        self._spec, self._space = spec, space
        self._state = optimiser, learner, bool(spec.stage.lora)

    def take_over(self) -> None:
        from forklab.model.weights import weights_digest
        from forklab.train.moments import load_moments

        space = self._space
        if "optimiser" not in space.node.inputs:
            return
        expected = space.input_result("optimiser", OptimiserResult)["weights_digest"]
        if space.ranks.gather(space.ranks.is_main and weights_digest(space.input("parent")) != expected)[0]:
            if space.ranks.is_main:
                space.store.discard(space.node.inputs["optimiser"])
            raise NodeError(
                f"'{self._spec.earlier[-1].name}' was trained again for its optimiser state, and did not "
                "come to the weights in the store, so that state is not theirs. Run on the machine and "
                "library versions that trained it, or name a new --store, where both come from one pass."
            )
        load_moments(*self._state, space.input("optimiser"))

    def write(self, checkpoint: Path, folder: Path) -> Mapping[str, str]:
        """`checkpoint` holds the weights of this very step."""
        from forklab.model.weights import weights_digest
        from forklab.train.moments import save_moments

        save_moments(*self._state, folder)
        return {"weights_digest": weights_digest(checkpoint)} if self._space.ranks.is_main else {}

    def publish(self, step: int, checkpoint: Path) -> None:
        """Stores the state after a step or at the `END`, if a later stage carries it."""
        space, folder = self._space, self._space.work / "optimiser"
        if not (state := self._spec.states.get(step)):
            return
        result = dict(self.write(checkpoint, folder))
        if space.ranks.is_main:
            with space.store.try_lock(state.key) as free:
                stored = space.store.find(state.key)
                if free and not (stored and not stored.pruned and stored.result == result):
                    space.store.publish(folder, state.key, state.label, state.identity, result)
            shutil.rmtree(folder, ignore_errors=True)

    def publish_last(self, checkpoint: Path) -> None:
        self.publish(self._spec.stop_at or END, checkpoint)
