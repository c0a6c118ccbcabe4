"""What the Erosion instrument adds to the statistics: the relative dose of a pretraining window."""

from forklab.stats.lineage import places
from forklab.stats.records import ArmInfo, Design, Training


def asks_about_erosion(design: Design) -> bool:
    return any(len(contrast.stages()) == 2 for contrast in design.contrasts.values())


def shows_doses(design: Design) -> bool:
    """Whether a reader of this study would look for relative doses."""
    return asks_about_erosion(design) or any("dose" in s.settings for arm in design.arms for s in arm.stages)


def relative_dose(training: Training | None) -> float | None:
    """A stage's tokens over all earlier ones. None when either is unknown or nothing came earlier."""
    if training is None or training.tokens is None or not training.earlier_tokens:
        return None
    return training.tokens / training.earlier_tokens


def dose_changes_along(design: Design, arms: tuple[ArmInfo, ...], factor: str) -> bool:
    windows = {
        (arm.name, stage.name): tuple(level for name, level in arm.factors.items() if name != factor)
        for arm in arms
        for stage in arm.stages
        if stage.kind_class.pretrains and stage.name in places(arm)
    }
    doses: dict[object, list[float]] = {}
    for run in design.runs:
        if (run.arm, run.stage) in windows and (dose := relative_dose(run.training)):
            doses.setdefault((run.stage, windows[run.arm, run.stage]), []).append(dose)
    return any(max(found) > 1.5 * min(found) for found in doses.values())
