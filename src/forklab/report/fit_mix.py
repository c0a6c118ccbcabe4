"""`forklab fit-mix`: the fit of mixes and its report, for runs made elsewhere."""

import json
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd
from pydantic import TypeAdapter, ValidationError

from forklab.data.readers.tables import write_csv
from forklab.data.rows import column_key
from forklab.errors import InputError, suggest
from forklab.report.files import plain, write_file
from forklab.report.first_screen import FirstScreen
from forklab.report.importers.mixes import RunTable, TableInput, read_mixes, read_scores, run_key
from forklab.report.importers.names import usual_direction
from forklab.report.output import FORMAT, make_folder, write_figures_and_tables
from forklab.report.page import Page, fill_frame
from forklab.report.sections.mixture import mixture_lead, mixture_sections, mixture_statements
from forklab.stats.alarms.alarm import Alarm
from forklab.stats.contrasts.sentences import Statement
from forklab.stats.mixture.findings import MixFindings, Mixture, conclude, varied
from forklab.stats.mixture.fit import FEWEST_MIXES, GOAL, MixFit, count_mixes, fit_mixture, normalised
from forklab.stats.mixture.fit import predict as predict_runs
from forklab.stats.mixture.response import usual_range
from forklab.store.outputs import MIX_RECORDS, PREDICTIONS, check_folder, publish_folder
from forklab.wording import code, counted, number, some

MOST_RUNS, MOST_SOURCES, MOST_EVALS = 20_000, 256, 1000
_COLUMNS = ("id", "target", "predicted", "low", "high")
_FOOTER = (
    f"Every number here is computed from {MIX_RECORDS}, beside this page; “forklab report” rebuilds it. "
    "Figures are also in figures/ (SVG, PDF), and tables in tables/ (CSV, Markdown, LaTeX)."
)


@dataclass(frozen=True)
class MixRecords:
    """The tables as they were read and joined. A report is rebuilt from these alone."""

    name: str
    sources: list[str]
    evals: list[str]
    runs: list[str]
    shares: list[list[float]]
    scores: list[list[float | None]]
    goal: list[float]
    better: Literal["lower", "higher"]
    asked: dict[str, list[float]]  # the mixes to predict
    notes: list[str]


@dataclass(frozen=True)
class MixResults:
    mixture: Mixture
    alarms: tuple[Alarm, ...]
    statements: tuple[Statement, ...] = field(repr=False)
    predictions: pd.DataFrame = field(repr=False, compare=False)
    findings: MixFindings = field(repr=False, compare=False)
    first_screen: FirstScreen = field(repr=False, compare=False)


def fit_mix(
    mixes: TableInput,
    scores: TableInput,
    *,
    better: str,
    out: Path | str | None = None,
    goal: Mapping[str, float] | Sequence[str] = (),
    predict: TableInput | None = None,
) -> MixResults:
    """Fits each column of `scores` as a function of the shares in `mixes`, and finds the best mix.

    The tables are files or data frames, and are joined on their first column. The goal is the weighted mean
    of the columns in `goal`, or else the mean of all. `predict` is a table of mixes whose scores are
    wanted. With `out`, also writes the report and the rest of an output folder.
    """
    if better not in ("lower", "higher"):
        raise InputError(
            f"--better must be lower (as for a loss) or higher (as for an accuracy), not '{better}'."
        )
    names = [goal] if isinstance(goal, str) else goal
    weights = [(name, goal[name] if isinstance(goal, Mapping) else 1.0) for name in names]
    shares = read_mixes(mixes, "the data frame of mixes")
    measured = read_scores(scores, "the data frame of scores", [name for name, _ in weights])
    records = _joined(shares, measured, weights, "lower" if better == "lower" else "higher")
    if predict is not None:
        asked = read_mixes(predict, "the data frame to predict", records.sources)
        by_id = dict(zip(asked.ids, asked.values.tolist(), strict=True))
        records = replace(records, asked=by_id, notes=[*records.notes, *asked.notes])
    return _fit(records, None if out is None else Path(out))


