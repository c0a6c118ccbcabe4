"""Whole runs, as a user starts them."""

import errno
import json
import subprocess
import sys

import pytest
from support.models import save_tiny
from support.studies import checkpoint, command, compute, one_stage_study, run_tiny, tiny_study, weights
from transformers import AutoModelForCausalLM

import forklab
from forklab.cli import main
from forklab.train.learner import Learner

UNMEASURED = {"evals": {}, "contrasts": {}}


def cli(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    output = capsys.readouterr()
    return stop.value.code, output.out + output.err


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    study = tiny_study(
        tmp_path_factory.mktemp("finished"), seeds=[0, 1], tensorboard=True, decontaminate=True
    )
    return study, run_tiny(study)


def test_the_output_follows_the_contract(finished):
    study, results = finished
    stored = json.loads((study.parent / "out" / "results.json").read_text())
    assert stored["format"] == 1 and not results.failures
    assert len({node["key"] for node in stored["nodes"]}) == 2 * 2 * 3
    assert AutoModelForCausalLM.from_pretrained(stored["nodes"][0]["path"]).config.hidden_size == 16
    assert [(c["name"], c["eval"], c["arm"]) for c in stored["contrasts"]] == [
        ("protection", "refusal", "safety")
    ]
    lines = (study.parent / "out" / "items.csv").read_text().splitlines()
    assert lines[0] == "arm,seed,stage,eval,metric,item,value" and len(lines) == 1 + 2 * 2 * 2 * 4
    window, sft, _ = (run.training for run in results.design.runs[:3])
    assert (window.tokens, window.earlier_tokens, sft.earlier_tokens) == (150, 0, 150)
    assert (sft.sources[0].name, sft.sources[0].passes) == ("chats", 1.2)


def test_tensorboard_reads_the_step_logs(finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    study, results = finished
    events = EventAccumulator(str(study.parent / "out" / "tensorboard" / "web_seed_0_sft")).Reload()
    assert [e.value for e in events.Scalars("loss")] == pytest.approx(
        [e["loss"] for e in results.design.runs[1].log]
    )


def test_a_second_run_trains_nothing_and_never_imports_torch(finished):
    study, _ = finished
    script = (
        "import sys, forklab\n"
        "forklab.plan('study.json', store='store').pending\n"
        "results = forklab.run('study.json', store='store', out='out')\n"
        "assert all(node.cached for node in results.nodes) and len(results.nodes) == 12\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)\n"
    )
    subprocess.run([sys.executable, "-c", script], cwd=study.parent, check=True)


def test_plan_status_export_and_the_store_commands(finished, capsys, tmp_path):
    study, _ = finished
    store = ["--store", study.parent / "store"]
    _, plan = cli(capsys, "plan", study, *store, "--set", "sft.lr=0.5")
    assert "safety differs from web in window.data: web → safety" in plan
    assert (
        "(cached)" in plan and "lr changed" in plan and "parent changed" in plan and "8 of 12 stages" in plan
    )
    assert "sft 4 0 0 0 2" in " ".join(
        cli(capsys, "status", study, *store, "--set", "seeds=[0,1,2]")[1].split()
    )
    assert cli(capsys, "export", study.parent / "out", "--arm", "safety", "--out", tmp_path / "model")[0] == 0
    assert "safety" in (tmp_path / "model" / "README.md").read_text()
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert cli(capsys, "store", "verify", *store)[0] == 0
    assert cli(capsys, "store", "gc", *store)[1].startswith("0 nodes")


def test_init_copies_a_listed_study_and_overwrites_nothing(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "quickstart" in cli(capsys, "list")[1]
    assert [cli(capsys, "init", "quickstart")[0] for _ in range(2)] == [0, 2]
    plan = " ".join(cli(capsys, "plan", "quickstart.yaml")[1].split())
    assert "64 of 64 stages" in plan and "Time here: about" in plan


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"stages": {"dpo": {"bta": 1}}}, "bta"),
        ({"data": {"pairs": {"path": "absent.jsonl"}}}, "absent.jsonl"),
        ({"data": {"pairs": {"path": "empty.jsonl"}}}, "empty.jsonl"),
        ({"data": {"pairs": {"columns": {"chosen": "best"}}}}, "best"),
        ({"data": {"asks": {"where": {"label": "x"}}}}, "label"),
        ({"stages": {"dpo": {"data": "web"}}}, "web.jsonl"),
        ({"stages": {"sft": {"max_len": 4}}}, "no reply within max_len"),
        ({"stages": {"window": {"seq_len": 999}}}, "seq_len"),
        ({"evals": {"refusal": {"max_new_tokens": 125}}}, "max_new_tokens"),
        ({"base": "./no/such/model"}, "no/such/model"),
        ({"base": "nobody/nothing"}, "nobody/nothing"),
        ({"base": {"init": {"architecture": "lama"}}}, "lama"),
        ({"stages": {"dpo": {"kind": "command", "run": "no-such-trainer"}}}, "no-such-trainer"),
        ({"stages": {"dpo": {"lora": {"modules": ["qproj"]}}}}, "qproj"),
    ],
)
def test_bad_input_exits_2_before_any_training(tmp_path, capsys, monkeypatch, changes, named):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    (tmp_path / "empty.jsonl").touch()
    code, output = cli(capsys, *command(tiny_study(tmp_path, **changes), "--jobs", "1")[3:])
    assert code == 2 and named in output and "Traceback" not in output
    assert not list(tmp_path.glob("store/*/stage-*"))


