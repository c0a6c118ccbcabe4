"""The cheapest way to decide an open question, and the training that it takes."""

from collections.abc import Collection

from forklab.stats.records import OVERALL, Design
from forklab.stats.verdicts import ENOUGH_SEEDS, Settling
from forklab.wording import counted, duration, some

Cost = tuple[float | None, float | None]  # seconds and FLOPs


def cost_per_seed(design: Design, arms: Collection[str] = ()) -> Cost:
    """What one more seed adds in these arms, or in all. Shared nodes are already paid for."""
    arms = arms or [arm.name for arm in design.arms]
    seeds: dict[str, set[int]] = {}
    for run in design.runs:
        seeds.setdefault(run.key, set()).add(run.seed)
    partial = design.unplanned_seeds(*arms)  # They cost only some arms.
    runs = (run for run in design.runs if run.seed not in partial and run.arm in arms)
    own = {run.key: run.training for run in runs if run.training and len(seeds[run.key]) == 1}
    paying = len({seed for key in own for seed in seeds[key]})

    def mean(costs: list[float | None]) -> float | None:
        return None if not costs or None in costs else sum(cost or 0 for cost in costs) / paying

    return mean([node.seconds for node in own.values()]), mean([node.flops for node in own.values()])


def next_step(
    design: Design, name: str, arms: Collection[str], seeds: int, settling: Settling | None, has_margin: bool
) -> str:
    """For a question about the eval `name` and `arms` that `seeds` seeds left open."""
    if design.interim:
        return ""
    each = cost_per_seed(design, arms)[0]

    def more(total: int) -> str:
        cost = f" ({duration(each * (total - seeds))} of training)" if each else ""
        return f"{counted(total - seeds, 'more seed')} of {some(arms)}{cost}"

    if seeds < 2:
        return f"Next step: {more(ENOUGH_SEEDS)}, which shows how much seeds vary."
    if settling is None or not (settling.seeds or settling.with_more_items):
        if not has_margin:
            return "Next step: give this contrast a `margin`, or a small effect can never be decided."
        has_opener = any(
            name in (info.name, OVERALL) and info.kind_class.scores_opening for info in design.evals
        )
        example = ", such as a `likelihood` eval" if has_opener else " or a steadier recipe"
        return f"Next step: a quieter measure{example}, since seeds alone will not do."
    total, fewer = settling.seeds, settling.with_more_items
    if total is None:
        assert fewer is not None
        step, total = f"four times the items, and {more(fewer)}", fewer
    else:
        step = more(total)
        if fewer and fewer - seeds <= (total - seeds) / 2:
            step += f", or {fewer - seeds} more with four times the items"
    return f"Next step: about {step}. {_how(design, total)}".strip()


def _how(design: Design, total: int) -> str:
    """Adding seeds by hand, or moving the last look after seeing it, would spoil the error rate."""
    if not design.looks:
        return f"Use `until: {{max_seeds: {total}}}`, which allows for looking again." if design.runs else ""
    if total > design.looks[-1]:
        return "That is past the last planned look, so plan a fresh study with other first seeds."
    return (
        "Raise `until.minutes` to go on." if design.stopping and design.stopping.reason == "minutes" else ""
    )
