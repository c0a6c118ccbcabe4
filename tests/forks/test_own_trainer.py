"""A `command` as a full stage: its params, its snapshots and its curve."""

import json
from pathlib import Path

import pytest
import torch
from support.studies import checkpoint, compute, one_stage_study, run_tiny, tiny_study

import forklab
from forklab.errors import InputError
from forklab.model.load import load_model
from forklab.study.load import load_study
from forklab.study.trainer_state import read_trainer_state

# It imports nothing heavy. After n steps every weight is the parent's times rate ** n.
TRAINER = """
import array, json, pathlib, shutil, sys
source, output, rate = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2]), float(sys.argv[3])
content = (source / "model.safetensors").read_bytes()
start = 8 + int.from_bytes(content[:8], "little")
for step in (2, 4, 6):
    folder = output / f"checkpoint-{step}"
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    scaled = array.array("f", (value * rate**step for value in array.array("f", content[start:])))
    (folder / "model.safetensors").write_bytes(content[:start] + scaled.tobytes())
    log = [{"step": at, "loss": 1 / at, "learning_rate": rate} for at in range(1, step + 1)]
    state = {"global_step": step, "max_steps": 6, "num_input_tokens_seen": 50 * step, "log_history": log}
    (folder / "trainer_state.json").write_text(json.dumps(state))
"""
STAGE = {"kind": "command", "run": "{python} trainer.py {input} {output} {rate}", "params": {"rate": 0.9}}


def study_with(folder, later=None, **changes):
    (folder / "trainer.py").write_text(TRAINER)
    sections = {"stages": {"own": STAGE} | (later or {}), "arms": {}, "evals": {}, "contrasts": {}}
    return tiny_study(folder, sections | changes)


def test_a_swept_param_gives_snapshots_curves_steps_and_tokens(tmp_path):
    evals = {"moved": {"kind": "update_norm", "every": {"own": 2}}}
    contrasts = {"early": {"kind": "level", "eval": "moved", "at": "own@2", "value": 0}}
    study = study_with(tmp_path, sweep={"own.params.rate": [0.9, 0.5]}, evals=evals, contrasts=contrasts)
    results = run_tiny(study)
    assert {(m.arm, m.stage): m.value for m in results.metrics if m.metric == "update_norm"} == {
        (f"main[rate={rate}]", stage): pytest.approx(1 - rate**step, abs=1e-6)
        for rate in (0.9, 0.5)
        for stage, step in (("own@0", 0), ("own@2", 2), ("own@4", 4), ("own", 6))
    }
    assert [row.estimate for row in results.contrasts] == pytest.approx([0.19, 0.75])
    run = results.design.runs[0]
    assert (run.training.steps, run.training.tokens, run.log[3]) == (
        6,
        300,
        {"step": 4, "loss": 0.25, "lr": 0.9},
    )
    charts = {path.stem for path in (tmp_path / "out").rglob("*.svg")}
    assert charts >= {"training-own", "during-own-moved", "during-own-moved-tokens"}
    assert not forklab.plan(study, store=tmp_path / "store").pending


@pytest.mark.parametrize("step", [2, 6])
def test_a_stage_forks_from_a_checkpoint_even_one_that_was_deleted(tmp_path, step):
    study = study_with(tmp_path, {"fork": STAGE | {"at_step": step}})
    for _ in range(2):
        made = compute(study)
        keys = made.arms[0].checkpoints[0]
        base, fork = (load_model(made.store.path(keys[name])).lm_head.weight for name in ("base", "fork"))
        assert torch.allclose(fork, base * 0.9 ** (step + 6))
        made.store.discard(keys["fork"])
        made.store.prune(made.store.manifest(made.nodes[keys["fork"]].inputs["parent"]))


def test_a_commands_checkpoints_can_be_averaged(tmp_path):
    made = compute(study_with(tmp_path, {"mean": {"kind": "average", "of": ["own@2", "own@4"]}}))
    base, mean = (load_model(checkpoint(made, name)).lm_head.weight for name in ("base", "mean"))
    assert torch.allclose(mean, base * (0.9**2 + 0.9**4) / 2)


@pytest.mark.parametrize(("flag", "name"), [("--password", "pw"), ("--x", "db_password")])
def test_a_secret_in_params_is_refused(tmp_path, flag, name):
    stage = {"kind": "command", "run": f"train {flag} {{{name}}}", "params": {name: "hunter2"}}
    with pytest.raises(InputError, match="looks like a secret") as error:
        load_study(one_stage_study(tmp_path, stage))
    assert "hunter2" not in str(error.value)


def test_a_checkpoint_that_the_command_did_not_save_is_named(tmp_path):
    results = run_tiny(study_with(tmp_path, {"fork": STAGE | {"at_step": 3}}, keep="final"))
    assert "left no checkpoint-3 in {output}. It saved steps 2, 4 and 6." in results.failures[0].message
    assert not list((tmp_path / "store/nodes").glob("snapshot-*/*.safetensors"))


def test_params_fill_the_command_and_the_files_that_they_name_are_hashed(tmp_path):
    run = "train --data={data} --layers {layers} --fast {fast} ${data} {seed}"
    stage = {"kind": "command", "run": run, "params": {"data": "my data.txt", "layers": [1, 2], "fast": True}}
    study, keys = one_stage_study(tmp_path, stage), set()
    words = load_study(study).arms[0].recipe.stages["only"].words()
    assert words == [
        "train",
        "--data=my data.txt",
        "--layers",
        "1",
        "2",
        "--fast",
        "true",
        "${data}",
        "{seed}",
    ]
    for text in ("one", "two"):
        (tmp_path / "my data.txt").write_text(text)
        keys |= forklab.plan(study, store=tmp_path / "store").stages.keys()
    assert len(keys) == 2


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"rat": 1}, "'rat', which would change nothing.*rate"),
        ({"seed": 1}, "itself"),
        ({"rate": None}, "under `params`"),
    ],
)
def test_params_that_do_not_fit_the_command_are_refused(tmp_path, params, words):
    with pytest.raises(InputError, match=words):
        load_study(study_with(tmp_path, arms={"a": {}, "b": {"own": {"params": params}}}))


@pytest.mark.parametrize(("counts", "tokens"), [({1: 10, 2: 20}, 20), ({1: 10}, None), ({1: 10, 2: 5}, None)])
def test_trls_tokens_count_only_at_the_step_and_without_a_restart(tmp_path, counts, tokens):
    log = [{"step": step, "loss": 1, "num_tokens": count} for step, count in counts.items()]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"global_step": 2, "log_history": log}))
    assert read_trainer_state(tmp_path).tokens == tokens


@pytest.mark.slow
def test_the_example_with_trl_is_swept_over_its_rate(tmp_path):
    study = Path(__file__).parents[2] / "examples/own-code.yaml"
    settings = {"sweep": {"sft.params.lr": [1e-3, 1e-2]}, "arms": {}}
    results = forklab.run(
        study, set=settings, out=tmp_path / "out", store=tmp_path / "store", jobs=1, quiet=True
    )
    slow, fast = (run for run in results.design.runs if run.stage == "sft")
    assert [run.log[0]["lr"] for run in (slow, fast)] == pytest.approx([1e-3, 1e-2])
    assert fast.training.steps == len(fast.log) == 60 and fast.training.tokens > 0
    assert fast.log[-1]["loss"] < slow.log[-1]["loss"] < slow.log[0]["loss"]
    assert list((tmp_path / "out").rglob("training-sft.svg"))
