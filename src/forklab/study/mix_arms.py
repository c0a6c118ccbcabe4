"""The arms, seeds and contrasts that `ablate` and `search` stand for."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any

from forklab.errors import suggest
from forklab.study.arms import BASE, Arm, expand_arms
from forklab.study.contrasts import parse_point
from forklab.study.document import Document, Place
from forklab.study.mixes import (
    ABLATION,
    BEST,
    CONFIRMATION,
    CONTROL,
    MOST_SOURCES,
    USUAL_SEEDS,
    Ablate,
    Search,
    SearchState,
    Shares,
    ablation_arm,
    hold_contrast,
)
from forklab.study.references import check_arm, check_measurements, during_stages, measured_stages
from forklab.study.schema import StudyFile
from forklab.study.stages import Phase
from forklab.wording import code, some

# The fit tells an effect from noise by runs that differ from the control only in the order of the data.
REPEATS = ("control-again-1", "control-again-2")
_CONFLICTS = {
    "ablate": ("checkpoints", "search", "arms", "control", "ladder"),
    "search": ("checkpoints", "arms", "control", "sweep", "until", "ladder"),
}


def with_mix_arms(file: StudyFile, document: Document) -> Document:
    """The study with the arms, seeds and contrasts of its `ablate` or `search` written out."""
    key, asked = ("ablate", file.ablate) if file.ablate else ("search", file.search)
    if asked is None:
        return document
    for other in (other for other in _CONFLICTS[key] if document.content.get(other)):
        problem = f"`{key}` makes its own arms and compares them with the written mix. Remove `{other}`"
        raise document.error(
            (other,), f"{problem}, or ask that in a second study, which can share the store."
        )
    controls = expand_arms(file, document)
    for arm, blame in controls:
        check_arm(arm, file, blame)
    control = controls[0][0]
    check_measurements(file.model_copy(update={"contrasts": {}}), [control], document)
    _need([asked.stage], file.stages, "stage", (key, "stage"), document)
    weights = _written_mix(control, asked.stage, key, document)
    if any(_written_mix(arm, asked.stage, key, document) != weights for arm, _ in controls):
        raise document.error(("sweep",), "it changes the mix that `ablate` starts from. Remove that factor.")
    _need(asked.add, file.data, "source", (key, "add"), document)
    for name in (name for name in asked.add if weights.get(name)):
        raise document.error(
            (key, "add"), f"'{name}' is in the mix of '{asked.stage}' already. Remove it here."
        )
    if isinstance(asked, Ablate):
        added = _ablation(file, asked, control, weights, document)
    else:
        added = _search(file, asked, control, document)
    for name in added["contrasts"].keys() & file.contrasts.keys():
        raise document.error(("contrasts", name), f"`{key}` adds a contrast of this name. Choose another.")
    added["contrasts"] |= document.content.get("contrasts", {})
    if "?" not in file.description:
        question = "What does each source of {} do?" if file.ablate else "Which mix is best for {}?"
        added["description"] = f"{question.format(code(asked.stage))} {file.description}".rstrip()
    lines = {(section,): document.lines[key,] for section in added if (key,) in document.lines}
    return replace(document, content=document.content | added, lines=lines | document.lines)


def _need(names: Iterable[str], known: Collection[str], what: str, place: Place, document: Document) -> None:
    for name in (name for name in names if name not in known):
        raise document.error(place, f"there is no {what} '{name}'. {suggest(name, known)}")


def _written_mix(arm: Arm, name: str, key: str, document: Document) -> dict[str, float]:
    stage, place = arm.recipe.stages[name], (key, "stage")
    if stage.skip or not (stage.trained and stage.mix()):
        raise document.error(place, f"forklab trains '{name}' on no mix of sources. Name another stage.")
    if len(stage.mix()) > 1:
        problem = f"'{name}' reads a sequence of mixes. Split it into stages with `carry: all`, and name one."
        raise document.error(place, problem)
    if getattr(stage, "epochs", None):
        problem = f"`{key}` needs one budget for all mixes, and an epoch's length depends on the sources."
        raise document.error(("stages", name, "epochs"), f"{problem} Give `tokens` or `steps`.")
    _need(stage.mix()[0].data, arm.recipe.data, "source", ("stages", name, "data"), document)
    return stage.mix()[0].data


def _stages_from(arm: Arm, first: str) -> list[str]:
    """A stage, and all that descend from it, in the study's order."""
    found = [first]
    for name in arm.recipe.stages:
        if name != first and not set(found).isdisjoint(arm.parents(name)):
            found.append(name)
    return found


