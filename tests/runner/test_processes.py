"""Runs in several processes, and processes that die."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load
from support.models import save_tiny
from support.studies import (
    command,
    compute,
    one_stage_study,
    run_tiny,
    step_log,
    stored_files,
    tiny_study,
    wait_for,
    weights,
    write_jsonl,
)

import forklab

LONG_SFT = {"sft": {"steps": 150, "checkpoint_every": 5}}
ONE_ARM = {"arms": {}, "evals": {}, "contrasts": {}}


def start(study, *arguments):
    return subprocess.Popen(
        command(study, *arguments), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )


def has_checkpoint(folder):
    return lambda: any(folder.glob("store/work/*/checkpoints/*/*.json"))


def expected_files(study):
    return stored_files(compute(study, study.parent / "expected").store.root)


@pytest.mark.parametrize(
    ("sent", "code"), [(signal.SIGKILL, -9), pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow)]
)
def test_a_killed_run_leaves_no_worker_and_resumes_to_the_same_bytes(tmp_path, sent, code):
    study = tiny_study(tmp_path, ONE_ARM, stages=LONG_SFT)
    run = start(study, "--jobs", "2")
    wait_for(has_checkpoint(tmp_path), run)
    workers = psutil.Process(run.pid).children()
    run.send_signal(sent)
    assert "Traceback" not in run.communicate(timeout=120)[1]  # returns once no worker holds the pipe
    assert workers and run.returncode == code and has_checkpoint(tmp_path)()
    assert stored_files(compute(study).store.root) == expected_files(study)


@pytest.mark.slow
def test_thirty_kills_at_random_moments_change_no_byte(tmp_path):
    stages = {"sft": {"steps": 60, "checkpoint_every": 3}, "dpo": {"steps": 30, "checkpoint_every": 3}}
    study = tiny_study(tmp_path, seeds=[0, 1, 2], stages=stages, evals={"refusal": {"every": {"dpo": 12}}})
    # Each try is forked from a process that has its imports, so that the kills fall in the work itself.
    script = (
        "import os, random, signal, sys, time, forklab\n"
        "import forklab.nodes.training, forklab.runner.collect, forklab.report.output, torch._dynamo\n"
        "from support.studies import compute, tiny_study\n"
        "from pathlib import Path\n"
        "compute(tiny_study(Path('warm')))\n"
        "rng, began = random.Random(0), time.monotonic()\n"
        "compute(Path('study.json'), Path('expected'))\n"
        "span = (time.monotonic() - began) / 30\n"
        "for _ in range(30):\n"
        "    if (child := os.fork()) == 0:\n"
        "        forklab.run('study.json', store='store', out='out', jobs=1, quiet=True)\n"
        "        os._exit(0)\n"
        "    time.sleep(rng.uniform(0, 2 * span))\n"
        "    os.kill(child, signal.SIGKILL)\n"
        "    assert os.waitpid(child, 0)[1] == signal.SIGKILL\n"
    )
    environment = os.environ | {
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "TOKENIZERS_PARALLELISM": "false",
    }
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    assert len(list(tmp_path.glob("store/nodes/stage-*"))) > 3
    assert not run_tiny(study).failures
    assert stored_files(tmp_path / "store") == stored_files(tmp_path / "expected")


def test_two_runs_on_one_store_compute_each_node_once(tmp_path):
    study = tiny_study(tmp_path, {"evals": {}, "contrasts": {}}, stages={"sft": {"steps": 40}})
    other = start(study, "--jobs", "1", "--out", str(tmp_path / "other"))
    wait_for(lambda: any(tmp_path.glob("store/work/stage-*")), other)
    mine = run_tiny(study).nodes
    assert other.wait() == 0
    theirs = json.loads((tmp_path / "other" / "results.json").read_text())["nodes"]
    assert [node.cached + twin["cached"] for node, twin in zip(mine, theirs, strict=True)] == [1] * 6


def every_objective(folder):
    """Each objective from the base, under both ways of spreading it, with batches that split unevenly."""
    save_tiny(folder / "model", tied=True)
    (folder / "mine.py").write_text("def reward(prompt, completion, row):\n    return len(completion)\n")
    # With so large an epsilon and no clipping, Adam's first step is the gradient itself.
    common = {
        "from": "base",
        "steps": 1,
        "batch_size": 3,
        "lr": 1e4,
        "adam_eps": 1e6,
        "max_grad_norm": None,
        "micro_batch_tokens": 20,
    }
    kinds = {
        "pretrain": {"data": "web", "seq_len": 16},
        "sft": {"data": "chats", "activation_checkpointing": True},
        "dpo": {"data": "pairs"},
        "grpo": {"data": "asks", "reward": "mine.py:reward", "group_size": 2, "max_new_tokens": 3},
    }
    kinds |= {
        "kto": {"data": "pairs"},
        "simpo": {"kind": "dpo", "data": "pairs", "loss_type": "simpo", "sft_weight": 0.5},
        "rloo": kinds["grpo"] | {"kind": "grpo", "variant": "rloo", "updates_per_rollout": 2},
    }
    stages = {}
    for kind, own in kinds.items():
        for parallel in ("ddp", "fsdp"):
            stages[f"{kind}-{parallel}"] = common | {"kind": kind, "parallel": parallel} | own
            stages[f"{kind}-{parallel}-curve"] = stages[f"{kind}-{parallel}"] | {
                "steps": 3,
                "max_grad_norm": 1,
                "batch_size": 1 + 2 * (kind != "sft"),
            }
    evals = {
        "loss": {"kind": "loss", "data": "web", "after": ["base"]},
        "refusal": {
            "kind": "refusal",
            "data": "asks",
            "after": ["base"],
            "max_new_tokens": 4,
            "temperature": 1,
        },
    }
    return tiny_study(folder, ONE_ARM | {"stages": stages, "evals": evals}, base="model"), list(stages)


def test_two_ranks_give_the_gradients_curves_and_evals_of_one(tmp_path):
    from forklab.executors.worker import WorkerGroup
    from forklab.nodes.dispatch import Job
    from forklab.nodes.evals import read_measurement

    study, stages = every_objective(tmp_path)
    one, two = compute(study, tmp_path / "one"), forklab.plan(study, store=tmp_path / "two")
    shutil.copytree(one.store.root, two.store.root, ignore=shutil.ignore_patterns("stage-*", "eval-*"))
    group = WorkerGroup(ranks=2, threads=1, gpus=[])
    try:
        for node in two.pending.values():
            outcome = group.run(Job(node, str(two.store.root), str(tmp_path)))
            assert outcome.status == "done", outcome.message
    finally:
        group.stop()

    def update(made, stage):
        before, after = load(weights(made, "base")), load(weights(made, stage))
        return torch.cat([(after[name] - before[name]).flatten() for name in sorted(before)])

    for stage in stages:
        placement = two.store.manifest(two.arms[0].checkpoints[0][stage]).result["placement"]
        assert (placement["ranks"], placement["sharded"]) == (2, "fsdp" in stage)
        assert (update(two, stage) - update(one, stage)).norm() < 1e-4 * update(one, stage).norm(), stage
        for theirs, ours in zip(step_log(one, stage), step_log(two, stage), strict=True):
            assert ours.pop("rows") == theirs.pop("rows")
            assert ours == pytest.approx(theirs, rel=1e-4, abs=1e-6), stage
    for cell in one.evals.cells:
        theirs, ours = (read_measurement(made.store.path(cell.key)) for made in (one, two))
        assert ours.replies == theirs.replies
        assert ours.values.get("loss", {}) == pytest.approx(theirs.values.get("loss", {}), rel=1e-5)


@pytest.mark.slow
def test_muon_on_shards_gives_the_bytes_of_muon_on_whole_matrices(tmp_path):
    # With one pass, two ranks and no clipping, both ways sum the very same gradient.
    stage = {"kind": "sft", "data": "chats", "steps": 3, "lr": 1e-2, "optim": "muon", "max_grad_norm": None}
    save_tiny(tmp_path / "model", intermediate_size=33)  # This one does not split evenly.
    study, results = one_stage_study(tmp_path, stage | {"weight_decay": 0.1}, base="model"), []
    for parallel in ("ddp", "fsdp"):
        options = {"store": tmp_path / parallel, "set": {"only.parallel": parallel}}
        assert not run_tiny(study, ranks=2, **options).failures
        results.append(weights(compute(study, **options), "only"))
    assert results[0] == results[1]


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_ranks_stay_in_step_when_only_one_has_a_row_beyond_the_rope_switch(tmp_path, parallel):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 40}
    rope |= {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    save_tiny(tmp_path / "model", head_dim=8, rope_parameters=rope)
    rows = [{"prompt": "Hi", "completion": "xy" * size} for size in (1, 2, 3, 40)]
    stage = {"kind": "sft", "data": "rows", "steps": 2, "batch_size": 4, "lr": 1e-2, "parallel": parallel}
    data = {"rows": {"path": write_jsonl(tmp_path / "rows.jsonl", rows)}}
    study = one_stage_study(tmp_path, stage, base="model", data=data)
    assert not run_tiny(study, ranks=2).failures
    one, two = (step_log(compute(study, tmp_path / store), "only") for store in ("one", "store"))
    for name in ("loss", "grad_norm"):
        assert [entry[name] for entry in two] == pytest.approx([entry[name] for entry in one], rel=1e-4)


@pytest.mark.parametrize("parallel", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_a_dead_rank_ends_the_node_which_then_resumes(tmp_path, parallel):
    stage = {
        "kind": "sft",
        "data": "chats",
        "lr": 1e-2,
        "parallel": parallel,
        "steps": 60,
        "checkpoint_every": 5,
    }
    study = tiny_study(tmp_path, ONE_ARM | {"stages": {"sft": stage}})
    run = start(study, "--ranks", "2")
    wait_for(lambda: any(tmp_path.glob("store/work/*/checkpoints/step-*10")), run)
    random.Random(parallel).choice(psutil.Process(run.pid).children()).kill()
    assert "failed" in run.communicate(timeout=300)[1] and run.returncode == 1
    assert not run_tiny(study, ranks=2).failures
    # The uninterrupted run is started by torchrun, as one across machines would be.
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
    ]
    words = command(study, "--store", str(tmp_path / "whole"))[1:]
    subprocess.run([*launcher, *words], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)
    assert stored_files(tmp_path / "store") == stored_files(tmp_path / "whole")


@pytest.mark.slow
@pytest.mark.skipif("SLURM_CONF" not in os.environ, reason="run it under scripts/slurm-loopback.sh")
def test_slurm_gives_the_local_results_despite_a_cancelled_job_and_a_dead_submitter(tmp_path):
    stages = {
        "window": {"shared": True},
        "sft": {"steps": 400, "checkpoint_every": 20, "resources": {"minutes": 30}},
    }
    study = tiny_study(
        tmp_path, {"arms": {}, "contrasts": {}}, stages=stages, evals={"refusal": {"after": ["dpo"]}}
    )

    def jobs(*options):
        return subprocess.run(["squeue", "-h", *options], capture_output=True, text=True).stdout.split()

    first = start(study, "--executor", "slurm")
    wait_for(lambda: time.sleep(0.5) or len(jobs("-o", "%i")) == 4, first)
    first.kill()
    assert sorted(jobs("-o", "%l")) == ["30:00", *["4:00:00"] * 3]
    second = start(study, "--executor", "slurm")
    wait_for(has_checkpoint(tmp_path), second)
    assert len(jobs("-o", "%i")) == 3  # found again, and not submitted twice
    subprocess.run(["scancel", *jobs("-t", "R", "-o", "%i")], check=True)
    assert second.wait(timeout=900) == 0, second.stderr.read()
    assert max(len(list(folder.glob("*_log.out"))) for folder in tmp_path.glob("store/slurm/*")) == 2
    assert stored_files(tmp_path / "store") == expected_files(study)
