"""The benchmark's bookkeeping, and that its checks can fail. Nothing here asserts a speed."""

import itertools
import json
import subprocess
import sys
import time
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

import forklab
from forklab.errors import InputError, NodeError
from forklab.gpu_check import numbers, race, studies, targets
from forklab.gpu_check.check import check_device
from forklab.gpu_check.generated import OLMO_2_1B, SMALL, generated_workload, random_model
from forklab.gpu_check.parts import PARTS, RACES, parse_parts
from forklab.gpu_check.peers import least_padded
from forklab.gpu_check.race import agreement, summarise
from forklab.gpu_check.workload import TimedRow, TimedWork
from forklab.planning.estimate import study_cost

WORK = TimedWork("sft", "sft", "model", "bf16", [[TimedRow([1], ([2],))]] * 3)


def timing(seconds, loss=2.0, grad_norm=1.0):
    step = {"tokens": 100, "peak": 2e9, "loss": loss, "grad_norm": grad_norm, "not_taken": {}}
    return race.Timing([step | {"seconds": each} for each in (60, seconds, seconds)])


def test_the_peer_is_the_fastest_trl_that_did_the_same_work():
    timings = {
        "forklab": timing(1),
        "trl+liger": timing(2),
        "trl+liger+compile": timing(1.5),
        "trl+compile": race.Timing(failure="it did not finish"),
        "trainer": timing(1.2),
    }
    result = summarise(WORK, timings, share_per_token=0.004)
    assert (result["peer"], result["ratio"], result["passed"]) == ("trl+liger+compile", 1.5, True)
    assert result["contenders"]["forklab"]["utilisation"] == pytest.approx(0.4)
    for wrong in ({"loss": 3.0}, {"grad_norm": 2.0}, {"loss": float("nan")}):
        result = summarise(WORK, timings | {"trl+liger+compile": timing(0.1, **wrong)}, 1)
        assert (result["peer"], result["passed"]) == ("trl+liger", False)
    assert summarise(WORK, {"forklab": timing(1), "trainer": timing(2)}, 1)["ratio"] is None
    assert not summarise(WORK, timings | {"forklab": race.Timing(failure="error")}, 1)["passed"]


def test_decoders_that_give_other_tokens_do_not_agree():
    work, ours = replace(WORK, task="generate", random_weights=True), [{"replies": [[1, 2], [3, 4]]}]
    assert agreement(work, ours, [{"replies": [[1, 9], [3, 9]]}])[0]
    assert not agreement(work, ours, [{"replies": [[9, 2], [9, 4]]}])[0]


@pytest.mark.parametrize(
    ("absent", "peers", "named"),
    [
        (None, ["trl+liger", "trl+compile", "trainer"], None),
        ("liger_kernel", ["trl", "trl+compile", "trainer"], "Liger is not installed"),
        ("trl", ["trainer"], "TRL is not installed"),
    ],
)
def test_a_missing_peer_is_named_with_its_extra(monkeypatch, absent, peers, named):
    monkeypatch.setattr(race, "find_spec", lambda name: None if name == absent else True)
    found, missing = race.peers_for(WORK, "cuda")
    assert found == peers and len(missing) == bool(named)
    assert all(named in sentence and "'.[gpu-check]'" in sentence for sentence in missing)


def test_on_a_gpu_a_contender_that_fails_hangs_or_overflows_stops_no_other(monkeypatch):
    def start(name, work, folder, halvings):
        code = {"hangs": "import time; time.sleep(600)", "fails": "raise SystemExit('broken')"}.get(
            name, "print('{}\\n' * 3, end='')" if halvings == 2 else "raise SystemExit('CUDA out of memory')"
        )
        monkeypatch.setattr(race, "_CONTENDER_SECONDS", 0.1 if name == "fails" else 600)  # For the next one.
        with (folder / f"{name}.log").open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            return subprocess.Popen([sys.executable, "-c", code], text=True, **pipes)

    monkeypatch.setattr(race, "_start", start)
    timings = race.race(WORK, ["fails", "hangs", "large"], "cuda")
    assert timings["fails"].failure == "broken" and "did not finish" in timings["hangs"].failure
    assert timings["large"] == race.Timing([{}] * 3, halvings=2)


@pytest.mark.parametrize("seed", range(10))
def test_the_peers_passes_have_the_least_padding(seed):
    lengths = sorted(np.random.default_rng(seed).integers(1, 20, 8).tolist(), reverse=True)

    def padded(passes):
        return [len(rows) * lengths[rows[0]] for rows in passes]

    cuts = ([0, *inner, 8] for inner in itertools.combinations(range(1, 8), 2))
    every = ([range(*pair) for pair in itertools.pairwise(cut)] for cut in cuts)
    least = min((sum(padded(passes)) for passes in every if max(padded(passes)) <= 40), default=None)
    found = least_padded(lengths, 3, 40)
    assert (found and sum(padded(found))) == least
    assert not found or [row for rows in found for row in rows] == list(range(8))