def rebuild_mix_report(folder: Path) -> MixResults:
    try:
        records = TypeAdapter(MixRecords).validate_json((folder / MIX_RECORDS).read_bytes())
    except ValidationError:
        raise InputError(f"{folder / MIX_RECORDS} is damaged. Run `forklab fit-mix` again.") from None
    return _fit(records, folder)


def _goal_weights(weights: Sequence[tuple[str, float]], table: RunTable) -> np.ndarray:
    keys, goal = list(map(column_key, table.columns)), dict[int, float]()
    for name, weight in weights:
        if column_key(name) not in keys:
            raise InputError(
                f"--goal: {table.name} has no score '{name}'. {suggest(name, table.columns[:30])}"
            )
        if not (isinstance(weight, int | float | np.number) and math.isfinite(weight)):
            raise InputError(f"--goal: the weight of '{name}' must be a number, such as 2.")
        if (at := keys.index(column_key(name))) in goal:
            raise InputError(f"--goal names '{name}' twice. Keep one.")
        goal[at] = float(weight)
    if goal and not any(goal.values()):
        raise InputError("--goal gives every score a weight of 0. Give one another weight.")
    ways = {usual_direction(name): name for name in table.columns}
    if not goal and "lower" in ways and "higher" in ways:
        raise InputError(
            f"{table.name} has '{ways['lower']}', where lower is better, and '{ways['higher']}', where "
            "higher is, so their mean is no goal. Choose scores with --goal, and give one kind a negative "
            "weight."
        )
    return np.array([goal.get(at, 0.0) if goal else 1.0 for at in range(len(keys))])


def _joined(
    mixes: RunTable,
    scores: RunTable,
    weights: Sequence[tuple[str, float]],
    better: Literal["lower", "higher"],
) -> MixRecords:
    sizes = (len(mixes.ids), MOST_RUNS, "runs"), (len(mixes.columns), MOST_SOURCES, "sources")
    for size, most, noun in (*sizes, (len(scores.columns), MOST_EVALS, "evals")):
        if size > most:
            raise InputError(f"The tables have {size:,} {noun}, and a fit takes at most {most:,}. Use fewer.")
    if "goal" in map(column_key, scores.columns):
        raise InputError(f"{scores.name} has a column 'goal', which names the mean of the scores. Rename it.")
    goal, notes = _goal_weights(weights, scores), [*mixes.notes, *scores.notes]
    mix_rows, score_rows = (
        {run_key(run): at for at, run in enumerate(table.ids)} for table in (mixes, scores)
    )
    if not mix_rows.keys() & score_rows.keys():
        raise InputError(
            f"The first columns must name the same runs, but {mixes.name} has {some(mixes.ids, 2)}, and "
            f"{scores.name} has {some(scores.ids, 2)}."
        )
    runs = sorted(
        run for run, at in score_rows.items() if run in mix_rows and any(~np.isnan(scores.values[at]))
    )
    if not runs:
        raise InputError(f"{scores.name} has a score for no run in {mixes.name}. Fill them in.")
    for lost, lack in (
        (mix_rows.keys() - set(runs), f"no scores in {scores.name}"),
        (score_rows.keys() - mix_rows.keys(), f"no mix in {mixes.name}"),
    ):
        if lost:
            notes.append(f"Left out {counted(len(lost), 'run')} with {lack}: {some(sorted(lost))}.")
    shares, values = (
        mixes.values[[mix_rows[run] for run in runs]],
        scores.values[[score_rows[run] for run in runs]],
    )
    enough = np.array([count_mixes(shares[~np.isnan(column)]) >= FEWEST_MIXES for column in values.T])
    names, few = np.array(scores.columns), f"scores for fewer than {FEWEST_MIXES} different mixes"
    if not enough.any() or (weights and goal[~enough].any()):
        raise InputError(f"{scores.name} has {few} in {some(names[~enough & (goal != 0)])}. Add more runs.")
    if not enough.all():
        notes.append(f"Left out {some(names[~enough])}, with {few}.")
    return MixRecords(
        name=f"The fit of {Path(mixes.name).name}",
        sources=mixes.columns,
        evals=names[enough].tolist(),
        runs=runs,
        shares=shares.tolist(),
        scores=plain(values[:, enough], finite=True),
        goal=goal[enough].tolist(),
        better=better,
        asked={},
        notes=notes,
    )


