"""Checking that every name in a study refers to something."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from forklab.errors import suggest
from forklab.kinds import SOURCES
from forklab.study.arms import BASE, Arm
from forklab.study.base import NewTokenizer
from forklab.study.checkpoints import TRAIN
from forklab.study.contrasts import LOGGED, ContrastSettings, StagePoint, parse_point
from forklab.study.document import Blame, Document, Place
from forklab.study.evals import EvalSettings
from forklab.study.keying import Mark, marked
from forklab.study.schema import Recipe, StudyFile
from forklab.study.stages import BaseStage
from forklab.study.training import SCHEDULE_SHAPE
from forklab.wording import some

PARENT = "parent"
_RESERVED = {"stages": (BASE, PARENT, "data"), "evals": ("overall",), "data": ("data",)}


def check_names(study: StudyFile, document: Document) -> None:
    for section, reserved in _RESERVED.items():
        for name in set(reserved) & set(getattr(study, section)):
            raise document.error((section, name), f"the name '{name}' is reserved. Choose another.")


def check_arm(arm: Arm, study: StudyFile, blame: Blame) -> None:
    recipe, earlier, foreign = arm.recipe, [BASE], set[str]()
    if isinstance(recipe.base.tokenizer, NewTokenizer):
        _need(recipe.base.tokenizer.data, study.data, "source", (BASE, "tokenizer", "data"), blame)
    if isinstance(models := recipe.base.model, tuple) and len(models) < (seeds := len(study.all_seeds())):
        wanted, fix = ("may go on to", "lower `until.max_seeds`") if study.until else ("has", "fewer seeds")
        raise blame(
            (BASE,),
            f"it lists {len(models)} models, one for each seed, and the study {wanted} {seeds} seeds. "
            f"List more models, or {fix}.",
        )
    for name, stage in recipe.stages.items():
        _need(stage.sources(), recipe.data, "source", ("stages", name, "data"), blame)
        _check_source_kinds(stage, recipe, ("stages", name, "data"), blame)
        parent = arm.parent(name)
        _need(stage.named_stages(), earlier, "earlier stage", ("stages", name), blame)
        _need([parent], earlier, "earlier stage", ("stages", name, "from"), blame)
        for read in arm.parents(name) if stage.shared else ():
            if read != BASE and not recipe.stages[read].shared:
                problem = f"it follows '{read}', which is not shared. Share that too."
                raise blame(("stages", name, "shared"), problem)
            if read != BASE and stage.shared % (runs := int(recipe.stages[read].shared)):
                problem = f"it follows '{read}', which has {runs} runs. Give {runs}, or a multiple of that."
                raise blame(("stages", name, "shared"), problem)
            if recipe.base.per_seed:
                problem = "each seed has its own base, so no stage can run once for all. Remove `shared`."
                raise blame(("stages", name, "shared"), problem)
        for read in (read for read in stage.named_stages() if read in foreign and not stage.skip):
            raise blame(
                ("stages", name), f"'{read}' has its own tokenizer, so its weights cannot be mixed in."
            )
        if stage.at_step and (parent == BASE or recipe.stages[parent].skip):
            problem = f"'{parent}' has no steps. For a Hub model, set base.revision."
            raise blame(("stages", name, "at_step"), problem)
        if (stage.own_tokenizer and not stage.skip) or parent in foreign:
            foreign.add(name)
        if parent in foreign and stage.trained and not stage.skip:
            problem = "a published checkpoint has its own tokenizer. To train it, make it a base."
            raise blame(("stages", name), problem)
        earlier.append(name)
    for name, spec in study.evals.items():
        _check_source_kinds(spec, recipe, ("evals", name, "data"), blame)
    fixed = {name for spec in study.evals.values() if not spec.follows_arms for name in spec.sources()}
    for name in fixed & set(study.data):
        if recipe.data[name] != study.data[name]:
            problem = "an eval reads this source, so it must be the same in all arms. Add a copy."
            raise blame(("data", name), problem)
    for name, source in recipe.data.items():
        if labelled := source.filter and source.filter.labelled:
            _need([labelled], study.data, "source", ("data", name, "filter", "labelled"), blame)
            if study.data[labelled].filter or recipe.data[labelled] != study.data[labelled]:
                problem = "a filter is fitted on it, so it must be unfiltered and the same in all arms."
                raise blame(("data", labelled), f"{problem} Add a copy.")


def check_inherited(arms: list[Arm], document: Document) -> None:
    """Arms that differ in `carry` must not also differ in a setting that the file never mentions there."""
    heirs = {(name, *sorted(keys)): arm for arm in arms for name, keys in arm.inherited.items() if keys}
    for (name, *keys), heir in heirs.items():
        theirs = heir.recipe.stages[name]
        free = {*SCHEDULE_SHAPE, *marked(theirs, Mark.UNKEYED)}
        for arm in arms:
            stage = arm.recipe.stages[name]
            left_out = type(stage).model_fields.keys() - stage.model_fields_set - free
            missing = [f"`{k}`" for k in keys if k in left_out and getattr(stage, k) != getattr(theirs, k)]
            if missing and not stage.skip and "schedule" not in stage.carried():
                raise document.error(
                    ("stages", name),
                    f"{heir.name} takes settings from '{heir.trained_parent(name)}' with the schedule, "
                    f"where {arm.name} would use the default. Give {', '.join(missing)} here.",
                )


def check_measurements(study: StudyFile, arms: list[Arm], document: Document) -> None:
    blame, stages = document.error, [BASE, *study.stages]
    for name, spec in study.evals.items():
        _need(spec.sources(), study.data, "source", ("evals", name, "data"), blame)
        _need(spec.after, stages, "stage", ("evals", name, "after"), blame)
        _need(spec.every, study.stages, "stage", ("evals", name, "every"), blame)
        _need(spec.references(), [*stages, PARENT], "stage", ("evals", name), blame)
    for name, contrast in study.contrasts.items():
        place = ("contrasts", name)
        _need(contrast.eval, study.evals, "eval", (*place, "eval"), blame)
        _check_minus(study, contrast, (*place, "minus"), blame)
        _check_weights(study, contrast, (*place, "eval"), blame)
        points = [parse_point(stage) for stage in contrast.stages()]
        for point in (point for point in points if "@" in point.stage):
            forms = "dpo@20, dpo@last3, dpo@kl=0.2 or dpo@train/margin=auto"
            raise blame(place, f"'{point.stage}' is no point within a stage. Write it like {forms}.")
        _need((point.stage for point in points), stages, "stage", place, blame)
        families = dict.fromkeys(arm.family for arm in arms)
        # A slope runs along a sweep, so it cannot take one point of it.
        swept = [] if contrast.factors() or contrast.tune else [arm.name for arm in arms if arm.factors]
        _need(contrast.arms(), [*families, *swept], "arm", place, blame)
        _need(contrast.factors(), arms[0].factors, "swept factor", (*place, "over"), blame)
        for eval_name in contrast.evals():
            spec = study.evals[eval_name]
            if contrast.metric and not spec.has_metric(contrast.metric):
                problem = f"'{eval_name}' has no such metric. Its main one is '{spec.metric}'."
                raise blame((*place, "metric"), problem)
            if spec.is_rate(contrast.metric or spec.metric) and (found := contrast.problem_with_rates()):
                raise blame((*place, found[0]), found[1])
            for stage in {point.stage for point in points} - set(measured_stages(study, eval_name)):
                problem = f"'{eval_name}' does not run after '{stage}'. Add it to evals.{eval_name}.after."
                raise blame(place, problem)
        for point in (point for point in points if point != StagePoint(point.stage)):
            _check_point(study, contrast, point, place, blame)
        _check_tuning(study, contrast, arms, (*place, "tune"), blame)


def _check_minus(study: StudyFile, contrast: ContrastSettings, place: Place, blame: Blame) -> None:
    if not contrast.minus:
        return
    _need([contrast.minus], study.evals, "eval", place, blame)
    first, second = (contrast.metric or study.evals[name].metric for name in contrast.evals())
    if first != second:
        problem = f"'{second}' cannot be subtracted from '{first}'. Name two evals with the same metric."
        raise blame(place, problem)
    if len({study.evals[name].score_range() for name in contrast.evals()}) > 1:
        raise blame(place, "the two evals score on different scales. Give them the same `scale`.")


def _check_weights(study: StudyFile, contrast: ContrastSettings, place: Place, blame: Blame) -> None:
    """Weights ask for an `overall`, which only benchmarks on one scale and with one direction have."""
    scales, directions = {}, {}
    for name in contrast.weights():
        spec = study.evals[name]
        metric = contrast.metric or spec.metric
        if spec.role == "cost":
            raise blame((*place, name), "a cost stays out of `overall`, so it has no weight. Remove it here.")
        scales[spec.is_rate(metric) or metric, spec.score_range()] = name
        directions[spec.direction(metric)] = name
    fix = "so they have no mean to weigh. Give each its own contrast."
    if len(scales) > 1:
        raise blame(place, f"{some(scales.values())} are on different scales, {fix}")
    if {"higher", "lower"} <= directions.keys():
        opposed = f"higher is better on {directions['higher']} and lower on {directions['lower']}"
        raise blame(place, f"{opposed}, {fix}")


def _check_tuning(
    study: StudyFile, contrast: ContrastSettings, arms: Sequence[Arm], place: Place, blame: Blame
) -> None:
    if not (tune := contrast.tune):
        return
    _need([tune.over], arms[0].factors, "swept factor", (*place, "over"), blame)
    if tune.over in contrast.factors():
        raise blame((*place, "over"), f"the slope runs along '{tune.over}'. Tune another factor.")
    first = (study.looks() or [len(study.seeds)])[0]
    if first < tune.seeds + 2:
        problem = f"{tune.seeds} of the {first} seeds choose the level, which leaves too few to compare."
        raise blame((*place, "seeds"), f"{problem} List at least {tune.seeds + 2} under `seeds`.")
    for name, stage in (each for arm in arms for each in arm.recipe.stages.items()):
        if 1 < stage.shared < tune.seeds + 2:
            problem = f"choosing the level leaves too few of the {stage.shared} runs of '{name}' to compare."
            raise blame((*place, "seeds"), f"{problem} Give that stage `shared: {tune.seeds + 2}` or more.")
    _need([tune.by] if tune.by else [], study.evals, "eval", (*place, "by"), blame)
    for name in [tune.by] if tune.by else contrast.evals():
        spec = study.evals[name]
        if spec.direction(spec.metric if tune.by else contrast.metric or spec.metric) is None:
            raise blame(place, f"'{name}' does not say which way is better. Add `better` to evals.{name}.")
    end = parse_point(contrast.stages()[-1])
    if tune.by and end.stage not in measured_stages(study, tune.by):
        raise blame(place, f"'{tune.by}' does not run after '{end.stage}'. Add it to evals.{tune.by}.after.")
    if tune.by and end != StagePoint(end.stage) and end.stage not in during_stages(study, tune.by):
        raise blame(place, f"'{tune.by}' does not run during '{end.stage}'. Add it to evals.{tune.by}.every.")


def check_steps(study: StudyFile, arm: Arm, steps: Mapping[str, int | None], blame: Blame) -> None:
    """Whether the arm has the checkpoints that contrasts name. Only a plan knows each stage's `steps`."""
    for name, contrast in study.contrasts.items():
        if contrast.arm and not {arm.name, arm.family} & set(contrast.arms()):
            continue
        for point in (parse_point(stage) for stage in contrast.stages() if "@" in stage):
            place, stage = ("contrasts", name), arm.recipe.stages[point.stage]
            if stage.own_snapshots and not stage.skip:
                continue
            if stage.skip or not (length := steps[point.stage]):
                raise blame(place, f"{arm.name} skips '{point.stage}'. Name the other arms under `arm`.")
            logs = [log for log in (stage.progress_log, "loss") if log and stage.trained]
            if point.logged:
                known = [LOGGED + log for log in logs]
                _need([point.progress], known, f"measure of progress in {point.stage} called", place, blame)
            for eval_name in contrast.evals():
                every = study.evals[eval_name].every[point.stage]
                measured = [*range(0, length, every), length]
                if point.step not in (None, *measured) or (point.last or 0) >= len(measured):
                    raise blame(
                        place,
                        f"in {arm.name}, '{eval_name}' runs every {every} of the {length} steps of "
                        f"'{point.stage}', so it has no {_checkpoints(point)}. Change one or the other.",
                    )


