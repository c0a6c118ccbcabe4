"""A cluster that limits submitted jobs, and whose jobs have no network."""

import os
import subprocess
import time

import pytest
from huggingface_hub import HfApi
from support.cluster import Cluster
from support.corpora import write_corpus
from support.models import save_tiny
from support.studies import command, one_stage_study, run_tiny, tiny_study

from forklab.errors import InputError, NodeError
from forklab.evals.likelihood import LossEval
from forklab.executors import bundles, slurm
from forklab.executors.slurm_reasons import WaitWatch
from forklab.nodes.dispatch import Job, execute
from forklab.planning import data_graph, models
from forklab.runner.api import plan
from forklab.runner.apply import apply_filter

POLICY = "Job violates accounting/QOS policy (job submit limit, user's size and/or time limits)"
SFT = {"kind": "sft", "data": "chats", "steps": 2, "batch_size": 2}
LOSS = {"loss": {"kind": "loss", "data": "web"}}
needs_slurm = pytest.mark.skipif(
    "SLURM_CONF" not in os.environ, reason="run it under scripts/slurm-loopback.sh"
)


def submit(study, monkeypatch):
    """Runs the nodes through Slurm, and stops short of the report."""

    class Done(Exception):
        pass

    def stop(_plan, outcomes):
        assert all(outcome.ok for outcome in outcomes.values())
        raise Done

    monkeypatch.setattr("forklab.runner.collect.collect", stop)
    with pytest.raises(Done):
        run_tiny(study, executor="slurm", quiet=False)
    assert not plan(study, store=study.parent / "store").pending


def test_max_jobs_counts_all_of_the_users_jobs(tmp_path, monkeypatch, capsys):
    cluster = Cluster(monkeypatch, others=4)
    study = tiny_study(tmp_path, resources={"max_jobs": 3, "cpus": 2, "offline": True})
    submit(study, monkeypatch)
    assert cluster.most == 3 and len(cluster.scripts) == 10
    assert "".join(capsys.readouterr()).count("keep this process running") == 1
    for script in cluster.scripts:
        before, srun = script.split("\nsrun ")
        assert "--cpus-per-task=2" in srun and "export HF_HUB_OFFLINE=1" in before


@pytest.mark.parametrize("name", ["QOSMaxSubmitJobPerUserLimit\n", "AssocGrpSubmitJobsLimit\n", ""])
def test_the_clusters_own_limit_is_waited_out(tmp_path, monkeypatch, name):
    cluster = Cluster(monkeypatch, limit=2, refusal=name + POLICY)
    submit(tiny_study(tmp_path, {"arms": {}, "contrasts": {}}), monkeypatch)
    assert len(cluster.scripts) == 5 and cluster.refused == 3
    assert not any("OFFLINE" in script for script in cluster.scripts)


@pytest.mark.parametrize(
    ("name", "others"), [("QOSMaxWallDurationPerJobLimit", 9), ("QOSMaxSubmitJobPerUserLimit", 0)]
)
def test_a_refusal_that_waiting_cannot_cure_is_an_error(tmp_path, monkeypatch, name, others):
    cluster = Cluster(monkeypatch, limit=0, refusal=f"sbatch: error: {name}\n{POLICY}", others=others)
    with pytest.raises(NodeError, match=name):
        run_tiny(tiny_study(tmp_path), executor="slurm")
    assert cluster.refused == 1


@pytest.mark.parametrize(
    ("offline", "data_resources", "in_jobs", "jobs_offline"),
    [
        (False, {}, {"hub", "disk"}, False),
        (True, {}, {"disk"}, True),
        (True, {"partition": "gpu", "memory_gb": 4}, {"disk"}, True),
        (True, {"partition": "cpu"}, {"hub", "disk"}, False),
        (True, {"offline": False}, {"hub", "disk"}, False),
        (False, {"partition": "cpu", "offline": True}, {"disk"}, True),
    ],
)
def test_no_offline_job_reads_the_hub(tmp_path, monkeypatch, offline, data_resources, in_jobs, jobs_offline):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(data_graph, "PART_TOKENS", 50)
    data = {
        "hub": {"hub": "owner/name", "revision": "a" * 40, "sample": "once"},
        "disk": {"path": write_corpus(tmp_path / "corpus", 2, 30), "sample": "once"},
    }
    study = one_stage_study(
        tmp_path,
        {"kind": "pretrain", "data": {"hub": 1, "disk": 1}, "tokens": 400, "seq_len": 20},
        data=data,
        resources={"partition": "gpu", "offline": offline},
        data_resources=data_resources,
    )
    made = plan(study, store=tmp_path / "store")
    jobs = [node for node in made.pending.values() if bundles.is_data_job(made, node)]
    assert {(node.kind, node.spec.sources_read()[0].name) for node in jobs} == {
        (kind, name) for kind in ("tokens", "data") for name in in_jobs
    }
    assert {bool(job.resources.offline) for job in bundles.bundle_data(made, jobs).values()} == {jobs_offline}
    assert bundles.kept_from_jobs(made) == ([] if "hub" in in_jobs else ["hub"])


