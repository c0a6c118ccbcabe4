"""The answer in plain sentences, for the top of the report and the end of a run."""

from collections.abc import Sequence
from dataclasses import replace

from forklab.report import claims, mix_claims
from forklab.report.claims import MOST_SENTENCES
from forklab.report.decision import decision, still_matched, stopping_statements
from forklab.report.sections import fates, rankings, sizes, sweeps
from forklab.stats.comparisons import primary_contrasts
from forklab.stats.contrasts.sentences import Statement, measure_words, sentence, size_text, subject, when
from forklab.stats.levels import mean_level
from forklab.stats.results import Results
from forklab.wording import code, counted, level, some

# What is said before and after the contrasts. Each says nothing of a study that it does not concern.
OPENINGS = (
    sizes.statements,
    mix_claims.ablation_statements,
    mix_claims.search_statements,
    decision,
    fates.world_statements,
    sweeps.explanations,
    still_matched,
)
CLOSINGS = (sizes.side_statements, mix_claims.fit_statements, fates.concept_statements)


def openings(results: Results) -> list[Statement]:
    """The first is the study's answer, and the first screen shows the second under it."""
    statements = [statement for opening in OPENINGS for statement in opening(results)]
    return sorted(statements, key=lambda statement: not statement.chart)


def answer(results: Results) -> list[Statement]:
    statements, primary = openings(results), primary_contrasts(results.design)
    for name in sorted(results.design.plain_contrasts(), key=lambda name: name not in primary):
        found = rankings.statements(results, name)[:MOST_SENTENCES] or claims.statements(results, name)
        statements += [statement for statement in found if statement not in statements]
    if not (results.design.contrasts or results.design.search):
        statements += _without_contrasts(results)
    statements = _each_cost_once(statements) + [each for closing in CLOSINGS for each in closing(results)]
    statements += stopping_statements(results)
    return [*statements, Statement(results.next_step)] if results.next_step else statements


def _each_cost_once(statements: Sequence[Statement]) -> list[Statement]:
    shown: set[str] = set()
    shortened = []
    for statement in statements:
        shortened.append(replace(statement, details=tuple(d for d in statement.details if d not in shown)))
        shown |= {text for text in statement.details if text.startswith("Cost:") and "interval" in text}
    return shortened


def _without_contrasts(results: Results) -> list[Statement]:
    design, tables = results.design, results.scores.main_tables()
    if not tables and (emptied := design.why_emptied()):
        return [Statement(f"There are no scores, since {emptied}.", ())]
    if not tables:
        trained = len({run.key for run in design.runs if run.training})
        text = f"This study has {counted(trained, 'trained checkpoint')} and no measurements."
        return [Statement(text, ("Add `evals` to measure them; finished training is reused.",))]
    means = []
    for table in tables[:MOST_SENTENCES]:
        stage = (table.whole_stages() or table.stages())[-1]
        levels = (
            f"{level(mean_level(table, (a.name, stage)), table.rate)} in {code(a.name)}" for a in design.arms
        )
        score = measure_words(table.info.name, table.metric, table.info.label)
        means.append(sentence(f"{when([stage])}, {score} is {some(levels)}."))
    clear = [
        f"Unplanned: {subject(row)} is {row.verdict} in {code(row.arm)} than in {code(row.against or '')} "
        f"{when(row.stages)}, by {size_text(row)}."
        for row in results.unplanned
        if row.verdict in ("higher", "lower")
    ]
    scope = "This study declares no contrast, so it describes and does not test."
    return [Statement(means[0], (*means[1:], *clear[:MOST_SENTENCES]), scope=scope)]