def _checkpoints(point: StagePoint) -> str:
    return f"last {point.last} checkpoints" if point.last else f"checkpoint at step {point.step}"


def _check_point(
    study: StudyFile, contrast: ContrastSettings, point: StagePoint, place: Place, blame: Blame
) -> None:
    _need([point.stage], study.stages, "stage with steps called", place, blame)
    if study.checkpoints and point.stage == TRAIN and not study.checkpoints.has("step"):
        raise blame(place, f"`checkpoints` has no {{step}}, so there is no point within '{TRAIN}'. Add it.")
    needed = list(contrast.evals())
    if point.progress and not point.logged:
        name, metric = point.eval_and_metric()
        if name not in study.evals:
            logs = f"For the training log, write {LOGGED}{name}."
            raise blame(place, f"there is no eval '{name}'. {logs} {suggest(name, study.evals)}")
        spec = study.evals[name]
        if metric and not spec.has_metric(metric):
            raise blame(place, f"'{name}' has no metric '{metric}'. Its main one is '{spec.metric}'.")
        if name in needed and (metric or spec.metric) == (contrast.metric or spec.metric):
            raise blame(
                place, f"arms that are matched on '{name}' cannot differ in it. Match on another eval."
            )
        if spec.is_rate(metric or spec.metric) and not 0 <= (point.level or 0) <= 1:
            raise blame(place, f"'{point.progress}' is a rate. Give its level as a fraction, such as 0.5.")
        needed.append(name)
    for name in (name for name in needed if point.stage not in during_stages(study, name)):
        raise blame(place, f"'{name}' does not run during '{point.stage}'. Add it to evals.{name}.every.")


