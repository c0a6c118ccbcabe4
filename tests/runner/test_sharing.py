"""Several nodes on one GPU, and running out of memory. The cards and the errors are fakes."""

import os
import threading
from types import SimpleNamespace

import psutil
import pytest
import torch
from support.studies import compute, one_stage_study, run_tiny, stored_files, tiny_study, weights

import forklab
from forklab.errors import InputError
from forklab.executors import machine
from forklab.model import compiled, device
from forklab.model.scorer import Scorer
from forklab.nodes import dispatch
from forklab.nodes.node import Outcome
from forklab.store import store as store_module
from forklab.train import loop
from forklab.train.learner import Learner

H100 = "81559, Default, Disabled"
SFT = {"kind": "sft", "data": "chats", "steps": 6, "batch_size": 8, "lr": 1e-2, "checkpoint_every": 2}


def out_of_memory():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.fixture
def cards(tmp_path, monkeypatch):
    def install(*lines, cores=16):
        program = tmp_path / "bin" / "nvidia-smi"
        program.parent.mkdir(exist_ok=True)
        program.write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(lines)))))
        monkeypatch.delenv("FORKLAB_DEVICE", raising=False)
        monkeypatch.setattr(machine, "usable_cores", lambda: cores)
        monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=128e9))

    return install


def wide_plan(folder, init=None, **changes):
    study = tiny_study(folder, seeds=list(range(20)), base={"init": init or {}}, **changes)
    return forklab.plan(study, store=folder / "store")


@pytest.mark.parametrize(
    ("lines", "cores", "init", "expected"),
    [
        ([H100], 16, None, (16, 16)),
        ([H100], 4, None, (4, 4)),
        ([H100, H100], 16, None, (16, 8)),
        (["16384, Default, [N/A]"], 16, None, (4, 4)),
        ([H100], 16, {"layers": 30, "width": 2048, "context": 2048}, (1, 1)),
        (["81559, Exclusive_Process, Disabled"] * 2, 16, None, (2, 1)),
        (["81559, Default, Enabled"], 16, None, (1, 1)),
        (["[N/A], Default, [N/A]"], 16, None, (1, 1)),
    ],
)
def test_jobs_per_gpu_follow_the_model_the_card_and_the_cores(tmp_path, cards, lines, cores, init, expected):
    cards(*lines, cores=cores)
    allocation = machine.allocate(wide_plan(tmp_path, init), None, 1)
    assert (allocation.jobs, allocation.jobs_per_gpu) == expected


def test_the_flags_set_the_jobs(tmp_path, cards):
    plan = wide_plan(tmp_path)
    cards()
    with pytest.raises(InputError, match="needs a GPU"):
        machine.allocate(plan, None, 1, 2)
    cards(H100, H100)
    for jobs, ranks, per_gpu, expected in [
        (3, 1, None, 3),
        (None, 1, 5, 10),
        (None, 2, None, 1),
        (2, 1, 4, 2),
    ]:
        assert machine.allocate(plan, jobs, ranks, per_gpu).jobs == expected
    with pytest.raises(InputError, match="--jobs 5 needs 5 places"):
        machine.allocate(plan, 5, 1, 2)
    with pytest.raises(InputError, match="local executor"):
        forklab.run(tmp_path / "study.json", jobs_per_gpu=2, executor="slurm")


def test_a_users_own_trainer_gets_a_whole_card(tmp_path, cards):
    cards(H100)
    plan = wide_plan(tmp_path, stages={"own": {"kind": "command", "run": "cp -r {input}/. {output}"}})
    assert machine.allocate(plan, None, 1).jobs == 1


def test_a_vllm_server_gets_a_whole_card(tmp_path, cards):
    cards(H100)
    assert machine.allocate(wide_plan(tmp_path, vllm={}), None, 1).jobs == 1


def test_the_shares_and_cudas_own_memory_fit_the_card(monkeypatch):
    given = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=80e9))
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, _: given.append(share))
    device.take_gpu_share(8)
    assert given == [pytest.approx(9e9 / 80e9)]


def fake_workers(monkeypatch, overflows):
    """Workers in this process. Returns the jobs that they are given."""
    jobs, turn = [], threading.Lock()

    def run(job):
        with turn:
            jobs.append(job)
            return Outcome("error", "Out of memory.", True) if overflows(job) else dispatch.execute(job)

    monkeypatch.setattr(
        "forklab.executors.worker.WorkerGroup", lambda *_: SimpleNamespace(run=run, stop=lambda: None)
    )
    return jobs


def test_a_node_that_overflows_its_share_gets_a_larger_one_and_the_same_bytes(
    tmp_path, cards, monkeypatch, capsys
):
    cards(H100)
    study = tiny_study(tmp_path, seeds=[0, 1])
    jobs = fake_workers(monkeypatch, lambda job: job.node.spec.heading() == "dpo" and job.jobs_per_gpu > 2)
    results = run_tiny(study, jobs=None, jobs_per_gpu=4, quiet=False)
    assert "does not fit in 1/4 of a GPU" in capsys.readouterr().err
    assert not results.failures and not any(job.retries for job in jobs)
    assert {run.training.placement["jobs_per_gpu"] for run in results.design.runs} == {4, 2}
    assert "different_placement" not in {alarm.kind for alarm in results.alarms}
    assert stored_files(tmp_path / "store") == stored_files(compute(study, tmp_path / "alone").store.root)


def test_ranks_that_run_out_of_memory_start_again_with_a_smaller_batch(tmp_path, cards, monkeypatch):
    cards(H100, H100)
    fake_workers(monkeypatch, lambda job: job.node.kind == "stage" and job.retries < 2)
    (run,) = run_tiny(one_stage_study(tmp_path, SFT), ranks=2).design.runs
    assert list(run.training.placement["halved_after"]) == [0]


