"""The parts of a study's graph that a hidden Markov world changes: its tokenizer and its stages' keys."""

from typing import Any

from forklab.beliefs.game import Game
from forklab.planning.resolver import Resolver
from forklab.study.arms import Arm
from forklab.study.sources import WorldSource
from forklab.study.stages import WorldStage


def world_alphabet(arm: Arm, resolver: Resolver) -> list[str]:
    """The whole vocabulary of a new model that meets nothing but worlds. Empty for any other."""
    recipe = arm.recipe
    if recipe.base.tokenizer or not all(isinstance(stage, WorldStage) for stage in recipe.stages.values()):
        return []
    names = [name for name, source in recipe.data.items() if isinstance(source, WorldSource)]
    return list(dict.fromkeys(symbol for name in names for symbol in _game(arm, name, resolver).alphabet))


def pin_world(
    arm: Arm, name: str, context: int | None, resolver: Resolver
) -> tuple[dict[str, Any], dict[str, Any]]:
    """What a world stage adds to its key, and to its spec."""
    stage = arm.recipe.stages[name]
    assert isinstance(stage, WorldStage)
    game = _game(arm, stage.data, resolver)
    if context and (size := game.positions[-1] + 1) > context:
        problem = f"its {size} tokens are more than the model's context of {context}. Lower 'decisions'."
        raise resolver.error(("data", stage.data), problem)
    source = game.source
    if stage.objective == "pretrain":
        # It takes no action, so action designs with one vocabulary share their pretraining.
        source = source.model_copy(update={"actions": "tied"})
    else:
        with resolver.blaming("data", stage.data):
            _ = game.actions
    return {"world": resolver.identity(source)}, {
        "world": source.model_dump(mode="json", exclude_defaults=True)
    }


def _game(arm: Arm, name: str, resolver: Resolver) -> Game:
    source = resolver.source(name, arm.recipe.data[name]).source
    assert isinstance(source, WorldSource)
    return Game(source)
