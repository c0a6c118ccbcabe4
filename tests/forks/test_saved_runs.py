"""`checkpoints`: runs that were trained elsewhere."""

import json
import os
import shutil
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from scipy import stats
from support.hub_server import serving_hub
from support.models import save_tiny, tiny_renderer
from support.studies import checkpoint, compute, run_tiny, weights, write_jsonl
from support.trl_runs import STUDY, sentences, train_with_trl
from transformers import AutoModelForCausalLM, AutoTokenizer

import forklab
from forklab import cli
from forklab.errors import InputError
from forklab.model.load import load_model
from forklab.nodes.dispatch import Job, execute
from forklab.runner.collect import collect
from forklab.runner.looks import write_interim
from forklab.stats.results import summarise
from forklab.study.load import load_study

PATTERN = "runs/{arm}-s{seed}/checkpoint-{step}"
SFT = {"kind": "sft", "data": "chats", "steps": 2, "lr": 1e-2}


def save(folder, name, last=None):
    """A model of its own for each name. `last` is the `max_steps` of a trainer's state."""
    path = save_tiny(folder / name, seed=zlib.crc32(name.encode()), num_hidden_layers=1)
    if last:
        step = int(name.rpartition("-")[2])
        log = [{"step": at, "loss": 1 / at, "num_tokens": 100.0 * at} for at in range(1, step + 1)]
        state = {"global_step": step, "max_steps": last, "log_history": log}
        (path / "trainer_state.json").write_text(json.dumps(state))
    return path


def save_runs(folder, last=None, **runs):
    """Takes the steps of each run, as in `a_s0=[1, 2]`."""
    for run, steps in runs.items():
        for step in steps:
            save(folder, f"runs/{run.replace('_', '-')}/checkpoint-{step}", last)


def study_in(folder, checkpoints=PATTERN, **changes):
    chats = [{"prompt": f"Say {n}", "completion": str(n)} for n in range(6)]
    content = {
        "name": "mine",
        "checkpoints": checkpoints,
        "precision": "fp32",
        "data": {
            "test": {"path": write_jsonl(folder / "test.jsonl", sentences(range(6)))},
            "chats": {"path": write_jsonl(folder / "chats.jsonl", chats)},
        },
        "evals": {"loss": {"kind": "loss", "data": "test"}},
        "contrasts": {"end": {"kind": "difference", "eval": "loss", "at": "train"}},
    }
    (folder / "study.json").write_text(json.dumps(content | changes))
    return folder / "study.json"


def results_of(study):
    return summarise(collect(compute(study), {}))


def losses(results):
    return {(m.arm, m.seed, m.stage): m.value for m in results.metrics if m.metric == "loss"}


def pending_evals(study):
    made = forklab.plan(study, store=study.parent / "store")
    return sorted(node.label for node in made.pending.values() if node.kind == "eval")


def loss_by_transformers(folder, numbers=range(6)):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    rows = [
        torch.tensor([[*tokenizer(row["text"]).input_ids, tokenizer.eos_token_id]])
        for row in sentences(numbers)
    ]
    with torch.no_grad():
        return np.average(
            [model(ids, labels=ids).loss for ids in rows], weights=[ids.numel() - 1 for ids in rows]
        )


