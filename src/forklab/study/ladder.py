"""A `ladder`: the study as it is at each size, and the checks that come before any of them runs."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from forklab.study.arms import Arm
from forklab.study.document import Document, Place, validate
from forklab.study.overrides import apply_settings
from forklab.study.schema import Ladder, Recipe, Rung, StudyFile
from forklab.wording import counted, some

_SECTIONS = (*Recipe.model_fields, "arms", "resources", "precision")  # What a size may change.


def rungs_of(document: Document) -> tuple[Rung, ...]:
    """The sizes of the study, each with a name. A study without `ladder` has none."""
    given = validate(Ladder, {"ladder": document.content.get("ladder") or ()}, document.error).ladder
    rungs = [rung.model_copy(update={"name": rung.name or str(at + 1)}) for at, rung in enumerate(given)]
    if len(rungs) == 1:
        raise document.error(("ladder",), "it has one size. Add a larger one, or remove `ladder`.")
    if rungs and document.content.get("checkpoints"):
        problem = "`checkpoints` are trained already. To compare their sizes, use `forklab analyze --size`."
        raise document.error(("ladder",), problem)
    for key in (key for key in ("ablate", "search") if rungs and document.content.get(key)):
        problem = f"it cannot go with `{key}`. Run that at one size, and list its best mixes as `arms`."
        raise document.error(("ladder",), problem)
    for at, rung in enumerate(rungs):
        if rung.name in (earlier.name for earlier in rungs[:at]):
            raise document.error(("ladder", at, "name"), f"two sizes are called '{rung.name}'. Rename one.")
        if rung.set in (earlier.set for earlier in rungs[:at]):
            raise document.error(("ladder", at, "set"), "an earlier size sets the same. Say what grows.")
    if rungs and rungs[-1].seeds:
        problem = "the last size runs with the study's own `seeds`. Move these there."
        raise document.error(("ladder", len(rungs) - 1, "seeds"), problem)
    return tuple(rungs)


def with_rung(document: Document, at: int, rung: Rung, folder: Path) -> Document:
    """The document with one size's settings. An error in one of them names the line in the ladder."""
    place, settings = ("ladder", at, "set"), dict[str, Any]()
    for key, value in rung.set.items():
        section = key.partition(".")[0]
        if section not in (*_SECTIONS, *(document.content.get("stages") or ())):
            problem = f"a size can change a stage, or {some(_SECTIONS, 8)}, and '{section}' is none of them."
            raise document.error((*place, key), problem)
        # `apply_settings` would replace a whole section, where a size only changes it.
        whole = key in ("stages", "data", "arms", "resources") and isinstance(value, dict)
        settings |= {f"{key}.{name}": part for name, part in value.items()} if whole else {key: value}
    sized = apply_settings(document, settings, folder)
    changed = _leaves(sized)
    for path in (path for path in _leaves(document) if path in changed):
        raise document.error(path, f"size {rung.name} of the ladder sets this too. Change it there.")
    lines = {
        path: line for path, line in document.lines.items() if all(path[: len(own)] != own for own in changed)
    }
    if place in document.lines:
        lines |= dict.fromkeys(changed, document.lines[place])
    return replace(sized, lines=lines, settings=document.settings)


def _leaves(document: Document) -> list[Place]:
    """The places that settings name, without the mappings that were made to hold them."""
    holders = {path[:length] for path in document.settings for length in range(len(path))}
    return [path for path in document.settings if path not in holders]


def seed_offset(last: StudyFile, at: int) -> int:
    """What a smaller size adds to the study's seeds, so that no luck that chose an arm is measured again."""
    return (at + 1) * 10 ** max(3, len(str(max(last.all_seeds()))))


def with_other_shared_runs(arm: Arm, offset: int) -> Arm:
    """The runs of `shared: N` are the replicates, and their seeds do not follow the study's."""
    stages = {
        name: stage.model_copy(update={"seed": stage.seed + offset}) if stage.shared > 1 else stage
        for name, stage in arm.recipe.stages.items()
    }
    return replace(arm, recipe=arm.recipe.model_copy(update={"stages": stages}))


def check_ladder(
    rungs: Sequence[Rung], files: Sequence[StudyFile], arms: Sequence[Sequence[Arm]], document: Document
) -> None:
    """`files` and `arms` have an entry for each size."""
    last, names, count = files[-1], [arm.name for arm in arms[-1]], len(arms[0])
    for at, (rung, file, own) in enumerate(zip(rungs, files, arms, strict=True)):
        if {arm.name for arm in own} != set(names):
            unlike = {arm.name for arm in own} ^ set(names)
            problem = f"the sizes must have the same arms, and differ in {some(sorted(unlike))}."
            raise document.error(("ladder",), f"{problem} Name every arm under `arms`.")
        if rung.arms and (rung.arms > count or (at == 0 and rung.arms < count)):
            problem = (
                f"only {counted(count, 'arm')} can go on to it" if at else "all arms run at the first size"
            )
            raise document.error(("ladder", at, "arms"), f"{problem}. Change this, or remove it.")
        count = rung.arms or count
        if file is not last and (common := set(file.seeds) & set(last.all_seeds())):
            problem = f"the last size has seed {min(common)} too, so its luck would count twice. List others."
            raise document.error(("ladder", at, "seeds"), problem)
        if file is not last and _listed_bases(own) & _listed_bases(arms[-1]):
            problem = "the last size starts from the same pretrained models, so their luck would count twice."
            raise document.error(("ladder", at, "set"), f"{problem} List others as `base` here.")
    if drops_arms(last):
        _check_goal(last, document)


def drops_arms(file: StudyFile) -> bool:
    """Whether any size has fewer arms than the study."""
    arms = max(len(file.arms), 1) * math.prod(map(len, file.sweep.values()))
    return any(rung.arms and rung.arms < arms for rung in file.ladder)


def _listed_bases(arms: Sequence[Arm]) -> set[str]:
    return {model for arm in arms if isinstance(models := arm.recipe.base.model, tuple) for model in models}


def goal_name(file: StudyFile) -> str | None:
    """The primary contrast, whose score decides which arms go on."""
    primary = (name for name, contrast in file.contrasts.items() if contrast.primary)
    return next(primary, next(iter(file.contrasts), None))


def _check_goal(file: StudyFile, document: Document) -> None:
    if (name := goal_name(file)) is None:
        problem = "the primary contrast decides which arms go on, and there is none. Add a `ranking`."
        raise document.error(("ladder",), problem)
    for each, contrast in file.contrasts.items():
        if contrast.factors() or contrast.tune:
            problem = "it needs every point of the sweep, and the ladder drops arms. Remove one or the other."
            raise document.error(("contrasts", each), problem)
    goal, place = file.contrasts[name], ("contrasts", name)
    if goal.minus or goal.tests_equivalence:
        problem = "it does not say which arms are better, so the ladder cannot follow it."
        raise document.error(
            place, f"{problem} Make a `ranking`, `difference` or `protection` the primary one."
        )
    specs = {each: file.evals[each] for each in goal.eval}
    specs = {each: spec for each, spec in specs.items() if spec.role != "cost"} or specs
    scales = set[object]()
    for each, spec in specs.items():
        metric = goal.metric or spec.metric
        if spec.direction(metric) is None:
            problem = f"'{each}' does not say which way is better. Add `better` to evals.{each}."
            raise document.error(place, problem)
        scales.add((spec.is_rate(metric) or metric, spec.score_range(), spec.direction(metric)))
    if len(scales) > 1:
        problem = f"{some(specs)} have no mean by which the ladder could order the arms. Name one of them."
        raise document.error((*place, "eval"), problem)
