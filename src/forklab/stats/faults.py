"""The checks that come before a verdict.

A fault withholds the verdict of each estimate that it touches. A gap in the data widens the interval by
the worst case, and withholds only a verdict that it leaves open and that more seeds would not decide.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from forklab.stats.levels import SATURATED_WITHIN, floor_of, mean_level
from forklab.stats.lineage import BASE, arm_named, places
from forklab.stats.records import TOKENIZER, Cell, Design
from forklab.stats.replicates import places_to, unreplicated
from forklab.stats.replies import MANY_DEGENERATE, ReplyCounts
from forklab.stats.scores import PairedEstimate, Scores, ScoreTable, Tables, Weights
from forklab.study.contrasts import parse_point
from forklab.wording import counted, level, percent, some

BARELY_MOVED = 1e-6  # The change of the weights in a stage, as a share of their norm.
# With fewer items than this, not even all of them agreeing would pass a sign test.
LEAST_ITEMS = 6
FEW_ITEMS = 20  # So few can easily lack the one item in five that responds most.


@dataclass(frozen=True)
class Fault:
    """Why a verdict is withheld, as a clause, and what to do about it."""

    reason: str
    advice: str
    arm: str | None = None  # Set if the fault is in this arm's scores, whatever they are compared with.

    @property
    def message(self) -> str:
        return f"{self.reason[0].upper()}{self.reason[1:]}. {self.advice}"


@dataclass(frozen=True)
class Question:
    """A weighted sum of scores, and what was found for it."""

    design: Design
    scores: Scores
    replies: Sequence[ReplyCounts]
    tables: Tables
    weights: Weights
    stages: tuple[str, ...]
    found: PairedEstimate

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(arm for arm, _ in self.weights))

    @property
    def ends(self) -> list[Cell]:
        return [cell for cell in self.weights if cell[1] == self.stages[-1]]


def faults_of(question: Question) -> list[Fault]:
    """One replicate gives no verdict in any case, so only faults of the scores themselves count then."""
    checks = [_smaller_size, _collapsed_replies, _other_prompts, _unsound_precision, _mixed_precision]
    if len(question.found.replicates) > 1:
        checks += [_one_run, _copied_seeds, _at_chance, _dead_update, _few_items]
    return [fault for check in checks for fault in check(question)]


def measured_cell(cell: Cell) -> Cell:
    """A point that is derived from several checkpoints goes by the end of its stage."""
    point = parse_point(cell[1])
    return cell if point.step is not None else (cell[0], point.stage)


def _smaller_size(question: Question) -> Iterator[Fault]:
    if (size := question.design.size) and not size.last:
        yield Fault(
            f"the ladder has got only to size {size.name}, and the verdict rests on its last size",
            "Mend any node that failed, and run the study again.",
        )


def _one_run(question: Question) -> Iterator[Fault]:
    if stages := unreplicated(question.design, question.scores, question.weights)[0]:
        yield Fault(
            f"the arms have different runs of {some(stages)}, and only one each, so the luck of a run "
            "cannot be told from its recipe",
            f"Give {some(stages)} several runs, as with `shared: 5`.",
        )


def _copied_seeds(question: Question) -> Iterator[Fault]:
    for arm, stage in map(measured_cell, question.ends):
        if seeds := question.scores.copies.get((arm, stage)):
            yield Fault(
                f"every value of {arm} after {stage} is the same in seeds {some(seeds, 8)}",
                "Check that the seed reaches the trainer, and train the other seeds again.",
            )


def _collapsed_replies(question: Question) -> Iterator[Fault]:
    cells, evals = set(map(measured_cell, question.weights)), {table.info.name for table in question.tables}
    for counts in question.replies:
        share = counts.collapsed_share
        if counts.eval in evals and (counts.arm, counts.stage) in cells and share >= MANY_DEGENERATE:
            yield collapse_fault(share, counts.eval, counts.arm, counts.stage)


def collapse_fault(share: float, eval: str, arm: str, stage: str) -> Fault:
    return Fault(
        f"{percent(share)} of the replies of {arm} on {eval} after {stage} are empty or loop, so their "
        "scores do not measure the behaviour",
        "Read the replies. If training broke the model, lower its `lr`. If it never learned to reply, train "
        "it for longer.",
        arm,
    )


def unlike_advice(causes: tuple[str, ...]) -> str:
    if causes == (TOKENIZER,):
        return "Use a measure that is not per token, such as bits per byte."
    return "Evaluate every arm with the same prompts and settings."


def _other_prompts(question: Question) -> Iterator[Fault]:
    for table in question.tables:
        groups = [[arm for arm in group if arm in question.arms] for group in table.info.unlike_prompts]
        if len(groups := [group for group in groups if group]) > 1:
            yield Fault(
                f"on {table.info.name}, {some(groups[0])} and {some(groups[1])} were not measured alike: "
                f"they differ in {some(table.info.unlike_in)}",
                unlike_advice(table.info.unlike_in),
            )


def _unsound_precision(question: Question) -> Iterator[Fault]:
    design = question.design
    if not (unsound := {check.model for check in design.precision_checks if not check.sound}):
        return
    arms = {name: arm_named(design, name) for name in question.arms}
    paths = {(arm, place) for arm, point in question.weights for place in places_to(arms[arm], point)}
    rounded = any(
        run.training.placement.get("precision") == "bf16" and arms[run.arm].base_of(run.seed) in unsound
        for run in design.runs
        if (run.arm, run.stage) in paths and run.training
    )
    if rounded or (design.precision == "bf16" and unsound & {arm.base for arm in arms.values()}):
        yield Fault("the model ran in bf16, which is unsound for it", "Set `precision: fp32`, and run again.")


def _mixed_precision(question: Question) -> Iterator[Fault]:
    """A base's evals can be found in the store in bf16, when the stages after it are measured in fp32."""
    mixed = [table.info.name for table in question.tables if len(table.info.precisions) > 1]
    if mixed and BASE in question.stages:
        reason = f"{some(mixed)} was measured in bf16 for some checkpoints and in fp32 for others"
        yield Fault(reason, "Run the study in a new store on one kind of machine.")