def test_every_run_counts_and_only_new_or_changed_checkpoints_are_evaluated(tmp_path):
    save_runs(
        tmp_path, 2, **{f"{arm}_s{seed}": [1, 2] for arm, n in (("a", 2), ("b", 3)) for seed in range(n)}
    )
    early = {"kind": "difference", "eval": "loss", "at": "train@1"}
    late = {"end": early | {"at": "train"}, "early": early, "both": early | {"at": "train@last2"}}
    study = study_in(tmp_path, contrasts=late)
    results = results_of(study)
    found = losses(results)
    assert found["b", 2, "train@1"] == pytest.approx(
        loss_by_transformers(tmp_path / "runs/b-s2/checkpoint-1"), 1e-5
    )
    for row, steps in zip(results.contrasts, ([2], [1], [1, 2]), strict=True):
        a, b = (
            [v for (who, _, at), v in found.items() if who == arm and at in [f"train@{s}" for s in steps]]
            for arm in "ab"
        )
        assert row.estimate == pytest.approx(np.mean(b) - np.mean(a))
        assert row.low is not None and not [text for text in row.caveats if "seed" in text]
    assert not {alarm.kind for alarm in results.alarms} & {"missing_cells", "unfinished_checkpoints"}
    assert not list((tmp_path / "store").rglob("*.safetensors"))
    assert results.design.runs[0].tokens_at == {1: 100, 2: 200}

    assert pending_evals(study) == []
    save_runs(tmp_path, 2, a_s7=[1])
    changed = tmp_path / "runs/b-s0/checkpoint-1/model.safetensors"
    before = changed.stat()
    changed.write_bytes((save(tmp_path, "other") / "model.safetensors").read_bytes())
    os.utime(changed, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert pending_evals(study) == ["a/seed 7/train@1: loss", "b/seed 0/train@1: loss"]
    shutil.move(tmp_path / "runs", tmp_path / "moved")
    moved = study_in(tmp_path, PATTERN.replace("runs", "moved"))
    assert len(pending_evals(moved)) == 2
    assert losses(results_of(moved))["b", 0, "train@1"] == pytest.approx(
        loss_by_transformers(tmp_path / "other"), 1e-5
    )


def test_a_checkpoint_that_changes_after_the_plan_gives_no_number(tmp_path):
    save_runs(tmp_path, a_s0=[1])
    study = study_in(tmp_path)
    made = compute(study)
    key = made.evals.cells[0].key
    sent = Job(made.nodes[made.nodes[key].inputs["model"]], "store", "folder")
    assert Job.from_json(json.loads(json.dumps(sent.to_json()))) == sent
    made.store.discard(key)
    save_tiny(tmp_path / "runs/a-s0/checkpoint-1", seed=5, num_hidden_layers=1)
    job = Job.from_json(
        json.loads(json.dumps(Job(made.nodes[key], str(made.store.root), str(tmp_path)).to_json()))
    )
    assert "has changed or gone since the study was planned" in execute(job).message
    assert made.store.find(key) is None


def test_a_second_plan_reads_no_weights(tmp_path, monkeypatch):
    import forklab.store.store as module

    save_runs(tmp_path, a_s0=[1, 2])
    study, read, digest = study_in(tmp_path), [], module.file_digest
    monkeypatch.setattr(module, "_CLOCK_TICK_SECONDS", 0)
    monkeypatch.setattr(module, "file_digest", lambda path: read.append(path.name) or digest(path))
    module.Store(tmp_path / "store").create()
    for _ in range(2):
        forklab.plan(study, store=tmp_path / "store")
        assert read.count("model.safetensors") == 2
    monkeypatch.setattr("forklab.planning.models._LARGE_BYTES", 50_000)
    assert forklab.plan(study, store=tmp_path / "none").unresolved == ("the checkpoints",)
    assert read.count("model.safetensors") == 2


def cut(name):
    return lambda folder: os.truncate(folder / name, (folder / name).stat().st_size // 2)


def without(name):
    return lambda folder: (folder / name).unlink()


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (cut("model.safetensors"), "its model.safetensors is cut short"),
        (cut("config.json"), "its config.json is cut short"),
        (cut("trainer_state.json"), "its trainer_state.json is cut short"),
        (without("model.safetensors"), "it has no safetensors weights"),
        (without("tokenizer.json"), "it lacks tokenizer.json"),
        (without("trainer_state.json"), "it lacks trainer_state.json"),
        (
            lambda folder: (folder / "model.safetensors").rename(folder / "model-00001-of-00002.safetensors"),
            "it lacks model.safetensors.index.json",
        ),
    ],
)
def test_a_half_written_checkpoint_is_passed_over_and_named(tmp_path, spoil, words):
    save_runs(tmp_path, 9, a_s0=[1, 2])
    spoil(tmp_path / "runs/a-s0/checkpoint-2")
    study = load_study(study_in(tmp_path))
    assert list(study.arms[0].runs[0].steps) == [1]
    assert study.checkpoint_notes[0] == f"Passed over runs/a-s0/checkpoint-2: {words}."