def watch_steps(monkeypatch, fail=lambda step, size: None):
    """Returns each step that is tried, with its micro-batch. `fail` may give an error to raise in it."""
    tried, accumulate = [], loop.accumulate
    restore, state = loop.Checkpoints.restore, {}

    def restored(self, tensors):
        state["log"] = restore(self, tensors)
        return state["log"]

    def watched(learner, objective, batch, size):
        tried.append((len(state["log"]), size))
        if error := fail(*tried[-1]):
            raise error
        return accumulate(learner, objective, batch, size)

    monkeypatch.setattr(loop.Checkpoints, "restore", restored)
    monkeypatch.setattr(loop, "accumulate", watched)
    return tried


def test_a_retry_halves_from_the_failed_step_and_a_resumed_or_replayed_stage_repeats_it(
    tmp_path, monkeypatch, caplog
):
    study, errors = one_stage_study(tmp_path, SFT | {"micro_batch_tokens": 256}), {}
    tried = watch_steps(monkeypatch, lambda *where: errors.pop(where, None))
    errors[3, 256] = out_of_memory()
    whole = compute(study, tmp_path / "whole")
    assert tried == [(0, 256), (1, 256), (2, 256), (3, 256), (2, 256), (3, 128), (4, 128), (5, 128)]
    assert "ran out of memory. Trying again with 1/2" in caplog.text and device.fit_batch(8) == 8
    expected = weights(whole, "only")
    assert expected != weights(compute(study, tmp_path / "roomy"), "only")

    errors |= {(3, 256): out_of_memory(), (5, 128): KeyboardInterrupt()}
    with pytest.raises(KeyboardInterrupt):
        compute(study)
    tried.clear()
    assert weights(compute(study), "only") == expected and tried == [(4, 128), (5, 128)]

    (key,) = whole.stages
    whole.store.prune(whole.store.manifest(key))
    assert weights(compute(study, tmp_path / "whole"), "only") == expected


def test_compiled_rows_shrink_with_the_micro_batch(tmp_path, monkeypatch):
    monkeypatch.setattr(compiled, "compile_blocks", lambda *_, **__: None)
    monkeypatch.setattr("forklab.train.learner.compiled_code_fault", lambda *_: None)
    rows, errors = [], {(3, 256): out_of_memory()}
    monkeypatch.setattr(Learner, "backward", lambda self, *_, **__: record(self))

    def record(learner):
        rows.append(learner.policy.fixed_row.length)
        loss = sum(weight.sum() for weight in learner.weights().values())
        loss.backward()
        return {"loss": loss.detach()}

    watch_steps(monkeypatch, lambda *where: errors.pop(where, None))
    compute(one_stage_study(tmp_path, SFT | {"micro_batch_tokens": 256, "compile": True}))
    assert rows[0] > 128 >= rows[-1]


def test_retries_that_do_not_help_lose_no_work_and_leave_no_trace(tmp_path, monkeypatch):
    study, full = one_stage_study(tmp_path, SFT | {"micro_batch_tokens": 256}), [True]
    tried = watch_steps(monkeypatch, lambda step, size: full and step == 4 and out_of_memory())
    with pytest.raises(AssertionError, match="Out of memory, even with 1/64"):
        compute(study)
    full.clear()
    tried.clear()
    resumed = compute(study)
    assert tried == [(4, 256), (5, 256)]
    assert weights(resumed, "only") == weights(compute(study, tmp_path / "roomy"), "only")


def test_a_retry_in_one_arm_raises_an_alarm(tmp_path, monkeypatch):
    evals = {"loss": {"kind": "loss", "data": "web", "after": ["window"], "seq_len": 32}}
    study = tiny_study(tmp_path, {"evals": evals, "contrasts": {}})
    errors, sizes, micro_batches = [out_of_memory()], [], Scorer.micro_batches
    watch_steps(monkeypatch, lambda *_: errors and errors.pop())

    def once_too_large(self, groups):
        sizes.append(len(list(micro_batches(self, groups, 128))))
        if len(sizes) == 1:
            raise out_of_memory()
        return micro_batches(self, groups, 128)

    monkeypatch.setattr(Scorer, "micro_batches", once_too_large)
    results = run_tiny(study)
    (alarm,) = (alarm for alarm in results.alarms if alarm.kind == "different_placement")
    assert "window of safety (never halved, against halved at step 1)" in str(alarm)
    assert "the eval loss" in str(alarm)
    assert not results.failures and sizes[1] > sizes[0] == sizes[2]


def test_a_parent_is_hashed_once_a_run_and_damage_is_still_caught(tmp_path, monkeypatch):
    hashed, digest = [], store_module.file_digest
    monkeypatch.setattr(store_module, "_HASH_ONCE_BYTES", 0)
    monkeypatch.setattr(store_module, "file_digest", lambda path: hashed.append(path) or digest(path))
    study = tiny_study(tmp_path, {"arms": {}, "contrasts": {}})
    run_tiny(study)
    assert sum(path.name == "model.safetensors" for path in hashed) == 4  # The base and three stages.

    this_run = store_module.Store(tmp_path / "store", run_id="this")
    manifest = this_run.manifest(next(key for key in this_run.stored_keys() if key.startswith("stage")))
    file = this_run.path(manifest.key) / "model.safetensors"
    hashed.clear()
    assert this_run.damage(manifest) is None and this_run.damage(manifest) is None
    assert hashed.count(file) == 1
    status = file.stat()
    with file.open("r+b") as opened:
        opened.write(b"damage")
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert this_run.damage(manifest) == "model.safetensors was altered"
