import numpy as np
import pytest
from scipy import stats
from support.records import from_tables

from forklab.report.sections.signal import noise_sentence
from forklab.stats.results import summarise
from forklab.stats.signal import spreads


def test_unpaired_spreads_are_those_of_a_one_way_anova():
    values = np.random.default_rng(0).normal(size=(6, 4)) + np.arange(6)[:, None]
    arms, seeds = spreads([dict(enumerate(row, 4 * arm)) for arm, row in enumerate(values)])
    assert 1 + 4 * (arms / seeds) ** 2 == pytest.approx(stats.f_oneway(*values).statistic)


def test_the_noise_of_paired_seeds_is_taken_out_of_the_arms_spread():
    rng, means = np.random.default_rng(0), np.linspace(-1, 1, 12)
    draws = (means[:, None] + rng.normal(0, 2, 3) + rng.normal(0, 1, (12, 3)) for _ in range(400))
    found = np.square([spreads([dict(enumerate(row)) for row in values]) for values in draws]).mean(axis=0)
    assert found == pytest.approx([means.var(ddof=1), 2**2 + 1], rel=0.1)


def test_evals_that_are_mostly_noise_are_named():
    rng = np.random.default_rng(0)
    tables = {
        (name, stage, bench): 0.4 + step * at + rng.normal(0, 0.01, (5, 1))
        for at, name in enumerate(["web", "code", "books", "maths"])
        for stage in ("sft", "dpo")
        for bench, step in (("sharp", 0.05), ("dull", 0))
    }
    results = summarise(from_tables(tables, {"gap": {"kind": "difference", "eval": "sharp", "at": "dpo"}}))
    found = [(row.eval, row.stage, row.mostly_noise) for row in results.signal]
    assert found == [("sharp", "dpo", False), ("dull", "dpo", True)]
    assert noise_sentence(results).endswith("on dull.")
