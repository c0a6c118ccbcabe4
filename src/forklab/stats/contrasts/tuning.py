"""Each arm's best level of a swept factor, chosen on seeds that the contrast then leaves out."""

from dataclasses import replace

import numpy as np

from forklab.stats.contrasts.base import BaseContrast, Choice, contrasts_of
from forklab.stats.contrasts.targets import targets_of
from forklab.stats.records import ArmInfo, Design
from forklab.stats.scores import Scores, first_seeds, measure
from forklab.wording import counted, some


def with_choices(design: Design, scores: Scores) -> Design:
    """The design in which each contrast that has `tune` knows its arms."""
    contrasts = {
        name: contrast.choosing(_choose(design, scores, contrast)) if contrast.tune else contrast
        for name, contrast in contrasts_of(design).items()
    }
    return replace(design, contrasts=contrasts)


def _choose(design: Design, scores: Scores, contrast: BaseContrast) -> dict[str, Choice]:
    tune = contrast.tune
    assert tune is not None
    design, scores = first_seeds(design, scores, tune.seeds)
    chooser = {"eval": (tune.by,), "metric": None} if tune.by else {}
    asked = contrast.model_copy(update=chooser | {"minus": None})
    target = next(target for target in targets_of(design, scores, asked) if target.headline)
    sign = -1.0 if target.better == "lower" else 1.0

    def merit(arm: ArmInfo) -> tuple[int, float]:
        """A level at which a run diverged ranks below every level at which fewer did."""
        found = measure(scores, target.tables, {(arm.name, contrast.stages()[-1]): sign})
        return -len(found.lost_seeds), found.interval.estimate if found.interval else -np.inf

    groups: dict[tuple[object, ...], list[ArmInfo]] = {}
    for arm in design.arms:
        others = (level for factor, level in arm.factors.items() if factor != tune.over)
        groups.setdefault((arm.family, *others), []).append(arm)
    choices: dict[str, Choice] = {}
    for arms in groups.values():
        best = max(arms, key=merit)
        way = "lowest" if sign < 0 else "highest"
        note = f"{best.name} had the {way} {target.eval} of {counted(len(arms), 'level')} of {tune.over}"
        note += (
            f" on {'seed' if tune.seeds == 1 else 'seeds'} {some(scores.seeds, 8)}, which this leaves out."
        )
        values = [arm.factor_values[tune.over] for arm in arms if tune.over in arm.factor_values]
        if len(values) == len(arms) and best.factor_values[tune.over] in (min(values), max(values)):
            note += " It is at an end of the sweep, so a better level may lie beyond."
        choices |= {arm.name: Choice(best.name, note) for arm in arms}
    return choices
