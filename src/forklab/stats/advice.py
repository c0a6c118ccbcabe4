"""What would settle an open question, and the one next step of a whole study."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from forklab.stats.faults import Fault
from forklab.stats.interval import Interval, Unanimous
from forklab.stats.lineage import stages_run_once
from forklab.stats.power import Goal, seeds_needed
from forklab.stats.records import OVERALL, Design
from forklab.stats.verdicts import ALPHA, ENOUGH_SEEDS, ContrastResult
from forklab.wording import code, counted, duration, some

Cost = tuple[float | None, float | None]  # seconds and FLOPs
_PREFIX = "Next step: "


@dataclass(frozen=True)
class OpenQuestion:
    """A contrast's row or a ranking that has no verdict."""

    name: str
    about: str  # In words, such as "of rule on json".
    eval: str
    arms: tuple[str, ...]
    primary: bool
    seeds: int
    intervals: tuple[Interval, ...]  # All of them must be decided.
    margin: float | None
    alpha: float  # The two-sided level at which an effect counts, before any allowance for looks.
    faults: tuple[Fault, ...] = ()
    one_run: bool = False  # Whether all its seeds are one replicate.


@dataclass(frozen=True)
class NextStep:
    question: OpenQuestion
    text: str
    seeds: int | None = None  # The seeds that the study would have then, if seeds alone will do.

    @property
    def sentence(self) -> str:
        return f"{_PREFIX}{self.text}"


def question_of(row: ContrastResult) -> OpenQuestion | None:
    if row.verdict != "inconclusive" or row.interval is None or (row.interval.all_zero and not row.faults):
        return None
    return OpenQuestion(
        row.name,
        f"of {code(row.arm)} on {code(row.eval)}",
        row.eval,
        row.arms,
        row.primary,
        row.seeds,
        (row.interval,),
        row.margin,
        ALPHA / row.tests,
        row.faults,
        row.one_replicate or row.replicates == 1 < row.seeds,
    )


def with_steps(design: Design, rows: Sequence[ContrastResult]) -> tuple[list[ContrastResult], list[NextStep]]:
    """The rows with their `next_step`, and the steps of the headline rows."""
    steps = [step_for(design, question_of(row)) for row in rows]
    advised = [replace(row, next_step=s.sentence) if s else row for row, s in zip(rows, steps, strict=True)]
    return advised, [step for row, step in zip(rows, steps, strict=True) if step and row.headline]


def study_step(steps: Sequence[NextStep], answered: bool) -> str:
    """The primary questions come first. Seeds that settle the hardest of them settle the others too."""
    primary = [step for step in steps if step.question.primary]
    if primary:
        step = max(primary, key=lambda step: (bool(step.question.faults), step.seeds or 0))
    elif steps:
        step = min(steps, key=lambda step: step.seeds or math.inf)
    else:
        return ""
    question = f"{code(step.question.name)} {step.question.about}"
    if answered:
        return f"The answer needs no more runs. To settle {question} too: {step.text}"
    return f"Next step, to settle {'' if primary else 'the side question '}{question}: {step.text}"


def step_for(design: Design, question: OpenQuestion | None) -> NextStep | None:
    if question is None or design.interim:
        return None
    if question.faults:
        advice = " ".join(dict.fromkeys(fault.advice for fault in question.faults))
        return NextStep(question, advice[0].lower() + advice[1:])
    if question.one_run:
        return NextStep(
            question, "train the arms several times, as with `shared: 5` in place of `shared: true`."
        )
    intervals, replicates = question.intervals, min(len(each.seed_means) for each in question.intervals)
    if replicates < 2:
        more = _more_seeds(design, question, ENOUGH_SEEDS)
        return NextStep(question, f"{more}, which shows how much seeds vary.", ENOUGH_SEEDS)
    if any(isinstance(each, Unanimous) for each in intervals):
        return NextStep(question, "more items, since no seed differs on these.")
    # Seeds that share a pretraining are added together with further pretrainings.
    total, fewer = (
        count and max(question.seeds, math.ceil(count * question.seeds / replicates))
        for count in (_replicates_needed(design, question, more_items) for more_items in (1, 4))
    )
    if max(each.item_share or 0 for each in intervals) > 0.5:
        text = "four times the items, which give most of the noise"
        if fewer is None:
            margin = "" if question.margin else ", and a `margin`, or a small effect can never be decided"
            return NextStep(question, f"many more items, which give most of the noise{margin}.")
        if fewer > question.seeds:
            return NextStep(question, f"{text}, and about {_more_seeds(design, question, fewer)}.")
        return NextStep(question, f"{text}.")
    if total is None:
        return NextStep(question, _other_than_seeds(design, question))
    total = max(total, question.seeds + 1)
    text = f"about {_more_seeds(design, question, total)}"
    if replicates < question.seeds:
        text += f", on {math.ceil(total * replicates / question.seeds)} pretrainings in all"
    return NextStep(question, f"{text}. {_how(design, question, total)}".strip(), total)