def _fit(records: MixRecords, out: Path | None) -> MixResults:
    if out is not None:
        make_folder(out)
        check_folder(out, (MIX_RECORDS, PREDICTIONS) if records.asked else (MIX_RECORDS,))
    shares, scores = np.array(records.shares), np.array(records.scores, float)
    fit = fit_mixture(shares, scores, np.array(records.goal), records.better == "lower")
    found = conclude(fit, records.sources, records.evals)
    alarms, statements = tuple(_alarms(records, fit)), tuple(mixture_statements(found))
    first = _first_screen(records, statements, alarms)
    results = MixResults(found.mixture, alarms, statements, _predictions(records, fit), found, first)
    if out is not None:
        _write(records, results, out)
    return results


def _predictions(records: MixRecords, fit: MixFit) -> pd.DataFrame:
    if not records.asked:
        return pd.DataFrame(columns=_COLUMNS)
    found = predict_runs(fit, np.array(list(records.asked.values())))
    index = pd.MultiIndex.from_product([records.asked, [*records.evals, "goal"]], names=_COLUMNS[:2])
    values = np.column_stack([part.ravel() for part in (found.value, found.low, found.high)])
    return pd.DataFrame(values, index, _COLUMNS[2:]).reset_index()


def _alarms(records: MixRecords, fit: MixFit) -> Iterator[Alarm]:
    for note in records.notes:
        yield Alarm("input", note, "If that is wrong, correct the table, or name the score with --goal.")
    sources, evals = np.array(records.sources), np.array(records.evals)
    unwanted = {weight: "lower" if fit.sign * weight > 0 else "higher" for weight in records.goal if weight}
    pairs = zip(records.evals, records.goal, strict=True)
    if backward := [name for name, weight in pairs if weight and usual_direction(name) == unwanted[weight]]:
        finding = f"To judge by their names, the goal rewards worse scores on {some(backward)}."
        yield Alarm("direction", finding, "Check --better, and the signs of the weights in --goal.")
    totals = np.sum(records.shares, axis=1)
    if totals.max() > 1.05 * totals.min():
        least, most = (
            f"{number(totals[at])} (run {records.runs[at]})" for at in (totals.argmin(), totals.argmax())
        )
        advice = "Each row was scaled to sum to 1, which is right only if the runs trained on equally much."
        yield Alarm("unequal_totals", f"The shares of a run sum to between {least} and {most}.", advice)
    if not (moves := varied(fit)).all():
        finding = f"The share of {some(sources[~moves])} never varies, so its effect is unknown."
        yield Alarm("fixed_source", finding, "The best mix keeps that share.")
    if (gaps := np.isnan(fit.measured[:, :GOAL]).any(axis=0)).any():
        advice = (
            "Each eval is fitted to the runs that have it, which flatters it if the worst runs are missing."
        )
        yield Alarm("missing_scores", f"Some runs have no score for {some(evals[gaps])}.", advice)
    limits = np.array([usual_range(column[~np.isnan(column)]) for column in fit.measured.T[:GOAL]])
    if (extreme := (fit.measured[:, :GOAL] < limits[:, 0]) | (fit.measured[:, :GOAL] > limits[:, 1])).any():
        cells = some(f"{evals[column]} in run {records.runs[run]}" for run, column in np.argwhere(extreme))
        advice = "The fit may have discounted them. Remove a run that failed, and repeat one that did not."
        yield Alarm("extreme_scores", f"Some scores lie far from all the others: {cells}.", advice)
    sway = np.abs(fit.goal) * [check.spread for check in fit.checks[:GOAL]]
    if np.count_nonzero(sway) > 1 and sway.max() > 0.9 * sway.sum() and np.ptp(fit.goal) == 0:
        finding = (
            f"{evals[sway.argmax()]} varies far more than the other scores, so it decides the goal alone."
        )
        yield Alarm("uneven_goal", finding, "Choose the scores and their weights with --goal.")
    if records.asked:
        asked = normalised(np.array(list(records.asked.values())))
        beyond = np.maximum(asked - fit.shares.max(axis=0), fit.shares.min(axis=0) - asked).max(axis=1) > 0.05
        if beyond.any():
            names = some(np.array(list(records.asked))[beyond])
            finding = (
                f"Among the mixes to predict, a share is over 5 points outside the range tried in {names}."
            )
            yield Alarm("extrapolation", finding, "Their intervals may be too narrow.")