def measured_from(file: StudyFile, arm: Arm, first: str, eval_name: str) -> list[str]:
    """The stages after which an eval can show the effect of the mix of `first`."""
    return [name for name in _stages_from(arm, first) if name in measured_stages(file, eval_name)]


def _ablation(
    file: StudyFile, ablate: Ablate, control: Arm, weights: dict[str, float], document: Document
) -> dict[str, Any]:
    used = {name: weight for name, weight in weights.items() if weight}
    total, mixes = sum(used.values()), dict[str, dict[str, float]]()
    for name in used if len(used) > 1 else ():
        mixes[ablation_arm(name, added=False)] = used | {name: 0}
    for name in ablate.add:
        share = ablate.add[name] if isinstance(ablate.add, dict) else 1 / (len(used) + 1)
        mixes[ablation_arm(name, added=True)] = (
            used | {name: total * share / (1 - share)} if share < 1 else dict.fromkeys(used, 0) | {name: 1}
        )
    if not mixes:
        problem = f"'{ablate.stage}' has one source, which cannot be left out. Name candidates under `add`."
        raise document.error(("ablate",), problem)
    contrasts = _ablation_contrasts(file, ablate, control, document)
    arms = {CONTROL: dict[str, Any]()} | {arm: {ablate.stage: {"data": mix}} for arm, mix in mixes.items()}
    seeds = {} if "seeds" in file.model_fields_set else {"seeds": list(range(USUAL_SEEDS))}
    return {"arms": arms, "contrasts": contrasts} | seeds


def _ablation_contrasts(file: StudyFile, ablate: Ablate, control: Arm, document: Document) -> dict[str, Any]:
    """One for the evals that are compared at the same stages, and one for each eval with its own margin."""
    margins = ablate.margin if isinstance(ablate.margin, dict) else {}
    _need(margins, file.evals, "eval", ("ablate", "margin"), document)
    groups, contrasts = _ablation_groups(file, ablate, control, document), dict[str, Any]()
    for name in margins:
        place = ("ablate", "margin", name)
        if not any(name in evals for evals in groups.values()):
            raise document.error(place, f"'{name}' runs nowhere that the arms are compared. Remove it here.")
        _check_margin(file, name, margins[name], place, document)

    def add(suffix: str, contrast: dict[str, Any]) -> None:
        if (name := f"{ABLATION}{suffix}"[:64]) in contrasts:
            raise document.error(("ablate",), f"two of its contrasts would be '{name}'. Rename an eval.")
        contrasts[name] = contrast

    has_primary = any(contrast.primary for contrast in file.contrasts.values())
    for number, (stages, evals) in enumerate(groups.items()):
        for name in (name for name in evals if name in margins):
            primary = number == 0 and not has_primary and file.evals[name].role != "cost"
            add(f"-{name}", _comparison(stages) | {"eval": name, "margin": margins[name], "primary": primary})
        if rest := [name for name in evals if name not in margins]:
            margin = None if isinstance(ablate.margin, dict) else ablate.margin
            add(f"-{stages[-1]}" if number else "", _comparison(stages) | {"eval": rest, "margin": margin})
    return contrasts


def _ablation_groups(
    file: StudyFile, ablate: Ablate, control: Arm, document: Document
) -> dict[tuple[str, ...], list[str]]:
    """The evals by the stages at which they are compared: first those asked for, and then the latest."""
    later = _stages_from(control, ablate.stage)
    asked = tuple(filter(None, (ablate.at, ablate.from_, ablate.to)))
    if asked:
        _check_stages(control, ablate.stage, asked, ("ablate", "at") if ablate.at else ("ablate",), document)
    groups: dict[tuple[str, ...], list[str]] = {asked: []} | {(stage,): [] for stage in reversed(later)}
    for name, spec in file.evals.items():
        stages = measured_from(file, control, ablate.stage, name)
        if ablate.at:
            stages = [stage for stage in stages if stage == parse_point(ablate.at).stage]
        runs_there = {parse_point(stage).stage for stage in asked} <= set(measured_stages(file, name))
        if asked and runs_there and spec.role != "cost" and not _measures_progress(name, asked[-1]):
            groups[asked].append(name)
        elif stages:
            groups[stages[-1],].append(name)
    if ablate.to and not groups[asked]:
        both = f"both '{ablate.from_}' and '{parse_point(ablate.to).stage}'"
        problem = f"no eval but a cost runs after {both}. Add those stages to an eval's `after`."
        raise document.error(("ablate",), problem)
    if not any(groups.values()):
        raise document.error(
            ("ablate",), f"no eval runs after {some(asked or later)}. Add one under `evals`."
        )
    return {stages: evals for stages, evals in groups.items() if evals}


