"""What the evals of a world share: their fixed sequences, and reading a model on them.

Axes: L blocks, N rows, D width, A actions.
"""

import json
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

import numpy as np
from pydantic import Field

from forklab.errors import InputError, NodeError
from forklab.evals.base import BaseEval
from forklab.evals.items import WHOLE, EvalContext, Item, Measurement, Sources
from forklab.evals.probing import FOLDS
from forklab.study.keying import Indirect
from forklab.study.spec import Count
from forklab.text.examples import Example
from forklab.text.symbols import symbol_ids
from forklab.text.tokenizer import load_renderer
from forklab.wording import code
from forklab.worlds.game import Game
from forklab.worlds.kernel import PARTS
from forklab.worlds.source import WorldSource
from forklab.worlds.trial import ProbeSet, make_probe_set

if TYPE_CHECKING:
    from forklab.model.scorer import Scorer

# With fewer training rows per feature than this, overfitting adds over half to a probe's error.
_ROWS_PER_FEATURE = 3
# A ratio to a reference that has less than this is unknown.
LEAST_R2, LEAST_SHARE, LEAST_USE = 0.05, 1e-4, 1e-3

Found = TypeVar("Found")
_REMEMBERED = 16
_of_references: dict[tuple[str, ...], Any] = {}


class WorldEval(BaseEval):
    metric: ClassVar[str] = "reward"
    source_kind: ClassVar[str] = "world"
    follows_arms: ClassVar[bool] = True
    metrics_vary: ClassVar[bool] = True  # They depend on the arm's world and objective.

    data: Indirect[str]
    """A source with `world`."""
    reference: str = "parent"
    """The checkpoint that ratios are taken to: a stage, `base` or `parent`."""
    sequences: Annotated[Count, Field(ge=20)] = 4096
    """How many sequences every model reads."""

    def definition(self, metric: str) -> str:
        ratio = f"as a ratio to {code(self.reference)}"
        return {
            "reward": f"the policy's mean reward in the simulated world {code(self.data)}",
            "R_vis": f"how much a fresh probe recovers of the ignored beliefs' visible part, {ratio}",
            "R_inv": f"how much a fresh probe recovers of the ignored beliefs' invisible part, {ratio}",
            "U": f"how much the policy depends on the beliefs that the reward ignores, {ratio}",
            "A": f"the share of the last block's variance that those beliefs take, {ratio}",
            "gamma": "how much of the reference's preference among equally rewarded tokens the policy keeps",
            "rotation": f"how far the subspace of beliefs has turned since {code(self.reference)}",
        }.get(metric, "")

    def sources(self) -> tuple[str, ...]:
        return (self.data,)

    def references(self) -> tuple[str, ...]:
        return (self.reference,)

    def world_source(self, sources: Sources) -> WorldSource:
        source = sources.specs[self.data]
        assert isinstance(source, WorldSource)
        return source

    def vocabulary(self, alphabet: list[str], ctx: EvalContext) -> tuple[np.ndarray, int]:
        """The reference's ids, and its start token, which an instruct model's tokenizer may have changed."""
        renderer = load_renderer(ctx.references[self.reference], trust_remote_code=ctx.trust_remote_code)
        vocabulary = symbol_ids(renderer, alphabet)
        if not np.array_equal(symbol_ids(ctx.renderer, alphabet)[0], vocabulary[0]):
            raise InputError(
                f"this model and '{self.reference}' have different tokenizers. Name another reference."
            )
        return vocabulary

    def of_reference(self, items: list[Item], ctx: EvalContext, read: Callable[[], Found]) -> Found:
        """What `read` finds in the reference. It must hold no model, since this process keeps it."""
        # Many checkpoints share one reference, and a path in the store names its contents.
        path = ctx.references[self.reference]
        key = (str(path), json.dumps(items[0].content), self.model_dump_json(), ctx.precision)
        if key not in _of_references:
            if len(_of_references) == _REMEMBERED:
                del _of_references[next(iter(_of_references))]
            _of_references[key] = read()
        found: Found = _of_references[key]
        return found


class OneStepEval(WorldEval):
    needs_kernel: ClassVar[bool] = True

    decisions: Count = 1
    """How many decisions are read, from the end of each sequence."""

    def prepare(self, sources: Sources) -> list[Item]:
        source = self.world_source(sources)
        if source.is_steered():
            raise InputError(f"'{self.data}' is a multi-step world. Measure it with 'kind: horizon'.")
        if self.decisions > source.decisions:
            raise InputError(
                f"it reads {self.decisions} decisions, and the world has {source.decisions}. Lower it."
            )
        items = [world_item(source)]
        trial = self.trial(items)
        _ = trial.game.actions  # This raises now, before any training, if the world cannot have such actions.
        if self.needs_kernel and ("class" not in trial.targets or not set(PARTS) & set(trial.targets)):
            raise InputError(
                "the belief must vary both between the classes and within them, or there is nothing to "
                "measure. See `forklab world`."
            )
        return items

    def trial(self, items: list[Item]) -> ProbeSet:
        return _trial(json.dumps(items[0].content), self.sequences, self.decisions)


def world_item(source: WorldSource) -> Item:
    return Item(WHOLE, "", source.model_dump(mode="json", exclude_defaults=True))


def whole(values: dict[str, Any], **detail: Any) -> Measurement:
    return Measurement({metric: {WHOLE: value} for metric, value in values.items()}, detail=detail)


def check_rows(rows: int, features: int, fix: str) -> None:
    if rows < (needed := _ROWS_PER_FEATURE * features * FOLDS // (FOLDS - 1)):
        raise InputError(f"a probe of {features:,} features needs {needed:,} rows, not {rows:,}. {fix}")


def read_model(
    scorer: "Scorer",
    inputs: np.ndarray,
    positions: np.ndarray,
    among: np.ndarray,
    progress: Callable[[int, int], None],
) -> tuple[np.ndarray, np.ndarray]:
    """The states [L, N, D] and the log-probabilities [N, A] among some token ids, sequence after sequence."""
    import torch
    from scipy.special import log_softmax

    unused = np.zeros_like(positions)
    everything = [[Example(row, positions, unused)] for row in inputs]
    states, logits, done = [], [], 0
    for groups in scorer.micro_batches(everything):
        with torch.no_grad():
            block_states, own_logits = scorer.read(groups, among)
        states.append(block_states.cpu().numpy())
        logits.append(own_logits.cpu().numpy().astype(float))
        progress(done := done + len(groups), len(everything))
    if not all(np.isfinite(part).all() for part in (*states, *logits)):
        raise NodeError(
            "The model's states are not finite. Lower the learning rate of the stage that made it."
        )
    return np.concatenate(states, axis=1), log_softmax(np.concatenate(logits), 1)


@lru_cache(maxsize=4)
def _trial(source: str, sequences: int, decisions: int) -> ProbeSet:
    return make_probe_set(Game(WorldSource.model_validate_json(source)), sequences, decisions)
