"""What a reader meets first, the same on the page, in the terminal and in a notebook."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from forklab.report.answer import answer, openings
from forklab.report.claims import cost_sentence
from forklab.report.decision import stopping_statements
from forklab.report.names import describe_arm
from forklab.stats.alarms.alarm import Alarm
from forklab.stats.comparisons import costs_of, primary_contrasts
from forklab.stats.contrasts.ranking import RankedArm
from forklab.stats.contrasts.sentences import Statement, measure_words, sentence, when
from forklab.stats.fates import PARTS
from forklab.stats.lineage import path_to
from forklab.stats.records import OVERALL, ArmInfo, Design, EvalInfo
from forklab.stats.results import Results
from forklab.stats.verdicts import UNFINISHED, ContrastResult
from forklab.study.contrasts import parse_point
from forklab.wording import code, counted, some

MOST_DOUBTS = 3  # Any others are named, and not spelled out.
_MILD_ALARMS = ("repeated_data", "lost_rows", "low_dose")  # Other alarms get the room first.
# For alarms that are only named, and whose kind says too little.
_ALARM_NAMES = {"overlap": "eval items found in training data", "cut_generation": "replies cut short"}
_MOST_ARMS, _MOST_MEASURES = 4, 2
Term = tuple[str, str]  # A heading, and its text.


@dataclass(frozen=True)
class ShownDoubt:
    kind: str  # `withheld`, `provisional`, `interim`, or the kind of an alarm.
    text: str
    advice: str = ""


@dataclass(frozen=True)
class FirstScreen:
    title: str
    facts: Sequence[str]
    leading: Sequence[Statement]  # The answer, and perhaps a second statement that stands under it.
    statements: Sequence[Statement] = ()  # The rows of the table that follows.
    alarms: Sequence[Alarm] = ()
    question: str = ""
    terms: Sequence[Term] = ()  # What the measure and the arms are.
    arms_in_brief: str = ""  # For the terminal, which has no room for a term for each arm.
    notes: Sequence[str] = ()  # These follow the answer's scope.
    cost: str = ""  # The clearest cost of the answer, if it has one.
    next_step: str = ""
    interim: Sequence[Statement] = ()

    def scope(self) -> str:
        return " ".join(filter(None, [self.leading[0].scope, *self.notes]))

    def doubts(self) -> list[ShownDoubt]:
        """The gravest first: a run that is unfinished or failed, then withheld and provisional verdicts."""
        doubts = [ShownDoubt("interim", statement.in_full()) for statement in self.interim]
        alarms = [
            ShownDoubt(alarm.kind, alarm.finding, alarm.advice) for alarm in self.alarms if alarm.primary
        ]
        doubts += [alarm for alarm in alarms if alarm.kind == "failed_node"]
        if withheld := [reason for statement in self.leading for reason in statement.withheld]:
            doubts.append(ShownDoubt("withheld", sentence(f"{some(withheld, 2, '; ')}.")))
        caveats = [caveat for statement in self.leading for caveat in statement.caveats]
        if caveats := [caveat for caveat in caveats if not (self.interim and caveat == UNFINISHED)]:
            doubts.append(ShownDoubt("provisional", sentence(f"{some(caveats, 3, '; ')}.")))
        rest = (alarm for alarm in alarms if alarm.kind != "failed_node")
        return doubts + sorted(rest, key=lambda alarm: alarm.kind in _MILD_ALARMS)

    def unshown(self) -> str:
        """Names the doubts that there is no room for, and counts the alarms that are not among the doubts."""
        parts = []
        if more := [doubt.kind for doubt in self.doubts()[MOST_DOUBTS:]]:
            parts.append(f"{counted(len(more), 'more doubt')} ({some(map(spaced, more), 5)})")
        others = [alarm.kind for alarm in self.alarms if not alarm.primary]
        if any(doubt.kind == "provisional" for doubt in self.doubts()):  # That doubt counts the seeds.
            others = [kind for kind in others if kind != "few_seeds"]
        if others:
            names = (_ALARM_NAMES.get(kind, spaced(kind)) for kind in others)
            parts.append(f"{counted(len(others), 'other alarm')} ({some(names, 3)})")
        return " and ".join(parts)


def spaced(kind: str) -> str:
    return kind.replace("_", " ")


def first_screen(results: Results) -> FirstScreen:
    design, told = results.design, answer(results)
    leading = openings(results)[:2] or told[:1]
    stopping = stopping_statements(results)
    arms = {arm.name for each in (design, *(size.design for size in results.smaller)) for arm in each.arms}
    sizes = [(len(arms), "arm"), (len(results.scores.seeds), "seed"), (len(design.evals), "eval")]
    if design.search:
        sizes.insert(0, (sum(trial.round is not None for trial in design.search.trials), "search run"))
    # A leading statement has a row as well if that gives details which the first screen leaves out.
    rows = [each for each in told if each.text != results.next_step and (each.details or each not in leading)]
    return FirstScreen(
        title=design.name,
        facts=[counted(*size) for size in sizes],
        leading=leading,
        statements=rows,
        alarms=results.alarms,
        question=_question(results),
        terms=[*_measures(results), *_training(design), *_arms(design.arms)],
        arms_in_brief=_in_brief(design.arms),
        notes=[] if design.interim else [each.text for each in stopping],
        cost=_worst_cost(results),
        next_step=results.next_step,
        interim=stopping if design.interim else (),
    )


def _worst_cost(results: Results) -> str:
    rows = (row for row in results.contrasts if row.primary and results.design.contrasts[row.name].has_costs)
    worse = [cost for row in rows for cost in costs_of(results.unplanned, row) if cost.outcome == "worse"]
    if not worse:
        return ""
    more = f" The report has {counted(len(worse) - 1, 'more such cost')}." if len(worse) > 1 else ""
    return cost_sentence(min(worse, key=lambda cost: cost.p or 0)) + more


def _primary_rows(results: Results) -> list[ContrastResult | RankedArm]:
    rows: list[ContrastResult | RankedArm] = [*results.contrasts, *results.rankings]
    return [row for row in rows if row.primary]


def _question(results: Results) -> str:
    """The study's description, after the primary contrast's question if it asks none of its own."""
    design = results.design
    if "?" in design.description or not design.contrasts:
        return design.description
    contrast = design.contrasts[primary_contrasts(design)[0]]
    measures = {(row.eval, row.metric) for row in _primary_rows(results)}
    names = [measure_words(*measure, design.label_of(*measure)) for measure in sorted(measures)]
    what = names[0] if len(names) == 1 else "each measure"
    stages = contrast.stages()
    if contrast.drops_arms:
        question = f"Which arm is best in {what} {when(stages)}?"
    elif len(stages) == 2:
        question = f"How does {what} change {when(stages)} in each arm?"
    else:
        question = f"How do the arms compare in {what} {when(stages)}?"
    return f"{question} {design.description}".rstrip()


def _asked(design: Design) -> list[EvalInfo]:
    """The benchmarks of the primary question, or all of them if there is no question."""
    names = {name for asked in primary_contrasts(design) for name in design.contrasts[asked].evals()}
    infos = [info for info in design.evals if info.name in names or not design.contrasts]
    return [info for info in infos if info.role == "benchmark"] or infos


def _measures(results: Results) -> Iterator[Term]:
    design = results.design
    infos, contrasts = _asked(design), [design.contrasts[name] for name in primary_contrasts(design)]
    texts = []
    for info in infos[:_MOST_MEASURES]:
        metrics = [each.metric or info.metric for each in contrasts if info.name in each.evals()]
        default = PARTS[info.kind].values() if info.kind in PARTS else [info.metric]
        for metric in list(dict.fromkeys(metrics or list(default)[-1:]))[:_MOST_MEASURES]:
            texts.append(_define(design, info, metric))
    if len(infos) > _MOST_MEASURES:
        texts[1:] = [f"The others are {some((code(info.name) for info in infos[1:]), 4)}."]
    if any(row.eval == OVERALL for row in _primary_rows(results)):
        texts.insert(0, f"The overall score is a mean over {len(infos)} evals.")
    if texts:
        yield "Measure", " ".join(texts)


def _define(design: Design, info: EvalInfo, metric: str) -> str:
    """Imported scores, and the records of older releases, have no definition and are only named."""
    label = design.label_of(info.name, metric)
    name = f"{sentence(label)} ({code(info.name)})" if label else code(info.name)
    if metric != info.metric:
        name = f"{code(metric)} of {name}"
    if metric in info.definitions:
        meaning = info.definitions[metric]
    elif len(parts := metric.split(" - ")) == 2 and set(parts) <= info.definitions.keys():
        meaning = ", less ".join(info.definitions[part] for part in parts)
    elif info.kind in ("imported", "unknown"):
        meaning = f"{'a score' if metric == 'value' else code(metric)} from the imported table"
    else:
        meaning = f"measured by a {code(info.kind)} eval"
        meaning += f" on {some(map(code, info.sources))}" if info.sources else ""
    better = f"; {way} is better" if (way := info.better.get(metric)) else ""
    return f"{name} is {meaning}{better}."


def _training(design: Design) -> Iterator[Term]:
    arm = next((arm for arm in design.arms if arm.control is None), design.arms[0]) if design.arms else None
    if not (arm and arm.stages and design.runs):
        return
    asked = [design.contrasts[name].stages()[-1] for name in primary_contrasts(design)]
    names = {stage.name for stage in arm.stages}
    last = next((end for at in asked if (end := parse_point(at).stage) in names), arm.stages[-1].name)
    path = " → ".join(code(stage.name) for stage in path_to(arm, last) if not stage.skipped)
    yield "Training", " → ".join(filter(None, [arm.base, path]))


def _families(arms: Sequence[ArmInfo]) -> list[tuple[ArmInfo, bool]]:
    """The first arm of each family of a sweep, and whether it is a control. Controls come first."""
    controls, first = {arm.control for arm in arms}, dict[str, ArmInfo]()
    for arm in arms:
        first.setdefault(arm.family, arm)
    return sorted(((arm, arm.name in controls) for arm in first.values()), key=lambda pair: not pair[1])


def _arms(arms: Sequence[ArmInfo]) -> Iterator[Term]:
    """A sweep's arms are told once for each family, with the levels after them."""
    families = _families(arms)
    if len(families) > _MOST_ARMS or not any(arm.label or arm.differences for arm in arms):
        yield "Arms", _in_brief(arms)
    else:
        for arm, is_control in families:
            changes = _controls_settings(arm, arms) if is_control else describe_arm(arm)
            parts = [code(arm.family), arm.label, changes and f"in {changes}"]
            yield "Control" if is_control else "Arm", " · ".join(filter(None, parts))
    levels: dict[str, list[str]] = {}
    for arm in arms:
        for factor, level in arm.factors.items():
            levels.setdefault(factor, []).append(level)
    if levels:
        yield "Sweep", "; ".join(f"{code(factor)} takes {some(each, 6)}" for factor, each in levels.items())


def _in_brief(arms: Sequence[ArmInfo]) -> str:
    names, families = [], _families(arms)
    for arm, is_control in families:
        change = describe_arm(arm) if len(arm.differences) == 1 or len(families) <= _MOST_ARMS else ""
        words = ", ".join(filter(None, ["the control" if is_control else "", arm.label or change]))
        names.append(f"{code(arm.family)} ({words})" if words else code(arm.family))
    return f"{some(names, 6)}."


def _controls_settings(control: ArmInfo, arms: Sequence[ArmInfo]) -> str:
    """Its data, in the stages where other arms have other data, since they give only what changed."""
    differences = (found for arm in arms if arm.control == control.name for found in arm.differences)
    data = {found.place: found.control for found in differences if found.setting == "data"}
    return "; ".join(f"{code(place)}: {mix}" for place, mix in data.items())