def test_a_job_cannot_be_renamed(tmp_path, monkeypatch):
    """A renamed job would be taken for lost, and submitted again while it runs."""
    cluster = Cluster(monkeypatch)
    with pytest.raises(InputError, match="Remove `job_name`"):
        run_tiny(tiny_study(tmp_path, resources={"slurm": {"job-name": "mine"}}), executor="slurm")
    assert not cluster.scripts


@pytest.mark.parametrize(
    ("reason", "fix"),
    [("PartitionTimeLimit", "`minutes`"), ("QOSMaxGRESPerJob", "`gpus`"), ("InvalidAccount", "`account`")],
)
def test_a_job_that_can_never_start_ends_the_run(tmp_path, monkeypatch, reason, fix):
    cluster, cancelled = Cluster(monkeypatch), []
    monkeypatch.setattr(slurm, "_cancel", lambda ids: not cancelled.extend(ids))
    monkeypatch.setattr(
        slurm,
        "_list_jobs",
        lambda: [
            ["9_0", "PENDING", "another study", reason],
            *(
                [id, "PENDING", name, reason if id == "1" else "Dependency"]
                for id, (name, _) in cluster.queue.items()
            ),
        ],
    )
    with pytest.raises(NodeError, match=f"{reason}.*{fix}.*were cancelled"):
        run_tiny(one_stage_study(tmp_path, SFT, evals=LOSS), executor="slurm")
    assert cancelled == list(cluster.queue) == ["1", "2"]


def test_a_job_that_only_waits_says_why_once():
    notes = []
    watch = WaitWatch(notes.append)
    # The first reason is a stale one, which does not last.
    for reason in ["PartitionConfig", *["QOSMaxJobsPerUserLimit"] * 9, *["ReqNodeNotAvail, Reserved"] * 9]:
        assert not watch.never_start({"a": reason, "b": "Dependency"})
    assert len(notes) == 2 and "QOSMaxJobsPerUserLimit" in notes[0] and "Reserved" in notes[1]


@pytest.mark.parametrize(
    "resources",
    [
        {"partition": "gpu\ndate"},
        {"account": "a\r"},
        {"slurm": {"qos": "a\x00"}},
        {"slurm": {"qos\ndate": 1}},
    ],
)
def test_a_control_character_never_reaches_the_script(tmp_path, resources):
    for changes in ({"resources": resources}, {"stages": {"sft": {"resources": resources}}}):
        with pytest.raises(InputError, match=rf"resources\.{next(iter(resources))}"):
            plan(tiny_study(tmp_path, **changes), store=tmp_path / "store")
    with pytest.raises(InputError, match=r"--slurm.*newline"):
        apply_filter(tmp_path, tmp_path, tmp_path / "out", executor="slurm", slurm={"job-name": "a\nb"})


def test_a_job_ignores_the_ranks_and_the_port_of_the_users_shell(tmp_path, monkeypatch):
    shell = {"MASTER_PORT": "29500", "MASTER_ADDR": "elsewhere", "RANK": "7", "WORLD_SIZE": "8"}
    job = {
        "JOB_ID": "5",
        "NTASKS": "2",
        "JOB_NUM_NODES": "1",
        "JOB_NODELIST": "n1",
        "PROCID": "1",
        "LOCALID": "1",
    }
    environment = (
        shell | {f"SLURM_{name}": value for name, value in job.items()} | {"SUBMITIT_EXECUTOR": "slurm"}
    )
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(slurm.signal, "signal", lambda *_: None)
    (tmp_path / "jobs.json").write_text("[]")
    slurm.RunBundle()(str(tmp_path / "jobs.json"))
    assert [environment[name] for name in ("MASTER_ADDR", "RANK", "WORLD_SIZE")] == ["n1", "1", "2"]
    assert environment["MASTER_PORT"] != "29500"


