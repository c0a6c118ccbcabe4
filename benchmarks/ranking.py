"""How often a ranking keeps the best arm, and how often noise raises the alarm for an outlying seed."""

import numpy as np

from forklab.stats.alarms.measurement import ROW_ALPHA, carrying_seed
from forklab.stats.contrasts.ranking import compare_with_best
from forklab.stats.interval import crossed_interval

STUDIES = 2000
ITEMS = 30


def ranking_row(seeds: list[int], skewed: bool, rng: np.random.Generator) -> list[str]:
    """All arms are equal, which is the hardest case, and the first one counts as the best."""
    arms, most = len(seeds), max(seeds)
    kept = alone = 0
    for _ in range(STUDIES):
        by_seed = rng.normal(0, 1, (arms, most, 1))
        if skewed:  # Skew that all arms share would cancel in their differences.
            by_seed[0] = rng.exponential(3, (most, 1)) - 3
        values = by_seed + rng.normal(0, 2, (arms, 1, ITEMS)) + rng.normal(0, 3, (arms, most, ITEMS))
        gaps = {
            (i, j): crossed_interval([(values[i] - values[j])[: min(seeds[i], seeds[j])]])
            for i in range(arms)
            for j in range(i)
        }
        could_be_best, *_ = compare_with_best(gaps, arms, 0.05)
        kept += could_be_best[0]
        alone += could_be_best.sum() == 1
    noise = "skewed" if skewed else "normal"
    return [", ".join(map(str, seeds)), noise, f"{kept / STUDIES:.1%}", f"{alone / STUDIES:.1%}"]


def alarm_row(seeds: int, rng: np.random.Generator) -> list[str]:
    """The true effect is zero, where one seed most easily moves the estimate by half."""
    studies = rng.normal(size=(5 * STUDIES, seeds, 1))
    raised = [carrying_seed(crossed_interval([table]), ROW_ALPHA) is not None for table in studies]
    return [str(seeds), f"{np.mean(raised):.1%}"]


def print_table(columns: list[str], rows: list[list[str]]) -> None:
    for cells in (columns, ["---"] * len(columns), *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def main() -> None:
    rng = np.random.default_rng(0)
    designs = ([5] * 2, [5] * 4, [20] * 4, [5, 20, 10, 20], [5] * 8)
    rows = [ranking_row(seeds, skewed, rng) for seeds in designs for skewed in (False, True)]
    print_table(["Seeds of each arm", "Seeds' noise", "Best arm kept", "One arm left"], rows)
    print_table(["Seeds", "False alarms"], [alarm_row(seeds, rng) for seeds in (3, 5, 10, 20, 40)])


if __name__ == "__main__":
    main()