def _check_margin(file: StudyFile, name: str, margin: float, place: Place, document: Document) -> None:
    if file.evals[name].is_rate(file.evals[name].metric) and margin >= 1:
        raise document.error(place, f"'{name}' is a rate, so give a fraction, such as 0.02 for 2 points.")


def _comparison(stages: tuple[str, ...]) -> dict[str, Any]:
    if len(stages) == 1:
        return {"kind": "difference", "at": stages[0]}
    return {"kind": "protection", "from": stages[0], "to": stages[1]}


def _measures_progress(eval_name: str, point: str) -> bool:
    return parse_point(point).eval_and_metric()[0] == eval_name


def _check_stages(
    control: Arm, first: str, stages: tuple[str, ...], place: Place, document: Document
) -> None:
    """The last of `stages` must depend on the mix of `first`, and an update's start must come before it."""
    end = parse_point(stages[-1]).stage
    _need([end], _stages_from(control, first), f"stage from '{first}' on called", place, document)
    before = [
        stage for stage in control.recipe.stages if stage != end and end in _stages_from(control, stage)
    ]
    _need(stages[:-1], [BASE, *before], f"stage before '{end}' called", (*place, "from"), document)


def judged_at(file: StudyFile, eval_name: str, stages: list[str], end: str) -> str:
    """Where a search scores an eval that runs after `stages`: as near to the goal's `end` as it can."""
    stage = parse_point(end).stage
    if stage in during_stages(file, eval_name) and not _measures_progress(eval_name, end):
        return end
    return stage if stage in stages else stages[-1]


def _search(file: StudyFile, search: Search, control: Arm, document: Document) -> dict[str, Any]:
    sources = start_of_search(search, control).sources
    if not 2 <= len(sources) <= MOST_SOURCES:
        problem = f"a search takes 2 to {MOST_SOURCES} sources, and '{search.stage}' has {len(sources)}."
        raise document.error(("search",), f"{problem} Change its `data`, or name candidates under `add`.")
    if control.recipe.stages[search.stage].shared:
        problem = "the best mix is confirmed on fresh runs of this stage. Remove `shared`."
        raise document.error(("stages", search.stage, "shared"), problem)
    goal = _goal_contrast(file, search, control, document)
    contrasts = {CONFIRMATION: goal}
    for name, margin in search.hold.items():
        place = ("search", "hold", name)
        stages = _judging_stages(file, search, control, name, place, document)
        _check_margin(file, name, margin, place, document)
        contrasts[hold_contrast(name)] = {
            "kind": "difference",
            "eval": name,
            "at": judged_at(file, name, stages, goal.get("at") or goal["to"]),
            "margin": margin or None,
        }
    count = 1 + (search.confirm or max(USUAL_SEEDS, len(file.seeds) - 1))
    seeds = [*file.seeds, *range(max(file.seeds) + 1, max(file.seeds) + count)][:count]
    # Equal shares stand in for the best mix, so that every source is checked before the search starts.
    arms = {CONTROL: {}, BEST: {search.stage: {"data": dict.fromkeys(sources, 1)}}}
    return {"arms": arms, "contrasts": contrasts, "seeds": seeds}


def _judging_stages(
    file: StudyFile, search: Search, control: Arm, name: str, place: Place, document: Document
) -> list[str]:
    """Checks that an eval can judge a mix, and returns the stages after which it does."""
    _need([name], file.evals, "eval", place, document)
    if file.evals[name].direction(file.evals[name].metric) is None:
        raise document.error(
            place, f"'{name}' does not say which way is better. Add `better` to evals.{name}."
        )
    if not (stages := measured_from(file, control, search.stage, name)):
        problem = f"'{name}' runs after no stage that depends on '{search.stage}'. Change evals.{name}.after."
        raise document.error(place, problem)
    return stages


