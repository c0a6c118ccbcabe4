"""How sections that draw their own estimates show that a declared contrast withholds its verdict on them."""

from collections.abc import Collection, Sequence

from forklab.report.blocks import Paragraph
from forklab.stats.results import Results
from forklab.stats.verdicts import ContrastResult
from forklab.wording import code, some


def _rows(results: Results, evals: Collection[str]) -> list[ContrastResult]:
    return [row for row in results.contrasts if row.withheld and row.eval in evals]


def withheld_arms(results: Results, eval: str, stages: Sequence[str]) -> set[str]:
    """The arms that have no verdict on this eval at these stages. A slope's verdict is on all its arms."""
    rows = [row for row in _rows(results, [eval]) if row.stages == tuple(stages)]
    slopes = {arm for row in rows if row.per for arm in row.arms}
    # Where each point has a verdict of its own, one faulty point does not spoil the others.
    own = {row.arm: row for row in results.contrasts if (row.eval, row.stages) == (eval, tuple(stages))}
    ranked = (row for row in results.rankings if (row.eval, row.stage) == (eval, *stages))
    contenders = {row.arm for row in ranked if row.withheld and row.could_be_best}
    return {row.arm for row in rows if not row.per} | (slopes - own.keys()) | contenders


def withheld_note(results: Results, evals: Collection[str]) -> Paragraph | None:
    rows = _rows(results, evals)
    ranked = [row for row in results.rankings if row.withheld and row.eval in evals]
    if not rows and not ranked:
        return None
    questions = [f"{code(row.name)} of {code(row.arm)}" for row in rows] + [code(row.name) for row in ranked]
    reason = (rows[0] if rows else ranked[0]).withheld[0]
    return Paragraph(f"The verdict is withheld on {some(questions)}. {reason}", is_doubt=True)