def _goal_text(records: MixRecords) -> str:
    weights = {name: weight for name, weight in zip(records.evals, records.goal, strict=True) if weight}
    if len(set(weights.values())) > 1 or min(weights.values()) < 0:
        goal = f"the weighted mean of {some(f'{name} ({weight:g})' for name, weight in weights.items())}"
    elif len(weights) > 4:
        goal = f"the mean of {len(weights):,} scores"
    else:
        goal = f"the mean of {some(weights)}" if len(weights) > 1 else some(weights)
    return f"The goal is {goal}, and {records.better} is better."


def _first_screen(
    records: MixRecords, statements: Sequence[Statement], alarms: Sequence[Alarm]
) -> FirstScreen:
    sizes = (len(records.runs), "run"), (len(records.sources), "source"), (len(records.evals), "eval")
    step = "train the predicted mix, which is not confirmed until then."
    if statements[0].verdict == "inconclusive":
        step = "add runs whose mixes differ more, repeat a few, or choose a goal that is less noisy."
    return FirstScreen(
        title=records.name,
        facts=[counted(*size) for size in sizes],
        leading=statements[:2],
        statements=statements,
        alarms=alarms,
        question="Which mix of these sources does best on the goal, to judge by the runs so far?",
        terms=[("Measure", _goal_text(records)), ("Sources", f"{some(map(code, records.sources), 8)}.")],
        next_step=f"Next step: {step}",
    )


def _write(records: MixRecords, results: MixResults, out: Path) -> None:
    sections = mixture_sections(results.findings)
    page = Page(results.first_screen, sections, _FOOTER, lead=mixture_lead(sections))
    content = {
        "format": FORMAT,
        "name": records.name,
        "mixture": results.mixture,
        "checks": dict(zip([*records.evals, "goal"], results.findings.fit.checks, strict=True)),
        "alarms": [{"kind": alarm.kind, "message": alarm.message} for alarm in results.alarms],
        "answer": [statement.in_full() for statement in results.statements],
    }
    stored = json.dumps(plain(records)).encode()
    with tempfile.TemporaryDirectory(dir=out, prefix=".writing-") as scratch:
        new, before = Path(scratch), out / MIX_RECORDS
        write_file(new / MIX_RECORDS, stored)
        write_file(new / "results.json", json.dumps(plain(content, finite=True), indent=1) + "\n")
        if records.asked:
            write_csv(new / PREDICTIONS, _COLUMNS, results.predictions.itertuples(index=False))
        drawn_from = write_figures_and_tables(sections, new, out)
        write_file(new / "report.html", fill_frame(page, new).lstrip())
        publish_folder(new, out, drawn_from, lambda: before.is_file() and before.read_bytes() == stored)