def _goal_contrast(file: StudyFile, search: Search, control: Arm, document: Document) -> dict[str, Any]:
    goal, place = search.goal, ("search", "goal")
    judged = [_judging_stages(file, search, control, name, (*place, "eval"), document) for name in goal.eval]
    common = [stage for stage in judged[0] if all(stage in stages for stages in judged)]
    stages = tuple(filter(None, (goal.at, goal.from_, goal.to))) or ((common or judged[0])[-1],)
    _check_stages(control, search.stage, stages, place, document)
    if (end := parse_point(stages[-1])).progress and end.level is None:
        raise document.error(place, "`auto` moves with every mix that is tried. Give the level as a number.")
    kinds = {}
    for name in goal.eval:
        spec = file.evals[name]
        for stage in {*stages[:-1], end.stage} - set(measured_stages(file, name)):
            raise document.error(
                place, f"'{name}' does not run after '{stage}'. Add it to evals.{name}.after."
            )
        if spec.role == "cost" and len(goal.eval) > 1:
            raise document.error(
                (*place, "eval"), f"'{name}' is a cost. Move it to `hold`, or drop its `role`."
            )
        kinds[spec.is_rate(spec.metric) or spec.metric, spec.score_range(), spec.direction(spec.metric)] = (
            name
        )
    if len(kinds) > 1:
        problem = (
            f"{some(kinds.values())} differ in their scale or in which way is better, so they have no mean."
        )
        raise document.error(
            (*place, "eval"), f"{problem} Keep one kind here, and move the others to `hold`."
        )
    evals = goal.weights() if len(goal.eval) > 1 else list(goal.eval)
    return _comparison(stages) | {"eval": evals, "margin": goal.margin, "primary": True}


def start_of_search(search: Search, control: Arm) -> SearchState:
    mix = control.recipe.stages[search.stage].mix()[0]
    sources = tuple(dict.fromkeys([*mix.data, *search.add]))
    return SearchState(sources, tuple(mix.weights.get(name, 0.0) for name in sources))


def trial_name(number: int) -> str:
    return f"mix-{number + 1:02}"


def mix_arm(control: Arm, name: str, stage: str, weights: dict[str, float], reshuffle: int = 0) -> Arm:
    """The control with another mix in one stage, and with that stage's data in another order."""
    written = control.recipe.stages[stage]
    changed = written.model_copy(
        update={"data": (Phase(data=weights),), "reshuffle": written.reshuffle + reshuffle}
    )
    recipe = control.recipe.model_copy(update={"stages": control.recipe.stages | {stage: changed}})
    return replace(control, name=name, family=name, control=control.name, recipe=recipe)


def search_arms(
    file: StudyFile, control: Arm, state: SearchState, outline: bool
) -> tuple[tuple[Arm, ...], dict[str, int]]:
    """The arms so far, and how many seeds each has. An outline has equal shares for the mixes to come.

    All mixes are tried with the first seed, so they share the earlier stages and the batches of later ones.
    Each has its own order in the searched stage, or the fit would take one lucky draw of rows for an effect.
    """
    assert file.search
    stage, to_come = file.search.stage, outline and not state.ended

    def arm(name: str, shares: Shares, reshuffle: int) -> Arm:
        return mix_arm(control, name, stage, dict(zip(state.sources, shares, strict=True)), reshuffle)

    mixes, equal = [mix for mixes in state.rounds for mix in mixes], (1.0,) * len(state.sources)
    if to_come:
        mixes += [equal] * (file.search.runs - len(mixes))
    named = dict.fromkeys(REPEATS, state.control) | {trial_name(at): mix for at, mix in enumerate(mixes)}
    arms = [control, *(arm(*entry, order) for order, entry in enumerate(named.items(), start=1))]
    counts = {each.name: 1 for each in arms}
    if to_come or state.best not in (None, state.control):
        arms.append(arm(BEST, state.best or equal, len(arms) if to_come else 0))
        counts |= dict.fromkeys((CONTROL, BEST), len(file.seeds))
    return tuple(arms), counts
