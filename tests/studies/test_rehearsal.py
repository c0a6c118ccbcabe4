"""Each paper-scale study, shrunk by `--set`, from a stand-in for the Hub through Slurm to its report."""

import json
import math
import os
import subprocess

import pandas as pd
import pytest
from safetensors.numpy import load_file
from support import hub_layouts, rehearsal
from support.hub_server import serving_hub
from support.warm_jobs import warm_jobs

from forklab.nodes.dispatch import Job
from forklab.planning.estimate import study_cost
from forklab.report.archive import read_records
from forklab.runner.api import plan
from forklab.study.load import bundled_studies, load_study
from forklab.study.references import measured_stages

pytest.importorskip("lm_eval")
pytest.importorskip("submitit")

PAPER = [name for name in bundled_studies() if name.endswith("-paper")]


@pytest.mark.parametrize("name", PAPER)
def test_shrinking_leaves_nothing_out_and_the_stand_in_has_every_input(name, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.delenv("FORKLAB_MIRROR", raising=False)
    whole, made = load_study(name), plan(name, store=tmp_path, set=rehearsal.shrinking(name))

    def outline(study):
        stages = {(a.family, n, s.kind, s.sources()) for a in study.arms for n, s in a.recipe.stages.items()}
        return stages, list(study.file.evals), study.file.contrasts, study.file.decontaminate

    assert outline(made.study) == outline(whole) and whole.file.resources.offline
    assert study_cost(made).tokens < 5e6, "a size is missing from SCALES in support/rehearsal.py"
    for job in (Job(node, "", "") for node in made.nodes.values()):
        assert Job.from_json(json.loads(json.dumps(job.to_json()))).to_json() == job.to_json()
    advice, data_sets = "add its layout to support/hub_layouts.py", hub_layouts.data_sets()
    for recipe in (arm.recipe for arm in whole.arms):
        assert recipe.base.init or recipe.base.model in hub_layouts.MODELS, advice
        for source in recipe.data.values():
            assert not source.on_hub() or source.hub in data_sets, advice
            files = {url.rpartition("/")[2] for url in getattr(source, "url", ())}
            assert files <= hub_layouts.URL_FILES.keys(), advice


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    return rehearsal.write_hub(folder / "hub", PAPER), rehearsal.write_mirror(folder / "mirror")


@pytest.mark.slow
@pytest.mark.skipif("SLURM_CONF" not in os.environ, reason="run it under scripts/slurm-loopback.sh")
@pytest.mark.parametrize("name", PAPER)
def test_a_paper_study_runs_to_a_report_with_its_slurm_jobs_offline(name, tmp_path, inputs):
    repositories, mirror = inputs
    settings = rehearsal.shrinking(name, mirror)
    study = load_study(name, settings)
    with_lm_eval = any(spec.kind == "lm_eval" for spec in study.file.evals.values())
    with (
        serving_hub(repositories) as hub,
        warm_jobs(rehearsal.environment(tmp_path, hub.url, mirror), with_lm_eval) as environment,
    ):
        subprocess.run(rehearsal.command(name, tmp_path, settings), env=environment, cwd=tmp_path, check=True)
    assert_jobs_were_offline(tmp_path, hub.requests)
    assert_report_is_whole(study, tmp_path, repositories)
    runs, several = (
        read_records(tmp_path / "out").design.runs,
        (load_study(name).file.resources.gpus or 1) > 1,
    )
    assert {run.training.placement["ranks"] for run in runs if run.training} == {2 if several else 1}


def assert_jobs_were_offline(folder, requests):
    jobs = {path.name for path in folder.glob("store/slurm/*")}
    noted = {tuple(line.split()) for line in (folder / "network.log").read_text().splitlines()}
    assert {job.split("-")[1] for job in jobs} >= {"train", "eval"}
    # Every job was watched, and none so much as tried a host.
    assert noted - {("login", "127.0.0.1"), ("warm", "started")} == {
        (who, "started") for who in (*jobs, "login")
    }
    assert (("login", "127.0.0.1") in noted) == bool(requests)


def assert_report_is_whole(study, folder, repositories):
    design, items = read_records(folder / "out").design, pd.read_csv(folder / "out" / "items.csv")
    results = json.loads((folder / "out" / "results.json").read_text())
    assert not design.failures
    assert_bases_are_the_named_revisions(study, folder, repositories)
    assert_stages_read_their_data(study, design)

    assert set(items.dropna(subset="value").groupby(["arm", "stage", "eval"]).groups) >= {
        (arm.name, stage, name)
        for arm in study.arms
        for name in study.file.evals
        for stage in measured_stages(study.file, name)
    }
    for info in design.evals:
        if info.sources and hasattr(study.file.data[info.sources[0]], "url"):
            assert len(info.overlap) == 1, f"{info.name} has one item that the training data quotes"
        elif info.kind in ("refusal", "lm_eval"):
            assert info.overlap == ()

    assert {row["name"] for row in results["contrasts"]} == study.file.contrasts.keys()
    page = (folder / "out" / "report.html").read_text()
    assert all(name in page for name in (*study.file.evals, *study.file.contrasts))
    means = items.groupby(["arm", "stage", "eval", "metric"])["value"].mean()
    # A tiny model may earn no reward at all, and then there is no level of reward to compare at.
    unrewarded = {run.arm for run in design.runs if run.training and run.training.flat_groups == 1}
    for row in results["contrasts"]:
        if "@train/reward" in row["stages"][-1] and unrewarded & {row["arm"], row["against"]}:
            continue
        assert row["estimate"] is not None, row
        spec = study.file.contrasts[row["name"]]
        is_plain = row["kind"] in ("difference", "match") and not (spec.tune or spec.minus or "@" in spec.at)
        if is_plain and row["eval"] != "overall":
            arm, other = (means[row[a], *row["stages"], row["eval"]] for a in ("arm", "against"))
            first, *less = ((arm - other)[metric] for metric in row["metric"].split(" - "))
            assert row["estimate"] == pytest.approx(first - sum(less), abs=1e-9)


def assert_bases_are_the_named_revisions(study, folder, repositories):
    def head(files):
        return next(w["lm_head.weight"].tobytes() for w in map(load_file, files) if "lm_head.weight" in w)

    if named := {(base.model, base.revision) for arm in study.arms if (base := arm.recipe.base).model}:
        served = {head(repositories[model][revision].glob("*.safetensors")) for model, revision in named}
        assert {head(base.glob("*.safetensors")) for base in folder.glob("store/nodes/base-*")} == served


def assert_stages_read_their_data(study, design):
    recipes = {arm.name: arm.recipe for arm in study.arms}
    assert {(run.arm, run.stage) for run in design.runs} >= {
        (a, s) for a in recipes for s in recipes[a].stages
    }
    for run in (run for run in design.runs if run.training):
        stage = recipes[run.arm].stages[run.stage]
        if not stage.trained:
            continue
        assert all(math.isfinite(entry["loss"]) for entry in run.log) and run.log
        # A tiny model may earn no reward at all, which leaves nothing to learn from.
        assert run.training.update_norm > 0 or run.training.flat_groups == 1
        assert run.training.tokens == (stage.exact_tokens() or run.training.tokens)
        assert {use.name for use in run.training.sources if use.tokens} >= set(stage.sources())
        for use in (use for use in run.training.sources if use.name in stage.sources()):
            outcomes = {outcome for counts in use.filtered.values() for outcome in counts}
            assert ({"kept"} < outcomes) == bool(recipes[run.arm].data[use.name].filter)
