from pathlib import Path

import pytest
from ruamel.yaml import YAML

from forklab.runner.api import plan, run
from forklab.study.load import load_study

FINDINGS = Path(__file__).parents[2] / "benchmarks/findings/fates.yaml"


def keys(study, stage, store):
    made = plan(study, store=store, set={"seeds": [0], "until": None, "contrasts": {}, "evals": {}})
    return {graph.arm.name: graph.checkpoints[0][stage] for graph in made.arms}


def test_the_small_studies_share_the_stages_of_fates(tmp_path):
    (pretrained,) = set(keys("fates", "pretrain", tmp_path).values())
    for name in ("matched", "beta", "decay", "erasure", "geometry", "revival"):
        assert next(iter(keys(f"fates-{name}", "pretrain", tmp_path).values())) == pretrained
    post, revival = keys("fates", "post", tmp_path), keys("fates-revival", "post", tmp_path)
    assert keys("fates-geometry", "post", tmp_path).items() <= post.items()
    assert (revival["rerouted"], revival["erased"]) == (post["sft-long"], post["sft-decay"])


@pytest.mark.slow
def test_revival_at_the_papers_size_shares_the_stages_of_its_grid(tmp_path):
    grid = set(keys("fates-paper", "post", tmp_path).values())
    own = keys("fates-revival-paper", "post", tmp_path)
    assert {arm.split("[")[0] for arm, key in own.items() if key not in grid} == {"pretrained", "fresh"}


def test_each_finding_is_a_primary_contrast_with_a_margin():
    findings = YAML(typ="safe").load(FINDINGS)
    studies = {name: load_study(name).file for name in {finding["study"] for finding in findings}}
    for finding in findings:
        contrast = studies[finding["study"]].contrasts[finding["contrast"]]
        assert contrast.primary and contrast.margin
        assert {arm.split("[")[0] for arm in finding.get("where", {}).values()} <= set(contrast.arm)


SHORT = {"pretrain.steps": 60, "pretrain.warmup_steps": 5, "base.init.width": 16, "post.steps": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("fates-amplify", {"post.steps": 2, "evals.odds.sequences": 20}),
        ("fates-beta", SHORT | {"evals.fates.sequences": 200}),
        ("fates-erasure", SHORT | {"evals.fates.sequences": 200}),
        (
            "fates-needs",
            SHORT
            | {
                "evals.fates.sequences": 1000,
                "evals.fates.every.post": 1,
                "sweep.model.gru.pretrain.steps": 60,
            }
            | {"contrasts.same-line-halfway.at": "post@1"},
        ),
        (
            "fates-horizon",
            SHORT | {"evals.horizon.sequences": 200, "post.steps": 3, "evals.horizon.every.post": 1},
        ),
    ],
)
def test_a_shortened_study_measures_what_its_contrasts_name(name, settings, tmp_path):
    settings = settings | {"seeds": [0], "until": None}
    results = run(name, out=tmp_path / "out", store=tmp_path / "store", set=settings, jobs=1, quiet=True)
    assert not results.failures
    assert {(row.eval, row.metric) for row in results.contrasts} <= {
        (m.eval, m.metric) for m in results.metrics
    }