def _replicates_needed(design: Design, question: OpenQuestion, more_items: int) -> int | None:
    """The replicates that give an 80% chance of deciding all its intervals, if their estimates are right."""
    power, counts = 0.8 ** (1 / len(question.intervals)), []
    for interval in question.intervals:
        # A study that has no looks yet is advised to plan some, and the last gets about half of alpha.
        alpha = interval.look.last().level(question.alpha) if design.looks else question.alpha / 2
        if not interval.error:  # Every difference is the same, so a sign test decides.
            counts.append(math.ceil(math.log2(2 / alpha)))
            continue
        slack = max(interval.slack)
        goals = [Goal(max(abs(interval.estimate) - slack, 0), alpha=alpha, power=power)]
        if question.margin is not None:
            goals.append(Goal(abs(interval.estimate) + slack, question.margin, alpha, power))
        enough = [count for goal in goals if (count := seeds_needed(interval, goal, more_items))]
        if not enough:
            return None
        counts.append(min(enough))
    return max(counts)


def _more_seeds(design: Design, question: OpenQuestion, total: int) -> str:
    # Under `until`, seeds are added a look at a time.
    look = next((seeds for seeds in design.looks if seeds >= total and seeds > question.seeds), None)
    each, more = cost_per_seed(design, question.arms)[0], (look or total) - question.seeds
    cost = f" ({duration(each * more)} of training)" if each else ""
    planned = f", up to the planned look at {look}" if look else ""
    return f"{counted(more, 'more seed')} of {some(map(code, question.arms))}{cost}{planned}"


def _other_than_seeds(design: Design, question: OpenQuestion) -> str:
    if question.margin is None:
        return f"give {code(question.name)} a `margin`, or a small effect can never be decided."
    if any(question.eval in (info.name, OVERALL) and info.kind_class.scores_opening for info in design.evals):
        return "use a `likelihood` eval, which varies less between seeds. Seeds alone will not do."
    if any(info.name == question.eval and info.kind in ("loss", "likelihood") for info in design.evals):
        return "find a recipe that varies less between seeds, such as a lower `lr`. Seeds alone will not do."
    return (
        "use an eval that varies less between seeds, such as a loss, or lower `lr`. Seeds alone will not do."
    )


def _how(design: Design, question: OpenQuestion, total: int) -> str:
    """Adding seeds by hand, or moving the last look after seeing it, would spoil the error rate."""
    if not design.runs:
        return ""
    if design.search:
        return f"Set `search.confirm: {total}`, and list new seeds after the first. The search stays cached."
    # `until` adds seeds for primary questions alone.
    primary = "" if question.primary else f"Set `primary: true` on {code(question.name)}. "
    if not design.looks:
        return f"{primary}Use `until: {{max_seeds: {total}}}`, which allows for looking again."
    if total > design.looks[-1]:
        return f"That is past the last planned look, so plan a fresh study with other first seeds. {primary}"
    out_of_time = design.stopping and design.stopping.reason == "minutes"
    return f"{primary}Raise `until.minutes` to go on." if out_of_time else primary


def cost_per_seed(design: Design, arms: Collection[str] = ()) -> Cost:
    """What one more seed adds in these arms, or in all. A stage that runs once is already paid for."""
    arms = arms or [arm.name for arm in design.arms]
    once = stages_run_once(design)
    partial = design.unplanned_seeds(*arms)  # Only some arms paid for these seeds.
    runs = [run for run in design.runs if run.seed not in partial and run.arm in arms and run.training]
    own = {run.key: run.training for run in runs if run.training and (run.arm, run.stage) not in once}
    paying = len({run.seed for run in runs if run.key in own})

    def mean(costs: list[float | None]) -> float | None:
        return None if not costs or None in costs else sum(cost or 0 for cost in costs) / paying

    return mean([node.seconds for node in own.values()]), mean([node.flops for node in own.values()])