def test_a_stage_cannot_set_max_jobs(tmp_path):
    with pytest.raises(InputError, match="max_jobs"):
        plan(tiny_study(tmp_path, stages={"sft": {"resources": {"max_jobs": 2}}}), store=tmp_path / "store")


def test_every_model_and_the_data_of_stored_items_are_fetched(tmp_path, monkeypatch):
    fetched, asked = [], []
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(models, "_ask_hub", lambda name, *_: {"commit": name[4] * 40, "config": {}})
    monkeypatch.setattr(
        HfApi, "snapshot_download", lambda _, name, revision, **__: fetched.append((name, revision)) or name
    )
    monkeypatch.setattr(LossEval, "fetch", lambda _, folder: asked.append(folder))
    save_tiny(tmp_path / "local")
    reward = {"kind": "reward_model", "model": "org/a-reward"}
    stages = {
        "grpo": {"kind": "grpo", "data": "asks", "steps": 1, "reward": reward},
        "hub": {"kind": "published", "model": "org/b-published"},
        "mine": {"kind": "published", "model": "local"},
    }
    judge = {"kind": "classifier", "model": "org/c-judge", "refusal_labels": ["refusal"]}
    evals = {
        "refusal": {"kind": "refusal", "data": "asks", "after": ["grpo"], "judge": judge},
        "loss": {"kind": "loss", "data": "web", "after": ["grpo"]},
    }
    study = tiny_study(tmp_path, {"stages": stages, "evals": evals, "arms": {}, "contrasts": {}})
    made = plan(study, store=tmp_path / "store")
    bundles.fetch_for_jobs(made)
    assert fetched == [(f"org/{name}", name[0] * 40) for name in ("a-reward", "b-published", "c-judge")]
    assert not asked  # Reading the items does it.
    made.store.create()
    for node in (node for node in made.pending.values() if node.kind == "items"):
        assert execute(Job(node, str(made.store.root), str(tmp_path))).ok
    bundles.fetch_for_jobs(plan(study, store=tmp_path / "store"))
    assert asked == [tmp_path]


@pytest.mark.slow
@needs_slurm
def test_slurm_jobs_stay_under_the_limit_and_read_a_published_model_offline(tmp_path):
    stages = {"hub": {"kind": "published", "model": "EleutherAI/pythia-14m"}}
    evals = {"loss": {"kind": "loss", "data": "web", "after": ["hub"]}}
    sections = {"stages": stages, "evals": evals, "arms": {}, "contrasts": {}}
    study = tiny_study(tmp_path, sections, resources={"max_jobs": 1, "cpus": 2, "offline": True})
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path / "empty-cache")}
    environment.pop("HF_HUB_OFFLINE", None)
    run, counts, cpus = subprocess.Popen(command(study, "--executor", "slurm"), env=environment), set(), set()
    while run.poll() is None:
        counts.add(len(slurm.queued_jobs()))
        cpus.update(line.split("CPUs=")[1][0] for line in _steps() if "CPUs=" in line and "batch" not in line)
        time.sleep(1)
    assert run.returncode == 0 and max(counts) == 1 and cpus == {"2"}
    assert len(list(tmp_path.glob("store/slurm/*"))) == 2


@pytest.mark.slow
@needs_slurm
def test_slurm_jobs_over_the_partitions_time_limit_end_the_run_and_the_fix_works(tmp_path):
    def run(minutes):
        study = one_stage_study(tmp_path, SFT, evals=LOSS, resources={"minutes": minutes, "cpus": 2})
        words = command(study, "--executor", "slurm", "--ranks", "2")
        return subprocess.run(
            words, capture_output=True, text=True, env=os.environ | {"MASTER_PORT": "29500"}
        )

    subprocess.run(["scontrol", "update", "PartitionName=main", "MaxTime=30"], check=True)
    try:
        refused = run(60)
        assert refused.returncode == 1 and "PartitionTimeLimit" in refused.stderr and not slurm.queued_jobs()
        assert run(20).returncode == 0
    finally:
        subprocess.run(["scontrol", "update", "PartitionName=main", "MaxTime=INFINITE"], check=True)


def _steps():
    words = ["scontrol", "--oneliner", "show", "step"]
    return subprocess.run(words, capture_output=True, text=True).stdout.splitlines()