def test_a_failed_node_stops_only_its_descendants(tmp_path, capsys):
    study = tiny_study(tmp_path, UNMEASURED, arms={"web": {"sft": {"lr": 1e30, "max_grad_norm": None}}})
    code, output = cli(capsys, *command(study, "--jobs", "1")[3:])
    nodes = json.loads((tmp_path / "out" / "results.json").read_text())["nodes"]
    assert code == 1 and "not finite" in output
    assert [(node["arm"], node["stage"]) for node in nodes] == [
        ("web", "window"),
        *(("safety", s) for s in ("window", "sft", "dpo")),
    ]


@pytest.mark.parametrize(
    ("error", "advice"), [(OSError(errno.ENOSPC, "full"), "is full"), (MemoryError(), "Out of memory")]
)
def test_a_full_disk_or_memory_leaves_no_half_node(tmp_path, monkeypatch, error, advice):
    study, save = one_stage_study(tmp_path, {"kind": "sft", "data": "chats", "steps": 2}), Learner.save

    def fail(self, renderer, folder):
        save(self, renderer, folder)
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "save", fail)
        with pytest.raises(AssertionError, match=advice):
            compute(study)
    assert not list(tmp_path.glob("store/nodes/stage-*"))
    assert weights(compute(study), "only") == weights(compute(study, tmp_path / "other"), "only")


def test_a_damaged_checkpoint_is_computed_again_and_nothing_else(tmp_path):
    study = tiny_study(tmp_path, UNMEASURED | {"arms": {}})
    made = compute(study)
    whole = weights(made, "sft")
    (checkpoint(made, "sft") / "model.safetensors").write_bytes(whole[:100])
    assert list(compute(study).pending) == [checkpoint(made, "sft").name]
    assert weights(made, "sft") == whole


def test_deleted_weights_stay_cached_and_come_back_when_needed(tmp_path):
    study = tiny_study(tmp_path, UNMEASURED | {"arms": {}}, keep="final")
    paths = [tmp_path / node.path / "model.safetensors" for node in run_tiny(study).nodes]
    assert [path.exists() for path in paths] == [False, False, True]
    assert not forklab.plan(study, store=tmp_path / "store").pending
    again = compute(study, set={"dpo.lr": 0.5})
    assert len(again.pending) == 3
    assert weights(again, "dpo") == weights(compute(study, tmp_path / "other", set={"dpo.lr": 0.5}), "dpo")


def test_a_skipped_stage_passes_its_parent_on(tmp_path):
    made = forklab.plan(
        tiny_study(tmp_path, arms={"none": {"window": {"skip": True}}}), store=tmp_path / "store"
    )
    keys = made.arms[2].checkpoints[0]
    assert keys["window"] == keys["base"] == made.nodes[keys["sft"]].inputs["parent"]


def test_a_command_is_a_stage_like_any_other(tmp_path, capsys):
    save_tiny(tmp_path / "trained", seed=5)
    save_tiny(tmp_path / "model")
    (tmp_path / "mine.py").write_text(
        "import shutil, sys\nshutil.copytree('trained', sys.argv[2], dirs_exist_ok=True)\n"
        "print(sys.argv[3:], file=open('calls', 'a'))"
    )
    stage = {
        "kind": "command",
        "run": "{python} mine.py {input} {output} {seed} '$(a b)'",
        "files": ["mine.py", "trained"],
    }
    study = one_stage_study(tmp_path, stage, base="model", seeds=[7])
    assert "This study runs a command" in cli(capsys, "plan", study)[1]
    compute(study)
    assert (
        weights(compute(study), "only", seed=7) == (tmp_path / "trained" / "model.safetensors").read_bytes()
    )
    assert (tmp_path / "calls").read_text() == "['7', '$(a b)']\n"


def test_the_plan_warns_of_a_full_disk(tmp_path, capsys):
    study = tiny_study(tmp_path, base={"parameters": "900T"})
    assert "would fill the disk" in cli(capsys, "plan", study)[1]
    assert "would fill" not in cli(capsys, "plan", tiny_study(tmp_path))[1]


def test_the_device_check_passes_on_a_cpu(capsys, monkeypatch):
    monkeypatch.setenv("FORKLAB_DEVICE", "cpu")
    code, output = cli(capsys, "gpu-check", "--small", "--parts", "checks")
    assert code == 0 and json.loads(output[: output.rindex("}") + 1])["packing"]


def test_a_planted_difference_gets_higher(tmp_path):
    """The arm's window has no learning rate, so its loss on held-out text must stay above the control's."""
    sections = {
        "stages": {
            "window": {
                "kind": "pretrain",
                "data": "web",
                "tokens": 400,
                "seq_len": 32,
                "batch_size": 2,
                "lr": 1e-2,
            }
        },
        "arms": {"trained": {}, "idle": {"window": {"lr": 0}}},
        "evals": {"loss": {"kind": "loss", "data": "web"}},
        "contrasts": {"gap": {"kind": "difference", "eval": "loss", "at": "window"}},
    }
    results = run_tiny(tiny_study(tmp_path, sections, seeds=[0, 1, 2], data={"web": {"holdout": 6}}))
    assert [contrast.verdict for contrast in results.contrasts] == ["higher"]