def test_the_full_size_workload_has_its_stated_size(tmp_path):
    model = random_model(OLMO_2_1B, "meta")
    model.config.save_pretrained(tmp_path)
    assert model.num_parameters() == pytest.approx(1.48e9, rel=0.01)
    work = generated_workload("pretrain", OLMO_2_1B, tmp_path)
    lengths = np.array([row.length for step in work.steps for row in step])
    assert lengths.sum() / len(work.steps) == pytest.approx(65_536, rel=0.1)
    assert lengths.max() == 2048 and np.median(lengths) < 0.8 * lengths.mean()
    full_rows = replace(work, steps=[[TimedRow([0], ([0] * 2047,))]])
    assert full_rows.flops_per_token() == pytest.approx(
        6 * (16 * 16 * 2048**2 + 100_352 * 2048) + 12 * 16 * 2048 * 2048, rel=1e-3
    )


def test_long_replies_have_uneven_lengths(tmp_path):
    work = generated_workload("decode-long", OLMO_2_1B, tmp_path)
    reach_the_limit = (1 - len(work.stop_ids) / OLMO_2_1B.vocab) ** work.new_tokens
    assert work.new_tokens == 1024 and reach_the_limit == pytest.approx(1 / 12, rel=0.05)
    ours = [{"replies": [[1] * 100, [2] * 700]}]
    assert agreement(work, ours, [{"replies": [[3] * 380] * 2}])[0]
    assert not agreement(work, ours, [{"replies": [[3] * 1024] * 2}])[0]


def test_the_cell_of_fates_has_its_stated_size(tmp_path):
    work = study_cost(forklab.plan(studies.write_fates(tmp_path, False), store=tmp_path / "store")).stages
    assert (len(work), sum(each.steps for each in work.values())) == (21, 90_000)


@pytest.mark.parametrize(
    ("peer", "timed", "met"),
    [
        ("trl+liger", timing(1.8), True),
        ("trl+liger", timing(1.699), False),
        ("trl+liger", race.Timing([step | {"peak": 1e9} for step in timing(3).steps]), False),
        ("trl+liger", timing(3, loss=9), None),
        ("trl+liger", race.Timing(failure="out of memory"), None),
        ("trl", timing(3), None),
    ],
)
def test_a_target_needs_its_speed_its_memory_and_its_own_peer(peer, timed, met):
    assert targets.race_verdict("sft", summarise(WORK, {"forklab": timing(1), peer: timed}, 1)).met is met


@pytest.mark.parametrize(
    ("outcome", "allowed", "met"),
    [
        (54, 70, True),
        (56, 70, False),
        (studies.OutOfTime(), 70, False),
        (studies.OutOfTime(), 30, None),
        (NodeError(), 70, False),
    ],
)
def test_a_study_that_was_stopped_early_has_not_missed_its_target(monkeypatch, outcome, allowed, met):
    monkeypatch.setattr(targets, "run_study", Mock(side_effect=[outcome]))
    assert targets.study_verdict("study", 55, None, time.monotonic() + allowed).met is met


@pytest.mark.parametrize(
    ("full", "met"), [({"stage-1": "a"}, True), ({"stage-1": "b"}, False), ({"data-1": "d"}, None)]
)
def test_the_same_bytes_need_a_stage_in_both_stores(monkeypatch, tmp_path, full, met):
    stores = {"one": {"stage-1": "a", "data-1": "d"}, "full": full}
    monkeypatch.setattr(
        targets, "stored_files", lambda root: {(k, "f"): v for k, v in stores[root.name].items()}
    )
    assert targets.bytes_verdict(tmp_path, lambda: 1).met is met


def test_an_unknown_part_is_refused():
    assert parse_parts(["study,sft"]) == ["sft", "study"] and parse_parts(["all"]) == list(PARTS)
    with pytest.raises(InputError, match="Did you mean 'decode-32'"):
        parse_parts(["decode32"])


def test_a_sampler_that_reads_another_context_fails_the_check(monkeypatch):
    sample = numbers.sample

    def forgetful(scorer, prompts, *rest):
        return sample(scorer, [prompt[-40:] for prompt in prompts], *rest)

    monkeypatch.setattr(numbers, "sample", forgetful)
    result = numbers.check_numbers("cpu")
    assert not result["decoding_agrees"] and not result["passed"]
    assert result["fast_paths"]["CUDA graphs"].startswith("not taken: ")


@pytest.mark.slow
@pytest.mark.parametrize("part", [part for part in PARTS if part != "checks"])
def test_every_part_runs_on_a_cpu_with_a_tiny_model(monkeypatch, part):
    monkeypatch.setenv("FORKLAB_DEVICE", "cpu")
    result = check_device("cpu", SMALL, parts=[part], seeds=2)
    assert result["passed"], json.dumps(result)
    assert result["parts"][part][
        "peer" if part in RACES else "full_seconds" if part == "fates" else "same_bytes"
    ]
