"""The corrections since version 0.1.0 that depend on what a checkpoint is, and on what it was trained on.

As in corrections.py, they change the keys of the nodes that they can touch and of no others.
"""

import re
from collections.abc import Iterator
from typing import Any

from forklab.data.sources.generated import GeneratedSource
from forklab.model.size import crosses_rope_switch
from forklab.planning.resolver import Resolver
from forklab.study.arms import BASE, Arm
from forklab.study.evals import BaseEval
from forklab.study.stages import BaseStage

ANSWER_CHECKER, LONGROPE = "answer checker", "LongRoPE"


def lineage_corrections(
    settings: BaseStage | BaseEval, arm: Arm, stage: str, base_config: dict[str, Any], resolver: Resolver
) -> list[str | None]:
    """For a stage, or for an eval of the checkpoint after `stage`."""
    stages = list(_lineage(arm, stage))
    loaded = next(filter(None, map(resolver.loaded_model, stages)), None)
    checks = settings.kind == "task" or (settings.kind == "grpo" and not getattr(settings, "reward", None))
    runs_model = settings.trained if isinstance(settings, BaseStage) else settings.kind != "update_norm"
    longest = getattr(settings, "seq_len", None) or getattr(settings, "max_len", None)
    crosses = crosses_rope_switch(loaded.config if loaded else base_config, longest)
    return [
        ANSWER_CHECKER if checks and not _knows_only_generated_text(arm, stages, settings) else None,
        LONGROPE if runs_model and crosses else None,
    ]


def _lineage(arm: Arm, name: str) -> Iterator[BaseStage]:
    while name != BASE:
        if not (stage := arm.recipe.stages[name]).skip:
            yield stage
        name = arm.parent(name)


def _knows_only_generated_text(arm: Arm, stages: list[BaseStage], settings: BaseStage | BaseEval) -> bool:
    """The checker's new rules need markup or words that forklab's generators never write."""
    sources = [arm.recipe.data[name] for reader in (*stages, settings) for name in reader.sources()]
    return (
        bool(arm.recipe.base.init)
        and all(stage.trained for stage in stages)
        and all(isinstance(source, GeneratedSource) and not _adds_text(source) for source in sources)
    )


def _adds_text(source: GeneratedSource) -> bool:
    """Whether its `template` does more than join the generator's fields."""
    parts = source.template.values() if isinstance(source.template, dict) else [source.template or ""]
    return any(re.sub(r"\{\w+\}", "", part).strip() for part in parts)