def measured_stages(study: StudyFile, eval_name: str) -> tuple[str, ...]:
    spec = study.evals[eval_name]
    return tuple(dict.fromkeys([*spec.after, *spec.every])) or tuple(study.stages) or (BASE,)


def during_stages(study: StudyFile, eval_name: str) -> dict[str, int]:
    """The stages during which an eval runs, and every how many steps. It runs on all of `checkpoints`."""
    saved = study.checkpoints and study.checkpoints.has("step") and TRAIN in measured_stages(study, eval_name)
    return ({TRAIN: 1} if saved else {}) | study.evals[eval_name].every


def _check_source_kinds(spec: BaseStage | EvalSettings, recipe: Recipe, place: Place, blame: Blame) -> None:
    for name in (name for name in spec.sources() if name in recipe.data):
        source, needed = recipe.data[name], spec.source_kind
        if needed and not isinstance(source, SOURCES.load(needed)):
            raise blame(place, f"'{name}' is not a {needed}. Name a source that has the key '{needed}'.")
        if source.tokenized and not (isinstance(spec, BaseStage) and spec.pretrains and spec.trained):
            problem = (
                f"'{name}' holds token ids, which only pretraining reads. Give '{spec.kind}' rows of text."
            )
            raise blame(place, problem)
        if not needed and not source.has_rows:
            raise blame(place, f"'{name}' has no rows for '{spec.kind}' to read. Use {source.read_by}.")


def _need(names: Iterable[str], known: Collection[str], what: str, place: Place, blame: Blame) -> None:
    for name in names:
        if name not in known:
            raise blame(place, f"there is no {what} '{name}'. {suggest(name, known)}")
