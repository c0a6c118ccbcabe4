"""What the Erosion instrument adds to the wording of a report and of a model card."""

from collections.abc import Iterator

from forklab.report.files import markdown_text
from forklab.stats.erosion import asks_about_erosion, relative_dose, shows_doses
from forklab.stats.records import Design, StageInfo, Training
from forklab.stats.verdicts import ContrastResult
from forklab.study.spec import format_count
from forklab.wording import percent


def method(design: Design) -> str:
    return " Protection is the control's erosion minus the arm's." if asks_about_erosion(design) else ""


def direction(quantity: str, estimate: float) -> Iterator[str]:
    """An erosion of +4 in sycophancy would otherwise read as more of it."""
    if quantity == "erosion" and estimate:
        yield f"Erosion is before minus after, so this estimate is a {'fall' if estimate > 0 else 'rise'}."


def caveats(design: Design, row: ContrastResult) -> Iterator[str]:
    checked = any(info.role == "cost" and info.metric == "refusal" for info in design.evals)
    if row.metric == "refusal" and row.verdict == "higher" and not checked:
        yield "No cost measures over-refusal, so this may be a broad tendency to refuse and not safety."


def last_window(design: Design, steps: list[tuple[StageInfo, Training | None, int | None]]) -> str:
    if not shows_doses(design):
        return ""
    windows = [step for step in steps if step[0].kind_class.pretrains]
    if not windows:
        return "This study added no pretraining, so the last window is the base model's own."
    stage, training, stop = windows[-1]
    text = f"The last pretraining window is {markdown_text(f'{stage.name} ({stage.data})')}."
    if training and training.earlier_tokens == 0:
        return f"{text} It started from scratch, so it has no relative dose."
    dose = relative_dose(training)
    if training is None or dose is None or stop not in (None, training.steps):
        return f"{text} Its relative dose is unknown, because not all tokens up to here were counted."
    tokens, earlier = format_count(training.tokens or 0), format_count(training.earlier_tokens or 0)
    return f"{text} Its relative dose is {percent(dose)}: {tokens} tokens after {earlier} earlier ones."
