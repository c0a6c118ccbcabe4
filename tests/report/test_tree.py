from dataclasses import replace

from support.records import erosion_study, with_design

from forklab.report.blocks import Tree
from forklab.report.sections.study import study
from forklab.stats.records import Difference
from forklab.stats.results import summarise


def test_arms_that_differ_only_in_a_sources_setting_fork_at_the_stage_that_reads_it():
    records = erosion_study(0)
    control, other = records.design.arms
    filtered = replace(
        other, stages=control.stages, differences=(Difference("window", "data.web.filter", "none", "k5"),)
    )
    records = with_design(records, arms=(control, filtered))
    (tree,) = (block for block in study(records, summarise(records)).blocks if isinstance(block, Tree))
    assert [branch.changes for branch in tree.roots[0].children] == [(), ("`data.web.filter` none → k5",)]