@pytest.mark.parametrize(
    ("last", "runs", "ends", "note"),
    [
        (
            3,
            {"a_s0": [3], "a_s1": [3], "a_s2": [2], "b_s0": [2, 3]},
            [3, 3, None, 3],
            "a-s2/checkpoint-{step} has come to step 2",
        ),
        (9, {"a_s0": [1, 2, 3], "b_s0": [1, 2]}, [2, 2], "`train` stands for step 2"),
        (9, {"a_s0": [2], "b_s0": [2]}, [2, 2], "`train` stands for step 2"),
        (None, {"a_s0": [1, 2, 3], "b_s0": [1, 2]}, [2, 2], "`train` stands for step 2"),
        (None, {"a_s0": [2], "b_s0": [2]}, [2, 2], ""),
        (None, {"a_s0": [2], "b_s0": [3]}, [2, 3], "no step in common"),
        (2, {"a_s0": [1, 2], "b_s0": [2, 4]}, [2, 4], ""),
    ],
)
def test_which_checkpoint_stands_for_the_stage(tmp_path, last, runs, ends, note):
    save_runs(tmp_path, last, **runs)
    study = load_study(study_in(tmp_path))
    assert [run.end for arm in study.arms for run in arm.runs.values()] == ends
    assert note in " ".join(study.checkpoint_notes) and bool(note) == bool(study.checkpoint_notes)


def test_a_run_that_lags_is_compared_only_at_its_own_steps_and_trained_no_further(tmp_path):
    save_runs(tmp_path, 2, a_s0=[1, 2], a_s1=[1, 2], a_s2=[1], b_s1=[1, 2], b_s5=[1, 2])
    study = study_in(tmp_path, stages={"sft": SFT})
    results = run_tiny(study)
    assert {at for arm, seed, at in losses(results) if (arm, seed) == ("a", 2)} == {"train@1"}
    assert not results.failures
    assert "a-s2" in next(alarm.message for alarm in results.alarms if alarm.kind == "unfinished_checkpoints")
    assert {path.stem for path in (tmp_path / "out").rglob("during-*.svg")} == {
        "during-train-loss",
        "during-train-loss-tokens",
    }
    with pytest.raises(InputError, match=r"It lies at .*b-s1/checkpoint-2"):
        forklab.export(tmp_path / "out", tmp_path / "model", arm="b", stage="train")
    assert load_model(forklab.export(tmp_path / "out", tmp_path / "model", arm="b"))


def test_names_as_people_write_them(tmp_path):
    for name in ("my-sft-s1", "my-sft-s1-old", "lr0.01-s02", "baseline-s1"):
        save(tmp_path, f"runs [v2]/{name}")
    study = load_study(study_in(tmp_path, "./runs [v2]/{arm}-s{seed}/"))
    assert {arm.name: (arm.control, study.seeds(arm.name)) for arm in study.arms} == {
        "baseline": (None, (1,)),
        "lr0_01": ("baseline", (2,)),
        "my-sft": ("baseline", (1,)),
    }
    assert "my-sft-s1-old: its seed is no number" in study.checkpoint_notes[0]
    save(tmp_path, "words/large")
    (first,) = load_study(study_in(tmp_path, f"{tmp_path}/words/{{seed}}")).seeds()
    save(tmp_path, "words/aux")
    assert load_study(study_in(tmp_path, "words/{seed}")).arms[0].runs[first].name == "words/large"


def test_a_later_stage_trains_as_it_would_from_that_folder_as_a_base(tmp_path):
    save_runs(tmp_path, a_s0=[1, 2])
    changes = {"stages": {"sft": SFT}, "sweep": {"sft.at_step": [1, 2]}, "seeds": [0, 1], "precision": "auto"}
    made = compute(study_in(tmp_path, "runs/a-s0/checkpoint-{step}", **changes))
    assert write_interim(made, tmp_path / "out")
    alone = study_in(
        tmp_path,
        None,
        base="runs/a-s0/checkpoint-1",
        stages={"sft": SFT},
        seeds=[1],
        contrasts={},
        precision="auto",
    )
    assert weights(made, "sft", 0, 1) == weights(compute(alone), "sft", 0, 1) != weights(made, "sft", 1, 1)


def test_a_trend_along_the_checkpoints_counts_every_run(tmp_path):
    save_runs(tmp_path, a_s0=[1, 2], a_s1=[1, 2], b_s2=[1, 2], b_s3=[1, 2], b_s4=[1, 2])
    trend = {"kind": "trend", "eval": "loss", "at": "sft", "over": "at_step"}
    evals = {"loss": {"kind": "loss", "data": "test", "after": "sft"}}
    changes = {"stages": {"sft": SFT | {"skip": True}}, "sweep": {"sft.at_step": [1, 2]}}
    results = results_of(study_in(tmp_path, contrasts={"trend": trend}, evals=evals, **changes))
    a, b = (
        [
            loss_by_transformers(run / "checkpoint-2") - loss_by_transformers(run / "checkpoint-1")
            for run in tmp_path.glob(f"runs/{arm}-*")
        ]
        for arm in "ab"
    )
    assert results.contrasts[0].estimate == pytest.approx(np.mean(b) - np.mean(a), abs=1e-5)