def _at_chance(question: Question) -> Iterator[Fault]:
    interval, tables = question.found.interval, question.tables
    # Near a score of zero, a clear difference between two rare successes is still a finding.
    unclear = interval is not None and (interval.p is None or interval.p >= 0.05)
    if len(question.arms) > 1 and all(_is_at_chance(table, question.ends, unclear) for table in tables):
        chance = f" ({level(floor_of(tables[0]), True)})" if len(tables) == 1 else ""
        yield Fault(
            f"after {question.stages[-1]}, {some(question.arms)} do no better than guessing{chance} on "
            f"{some(table.info.name for table in tables)}",
            "Use easier items, a probability or a loss, or train for longer.",
        )


def _is_at_chance(table: ScoreTable, cells: Sequence[Cell], at_zero_too: bool) -> bool:
    chance, skill = floor_of(table), table.info.better.get(table.metric) == "higher"
    at_zero_too = at_zero_too and skill and table.info.role == "benchmark"
    if not table.rate or not (chance or at_zero_too):
        return False
    # An eval of one item is a mean over others, whose number is not known.
    error = np.sqrt(chance * (1 - chance) / len(table.items)) if len(table.items) > 1 else 0
    near = max(2 * error, SATURATED_WITHIN)

    def is_guessing(score: float) -> bool:
        return abs(score - chance) <= near or (at_zero_too and score <= SATURATED_WITHIN)

    means = (mean_level(table, cell) for cell in cells)
    return all(mean is not None and is_guessing(mean / table.factor) for mean in means)


def _dead_update(question: Question) -> Iterator[Fault]:
    """An arm that the update left as it was keeps everything. That is a result only if its recipe says so."""
    if len(question.stages) < 2:
        return
    stage = parse_point(question.stages[1]).stage
    for arm in question.arms:
        if stage in places(arm_named(question.design, arm)) and len(question.arms) > 1:
            continue
        runs = (run for run in question.design.runs if run.arm == arm and run.stage == stage)
        moves = [run.training.update_norm for run in runs if run.training]
        if moves and all(move is not None and move < BARELY_MOVED for move in moves):
            yield Fault(
                f"{stage} barely moved the weights of {arm}, so it tested nothing",
                f"Raise the `lr` or the length of {stage}.",
            )


def few_items_caveats(items: int, tables: Tables) -> list[str]:
    """What makes a contrast or a ranking provisional if it rests on so many items."""
    if 0 < items < FEW_ITEMS and all(len(table.items) > 1 for table in tables):
        return [f"{counted(items, 'independent item')} may leave out some that respond otherwise"]
    return []


def _few_items(question: Question) -> Iterator[Fault]:
    items = question.found.items
    if items < LEAST_ITEMS and all(len(table.items) > 1 for table in question.tables):
        yield Fault(
            f"{counted(items, 'independent item')} cannot show how much the effect varies between items",
            "Add items of other kinds. If no others matter, give their mean as the one item `all`.",
        )
