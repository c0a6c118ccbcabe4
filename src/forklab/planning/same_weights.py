"""Finding models that have other names and the same weights, as some step branches on the Hub do."""

import logging
from typing import Any

from forklab.planning.models import PinnedModel
from forklab.planning.resolver import Resolver
from forklab.store.keys import digest_of
from forklab.study.arms import BASE, Arm
from forklab.study.load import Study

_NAMES = {"model", "revision", "tokens_seen", "parameters"}  # They say which model it is, and change nothing.
_PROVENANCE = ("_name_or_path", "transformers_version")

_log = logging.getLogger(__name__)


def check_distinct_weights(study: Study, resolver: Resolver) -> None:
    """Refuses arms that differ only in what they call one model. Other such models are named."""
    arms: dict[str, tuple[str, dict[str, str]]] = {}
    names: dict[tuple[str, str], dict[str, None]] = {}  # By part of the recipe and weights.
    for arm in study.arms:
        models = _models(arm, study.seeds(arm.name)[0], resolver)
        own = {part: name for part, (name, _) in models.items()}
        other, theirs = arms.setdefault(_contents(arm, models), (arm.name, own))
        for part, (name, pinned) in models.items():
            if theirs[part] != name:
                raise resolver.error(
                    (BASE,) if part == BASE else ("stages", part),
                    f"{theirs[part]} and {name} hold the same weights, so the arms '{other}' and "
                    f"'{arm.name}' would compare a model with itself. Remove one, or name another revision.",
                )
            names.setdefault((part, pinned.weights or pinned.id), {})[name] = None
    for same in names.values():
        if len(same) > 1:
            _log.warning("These models hold the same weights: %s.", ", ".join(same))


def _models(arm: Arm, seed: int, resolver: Resolver) -> dict[str, tuple[str, PinnedModel]]:
    """The name and contents of the base, and of each stage that is a model."""
    base = arm.recipe.base.of_seed(seed, 0) if arm.recipe.base.per_seed else arm.recipe.base
    parts: dict[str, Any] = {BASE: base} if base.model else {}
    parts |= {name: s for name, s in arm.recipe.stages.items() if not s.skip and resolver.loaded_model(s)}
    return {
        part: (
            f"'{spec.model}'" + (f" at '{spec.revision}'" if spec.revision else ""),
            resolver.model(spec.model, spec.revision),
        )
        for part, spec in parts.items()
    }


def _contents(arm: Arm, models: dict[str, tuple[str, PinnedModel]]) -> str:
    """A digest of the recipe, with what each model holds in place of its name."""
    recipe = arm.recipe.model_dump(mode="json")
    for part, (_, pinned) in models.items():
        settings = recipe[BASE] if part == BASE else recipe["stages"][part]
        config = {name: value for name, value in pinned.config.items() if name not in _PROVENANCE}
        settings |= dict.fromkeys(_NAMES, (pinned.weights or pinned.id, config, pinned.tokenizer_files))
    return digest_of(recipe)