def test_runs_with_different_tokenizers_are_compared_per_byte(tmp_path):
    save_runs(tmp_path, a_s0=[1])
    save_tiny(tmp_path / "runs/b-s0/checkpoint-1", renderer=tiny_renderer(extra_tokens=["<x>"]))
    assert forklab.plan(study_in(tmp_path), store=tmp_path / "store").evals.metrics == {
        "loss": "bits_per_byte"
    }


def test_checkpoints_can_be_averaged(tmp_path):
    save_runs(tmp_path, a_s0=[1, 2, 3])
    made = compute(
        study_in(
            tmp_path, stages={"mean": {"kind": "average", "last": 2, "every": 2}}, evals={}, contrasts={}
        )
    )
    first, third, mean = (
        load_model(folder).lm_head.weight
        for folder in (
            *(tmp_path / f"runs/a-s0/checkpoint-{step}" for step in (1, 3)),
            checkpoint(made, "mean"),
        )
    )
    assert torch.allclose(mean, (first + third) / 2)


def test_adapters_are_measured_and_trained_on_as_their_merged_models(tmp_path):
    import peft

    base, config = (
        save(tmp_path, "base"),
        peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False),
    )
    adapted = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    adapted.save_pretrained(tmp_path / "runs/a-s0/checkpoint-1")
    adapted.merge_and_unload().save_pretrained(shutil.copytree(base, tmp_path / "runs/b-s0/checkpoint-1"))
    evals = {"loss": {"kind": "loss", "data": "test"}, "moved": {"kind": "update_norm", "against": "base"}}
    results = results_of(study_in(tmp_path, base="base", evals=evals, stages={"sft": SFT}))
    values = {(m.arm, m.stage, m.metric): m.value for m in results.metrics}
    for stage in ("train", "sft"):
        for metric in ("loss", "update_norm"):
            assert values["a", stage, metric] == pytest.approx(values["b", stage, metric], 1e-4)
    assert values["a", "train", "update_norm"] > 0.01
    assert not list((tmp_path / "store/work").rglob("*.safetensors"))


def test_the_hubs_branches_give_the_seeds_and_steps(tmp_path, monkeypatch):
    branches = dict.fromkeys(
        ("main", "step5-seed-default", "step10-seed-default", "step5-seed-aux-2"), tmp_path
    )
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    with serving_hub({"lab/model": branches}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        (arm,) = load_study(study_in(tmp_path, "lab/model@step{step}-seed-{seed}")).arms
        with pytest.raises(InputError, match="does not give the model 'lab/other'"):
            load_study(study_in(tmp_path, "lab/other@step{step}"))
    assert {run.name: list(run.steps) for run in arm.runs.values()} == {
        "lab/model@step{step}-seed-default": [5, 10],
        "lab/model@step{step}-seed-aux-2": [5],
    }


@pytest.mark.slow
def test_revisions_on_the_hub(tmp_path):
    repositories = {
        f"lab/{arm}": {name: save(tmp_path, f"{arm}/{name}") for name in ("main", "step5-x", "step10-y")}
        for arm in "ab"
    }
    pattern = {"model": "lab/{arm}", "revision": "step{step}-*", "arms": ["a", "b"], "tokens_per_step": "1k"}
    study = study_in(tmp_path, pattern)
    words = [sys.executable, "-m", "forklab", "run", study.name, "--jobs", "1"]
    with serving_hub(repositories, digests=True) as hub:
        online = {k: v for k, v in os.environ.items() if not k.endswith("_OFFLINE")}
        online |= {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(tmp_path / "hf"),
            "HF_HUB_CACHE": str(tmp_path / "hf/hub"),
        }
        for environment in (online, online | {"HF_HUB_OFFLINE": "1"}):
            done = subprocess.run(
                [*words, "--store", "store"], cwd=tmp_path, env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
    metrics = json.loads((tmp_path / "runs/mine/results.json").read_text())["metrics"]
    found = {(m["arm"], m["stage"]): m["value"] for m in metrics if m["metric"] == "loss"}
    assert len(found) == 6
    assert found["b", "train@5"] == pytest.approx(loss_by_transformers(tmp_path / "b/step5-x"), 1e-5)
    assert not list((tmp_path / "store").rglob("*.safetensors"))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"checkpoints": "runs/{recipe}"}, "{recipe} is unknown"),
        ({"checkpoints": "runs/{arm}/x/{step}"}, "nothing in .* matches"),
        ({"checkpoints": "runs/{arm}-s{seed}"}, "add /checkpoint-{step}"),
        ({"checkpoints": "runs/*/checkpoint-{step}"}, "would both be the same arm and seed"),
        ({"arms": {"a": {}, "c": {}}}, "no checkpoint of the arm 'c'"),
        ({"arms": {"a": {"train": {"skip": True}}}}, "no arm can change it"),
        ({"seeds": [4]}, "no run has the seed 4"),
        ({"until": {"max_seeds": 5}}, "cannot add seeds"),
        ({"stages": {"train": SFT}}, "Choose another"),
        ({"stages": {"sft": SFT | {"from": "base"}}}, "start from 'train'"),
        ({"stages": {"sft": SFT | {"at_step": 7}}}, "no run of a has a whole checkpoint at step 7"),
        ({"sweep": {"train.skip": [True]}}, "no arm or sweep can change it"),
        ({"evals": {"loss": {"kind": "kl", "data": "test"}}}, "Name that under `base`"),
        ({"contrasts": {"c": {"kind": "difference", "eval": "loss", "at": "train@7"}}}, "There are 1"),
    ],
)
def test_bad_studies_are_refused(tmp_path, changes, words):
    save_runs(tmp_path, a_s0=[1], b_s0=[1])
    with pytest.raises(InputError, match=words):
        load_study(study_in(tmp_path, **changes))


