"""Contrasts at points within a stage, from the study file to the report."""

import json

import numpy as np
import pytest
from support.studies import run_tiny, tiny_study

import forklab
from forklab.errors import InputError

EVALS = {
    "opener": {"kind": "likelihood", "data": "asks", "replies": "I", "after": "sft", "every": {"dpo": 2}},
    "kl": {"kind": "kl", "data": "asks", "view": "prompt", "every": {"dpo": 2}},
    "late": {"kind": "likelihood", "data": "asks", "replies": "No"},
}


def study(folder, contrasts, **changes):
    asked = {name: {"kind": "difference", "eval": "opener"} | fields for name, fields in contrasts.items()}
    return tiny_study(folder, {"evals": EVALS, "contrasts": asked}, stages={"dpo": {"steps": 5}}, **changes)


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"at": "dpo@3"}, "every 2 of the 5 steps of 'dpo', so it has no checkpoint at step 3"),
        ({"at": "dpo@6"}, "no checkpoint at step 6"),
        ({"at": "dpo@last4"}, "no last 4 checkpoints"),
        ({"at": "dpo@kl"}, "Write it like"),
        ({"at": "dpo@last0"}, "Write it like"),
        ({"at": "dop@2"}, "no stage 'dop'"),
        ({"at": "sft@2"}, r"Add it to evals\.opener\.every"),
        ({"at": "dpo@late=auto"}, r"Add it to evals\.late\.every"),
        ({"at": "dpo@late=50"}, "as a fraction"),
        ({"at": "dpo@margin=1"}, "write train/margin"),
        ({"at": "dpo@train/reward=1"}, "train/margin"),
        ({"at": "dpo@kl.nats=1"}, "no metric 'nats'"),
        ({"at": "dpo@opener=auto"}, "cannot differ"),
        ({"at": "dpo", "arm": "safety[lr=0.2]"}, "no arm"),
        ({"at": "dpo", "kind": "trend", "over": "lr", "against": "web[lr=0.1]"}, "no arm"),
    ],
)
def test_a_point_that_will_not_exist_is_refused_by_the_plan(tmp_path, fields, complaint):
    with pytest.raises(InputError, match=f"contrasts.gap.*{complaint}"):
        forklab.plan(
            study(tmp_path, {"gap": fields}, sweep={"dpo.lr": [0.01, 0.1]}), store=tmp_path / "store"
        )


def test_an_arm_that_skips_the_stage_must_be_left_out(tmp_path):
    arms = {"none": {"dpo": {"skip": True}}}
    with pytest.raises(InputError, match="none skips 'dpo'"):
        forklab.plan(study(tmp_path, {"gap": {"at": "dpo@2"}}, arms=arms), store=tmp_path / "store")
    named = study(tmp_path, {"gap": {"at": "dpo@2", "arm": "safety"}}, arms=arms)
    assert forklab.plan(named, store=tmp_path / "store").pending


def test_a_study_reads_its_points_from_the_measured_checkpoints(tmp_path):
    points = {"snapshot": "dpo@2", "mean": "dpo@last2", "kl": "dpo@kl=auto", "log": "dpo@train/margin=auto"}
    contrasts = {name: {"at": at, "arm": "safety[lr=0.001]"} for name, at in points.items()}
    results = run_tiny(study(tmp_path, contrasts, sweep={"dpo.lr": [0.001]}))
    means = results.frame("metrics").query("metric != 'log_odds'").set_index(["eval", "arm", "stage"]).value
    stages, arms = ["dpo@0", "dpo@2", "dpo@4", "dpo"], ["safety[lr=0.001]", "web[lr=0.001]"]
    p, kl = (np.array([[means[name, a, s] for s in stages] for a in arms]) for name in ("opener", "kl"))
    assert (np.diff(kl) > 0).all()
    matched = [np.interp(kl[:, -1].min(), *curve) for curve in zip(kl, p, strict=True)]
    expected = [p[0, 1] - p[1, 1], (p[0, 2:] - p[1, 2:]).mean(), matched[0] - matched[1]]
    estimates = [row.estimate for row in results.contrasts]
    assert estimates[:3] == pytest.approx(expected, rel=1e-9, abs=0)
    assert estimates[3] is not None
    forklab.rebuild_report(tmp_path / "out")
    rebuilt = json.loads((tmp_path / "out/results.json").read_text())
    assert [row["estimate"] for row in rebuilt["contrasts"]] == estimates