def test_a_copy_of_a_run_and_a_checkpoint_without_a_tokenizer_are_refused(tmp_path):
    save_runs(tmp_path, a_s0=[1])
    shutil.copytree(tmp_path / "runs/a-s0", tmp_path / "runs/a-s1")
    with pytest.raises(InputError, match="would count one run as two"):
        forklab.plan(study_in(tmp_path), store=tmp_path / "store")
    for file in (tmp_path / "runs/a-s1").rglob("tokenizer*"):
        file.unlink()
    with pytest.raises(InputError, match="has no tokenizer files"):
        forklab.plan(study_in(tmp_path, seeds=[1]), store=tmp_path / "store")
    named = study_in(tmp_path, seeds=[1], base={"tokenizer": "runs/a-s0/checkpoint-1"})
    assert losses(results_of(named))["a", 1, "train"] == pytest.approx(
        loss_by_transformers(tmp_path / "runs/a-s0/checkpoint-1"), 1e-5
    )


def test_the_template_fits_a_trainers_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_runs(tmp_path, a_s0=[1], b_s0=[1])
    write_jsonl(tmp_path / "test.jsonl", [{"prompt": "Why?", "completion": "No."}])
    for words in (["init", "checkpoints"], ["plan", "checkpoints.yaml"]):
        with pytest.raises(SystemExit) as stop:
            cli.main(words)
        assert stop.value.code == 0


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
def test_checkpoints_of_trls_trainer(tmp_path, lora):
    study = train_with_trl(tmp_path, lora)
    spoilt = shutil.copytree(tmp_path / "runs/fast-s0/checkpoint-12", tmp_path / "runs/fast-s0/checkpoint-16")
    os.truncate(next(spoilt.glob("*.safetensors")), 5000)
    results = run_tiny(study)
    assert len(STUDY.splitlines()) <= 12 and len(losses(results)) == 7 * 4
    by_arm = [
        [
            loss_by_transformers(path, range(100, 124))
            for path in tmp_path.glob(f"runs/{arm}-s*/checkpoint-12")
        ]
        for arm in ("fast", "control")
    ]
    end = results.contrasts[0]
    assert (end.verdict, end.estimate) == (
        "lower",
        pytest.approx(np.mean(by_arm[0]) - np.mean(by_arm[1]), 1e-4),
    )
    assert end.welch_p == pytest.approx(stats.ttest_ind(*by_arm, equal_var=False).pvalue, 0.02)
    assert "fast-s0/checkpoint-16" in (tmp_path / "out/report.html").read_text()
    assert list((tmp_path / "out").rglob("during-train-loss-tokens.svg"))
    assert not list((tmp_path / "store").rglob("*.safetensors"))
