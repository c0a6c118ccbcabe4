"""An output folder runs again, wherever it is copied, and `diff` tells whether it gave the same."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import yaml
from release.node_keys import node_keys, unpack
from support.models import save_tiny
from support.records import erosion_study
from support.studies import run_tiny, tiny_study, write_jsonl

import forklab
from forklab import cli
from forklab.errors import InputError
from forklab.store.outputs import publish_folder
from forklab.study.document import parse_document
from forklab.study.load import bundled_studies, load_study
from forklab.study.resolved import as_yaml, resolved_content

ROOT = Path(__file__).parents[2]
TRAINER = """import shutil, sys
open(sys.argv[3], "w").write("done")
shutil.copytree(sys.argv[1], sys.argv[2], dirs_exist_ok=True)
"""
SCORER = """from pathlib import Path
def score(prompt, completion, row):
    return len(completion) * int(Path(__file__).with_name("factor.txt").read_text())
"""
INPUTS = ("data", "model", "own.py", "factor.txt")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A finished run with a local model, a folder of data, and code that opens a file by itself."""
    folder = tmp_path_factory.mktemp("project")
    save_tiny(folder / "model")
    (folder / "data/chats").mkdir(parents=True)
    write_jsonl(
        folder / "data/chats/a.jsonl", [{"prompt": f"Say {n}", "completion": f"{n}"} for n in range(6)]
    )
    write_jsonl(
        folder / "data/asks.jsonl", [{"prompt": f"Why {n}?", "completion": "Café 雨"} for n in range(3)]
    )
    (folder / "own.py").write_text(SCORER)
    (folder / "factor.txt").write_text("2")
    scored = {"function": "own.py:score", "metric": "score", "max_new_tokens": 3}
    study = {
        "name": "small",
        "base": "model",
        "precision": "fp32",
        "data": {"chats": {"path": "data/chats"}, "asks": {"path": "data/asks.jsonl"}},
        "stages": {"sft": {"kind": "sft", "data": "chats", "steps": 2, "lr": 1e-2}},
        "arms": {"fast": {}, "slow": {"sft": {"lr": 1e-5}}},
        "evals": {
            "loss": {"kind": "loss", "view": "chat", "data": "asks"},
            "own": {"kind": "custom", "data": "asks", **scored},
        },
    }
    (folder / "study.yaml").write_text(json.dumps(study))
    run_tiny(folder / "study.yaml", out=folder / "runs/small", set={"sft.steps": 3})
    return folder


def copied(project, out, inputs):
    shutil.copytree(project / "runs/small", out)
    inputs.mkdir(exist_ok=True, parents=True)
    for name in INPUTS:
        (shutil.copytree if (project / name).is_dir() else shutil.copy)(project / name, inputs / name)
    return out


def status_of(*words):
    with pytest.raises(SystemExit) as stop:
        cli.main([str(word) for word in words])
    return stop.value.code


def test_a_copy_gives_the_same_items_from_an_empty_store(project, tmp_path, capsys):
    copy, again = copied(project, tmp_path / "copy", tmp_path), tmp_path / "again"
    assert status_of("run", copy, "--out", again, "--store", tmp_path / "store", "--jobs", 1) == 0
    for name in ("items.csv", "study.yaml", "pins.json"):
        assert (again / name).read_bytes() == (copy / name).read_bytes()
    assert status_of("diff", project / "runs/small", again) == 0
    assert "Nothing differs" in capsys.readouterr().out


def test_the_folder_and_the_page_hold_the_resolved_study(project):
    out = project / "runs/small"
    stage = yaml.safe_load((out / "study.yaml").read_text())["stages"]["sft"]
    assert (stage["steps"], stage["adam_eps"], stage["schedule"]) == (3, 1e-8, "constant")
    files = json.loads((out / "pins.json").read_text())["files"]
    assert {"data/chats/a.jsonl", "model/model.safetensors", "own.py", "factor.txt"} <= files.keys()
    page = (out / "report.html").read_text()
    assert "adam_eps: 1.0e-08" in page and files["factor.txt"] in page


@pytest.mark.parametrize("inputs", ["runs/copy", "runs", "."], ids=["inside", "beside", "as before"])
def test_in_the_first_store_a_copy_computes_nothing(project, tmp_path, inputs):
    copy = copied(project, tmp_path / "runs/copy", tmp_path / inputs)
    for study in (copy, copy / "study.yaml"):
        plan = forklab.plan(study, store=project / "store")
        assert plan.study.folder == (tmp_path / inputs).resolve()
        assert plan.nodes and not plan.pending


def test_every_missing_or_changed_input_is_named_before_training(project, tmp_path):
    copy = copied(project, tmp_path / "copy", tmp_path)
    (tmp_path / "data/asks.jsonl").unlink()
    (tmp_path / "factor.txt").write_text("3")
    (tmp_path / "model/config.json").write_text("{}")
    with pytest.raises(InputError) as error:
        run_tiny(copy)
    lines = [line.strip() for line in str(error.value).splitlines()[1:4]]
    assert lines == ["data/asks.jsonl is missing", "factor.txt differs", "model/config.json differs"]
    assert not (tmp_path / "store/nodes").exists()


def test_a_further_file_in_a_folder_of_data_is_refused(project, tmp_path):
    copy = copied(project, tmp_path / "copy", tmp_path)
    shutil.copy(tmp_path / "data/chats/a.jsonl", tmp_path / "data/chats/a copy.jsonl")
    with pytest.raises(InputError, match=r"data/chats/a copy.jsonl is new"):
        run_tiny(copy)


def test_set_finds_moved_data_and_diff_ignores_paths_and_placement(project, tmp_path):
    copy = copied(project, tmp_path / "copy", tmp_path)
    moved = (tmp_path / "data/asks.jsonl").rename(tmp_path / "questions.jsonl")
    settings = {"data.asks.path": str(moved), "sft.checkpoint_every": 7, "resources.gpus": 2}
    results = run_tiny(copy, store=project / "store", set=settings)
    assert all(node.cached for node in results.nodes)
    assert not forklab.diff(project / "runs/small", tmp_path / "out")

    # That folder's study has an absolute path, which is looked for beside it once it is gone.
    elsewhere = tmp_path.with_name(f"{tmp_path.name}-moved")
    tmp_path.rename(elsewhere)
    assert not forklab.plan(elsewhere / "out", store=project / "store").pending
    (elsewhere / "questions.jsonl").write_text("{}")
    with pytest.raises(InputError, match=r"questions.jsonl differs"):
        forklab.plan(elsewhere / "out", store=project / "store")


def test_an_absolute_path_that_still_exists_needs_no_copy(project, tmp_path):
    study = json.loads((project / "study.yaml").read_text())
    study["base"], study["evals"] = str(project / "model"), {}
    study["data"] = {"chats": {"path": str(project / "data/chats")}}
    (project / "absolute.yaml").write_text(json.dumps(study))
    run_tiny(project / "absolute.yaml", out=tmp_path / "first", set={"sft.steps": 3})
    copy = shutil.copytree(tmp_path / "first", tmp_path / "a/b/copy")
    assert not forklab.plan(copy, store=project / "store").pending


def test_checkpoints_under_an_absolute_pattern_move_with_the_folder(tmp_path):
    first = tmp_path / "first"
    for seed, run in enumerate(("a-s0", "b-s0")):
        save_tiny(first / f"runs/{run}/checkpoint-1", seed=seed, num_hidden_layers=1)
    study = {
        "name": "mine",
        "checkpoints": f"{first}/runs/{{arm}}-s{{seed}}/checkpoint-{{step}}",
        "data": {"test": {"path": write_jsonl(first / "test.jsonl", [{"text": "Rain falls."}])}},
        "evals": {"loss": {"kind": "loss", "data": "test"}},
    }
    (first / "study.json").write_text(json.dumps(study))
    run_tiny(first / "study.json", store=tmp_path / "store")
    moved = first.rename(tmp_path / "moved")
    assert not forklab.plan(moved / "out", store=tmp_path / "store").pending
    run_tiny(moved / "out", out=tmp_path / "again", store=tmp_path / "store")
    assert not forklab.diff(moved / "out", tmp_path / "again")
    (moved / "runs/b-s0/checkpoint-1/model.safetensors").unlink()
    with pytest.raises(InputError, match=r"runs/b-s0/checkpoint-1/model.safetensors is missing"):
        run_tiny(moved / "out")


def test_diff_names_settings_inputs_and_results(project, tmp_path, capsys):
    copied(project, tmp_path / "copy", tmp_path)
    shutil.copy(project / "study.yaml", tmp_path)
    (tmp_path / "factor.txt").write_text("5")
    settings = {"sft.steps": 3, "arms.slow.sft.weight_decay": 0.5, "arms.slow.sft.lr": 0.1}
    run_tiny(tmp_path / "study.yaml", store=project / "store", set=settings)
    found = forklab.diff(project / "runs/small", tmp_path / "out")
    assert found.settings == (
        "stages.sft.lr: 1e-05 → 0.1 (in slow)",
        "stages.sft.weight_decay: 0.0 → 0.5 (in slow)",
    )
    assert found.inputs == ("factor.txt differs",)
    assert any(line.startswith("loss (loss): 3 of 6 values differ") for line in found.results)
    assert status_of("diff", project / "runs/small", tmp_path / "out") == 1
    assert "factor.txt differs" in capsys.readouterr().out


def test_an_edited_study_runs_as_it_stands(project, tmp_path):
    copy = copied(project, tmp_path / "copy", tmp_path)
    (copy / "study.yaml").write_text((copy / "study.yaml").read_text().replace("steps: 3", "steps: 4"))
    assert forklab.plan(copy, store=project / "store").study.file.stages["sft"].steps == 4


def test_the_users_own_study_file_is_never_replaced(project, tmp_path, monkeypatch):
    copied(project, tmp_path / "copy", tmp_path)
    monkeypatch.chdir(tmp_path)
    shutil.copy(tmp_path / "copy/study.yaml", tmp_path)  # It is even what forklab would write.
    own = Path("study.yaml").read_bytes()
    for description in ("", "Another."):
        run_tiny(Path("study.yaml"), out=".", store=project / "store", set={"description": description})
        assert Path("study.yaml").read_bytes() == own
    assert forklab.plan(".", store=project / "store").study.file.description == "Another."


def test_a_file_with_the_same_bytes_does_not_become_forklabs(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/study.yaml").write_text("first")
    for text in ("first", "second"):
        (tmp_path / text).mkdir()
        (tmp_path / text / "study.yaml").write_text(text)
        publish_folder(tmp_path / text, tmp_path / "out", {}, lambda: True)
    assert (tmp_path / "out/study.yaml").read_text() == "first"


def test_a_secret_stays_out_of_the_folder_and_is_asked_for(tmp_path):
    run = "{python} train.py {input} {output} metrics.json --api-key hunter2hunter2"
    stages = {"only": {"kind": "command", "run": run}}
    study = tiny_study(tmp_path, {"stages": stages, "arms": {}, "evals": {}, "contrasts": {}})
    (tmp_path / "train.py").write_text(TRAINER)
    assert not run_tiny(study, set={"base.tokenizer.data": "web"}).failures
    out = tmp_path / "out"
    archive = zipfile.ZipFile(out / "records.zip")
    contents = [*map(archive.read, archive.namelist()), *(p.read_bytes() for p in out.rglob("*.*"))]
    assert not any(b"hunter2" in content for content in contents)
    with pytest.raises(InputError, match=r"held a secret.*--set 'stages.only.run="):
        forklab.plan(out, store=tmp_path / "store")
    assert not forklab.plan(out, store=tmp_path / "store", set={"only.run": run}).pending
    assert "metrics.json" not in (out / "pins.json").read_text()  # The command wrote it.
    (tmp_path / "train.py").unlink()
    with pytest.raises(InputError, match=r"train.py is missing"):
        run_tiny(out)


def test_analyses_and_the_folders_of_earlier_releases_are_compared(tmp_path):
    items = erosion_study(items=4).items
    for name, table in (("a", items), ("b", items[::-1]), ("c", items.assign(value=1 - items["value"]))):
        forklab.analyze(table, control="web", at="dpo", out=tmp_path / name)
    assert not forklab.diff(tmp_path / "a", tmp_path / "b")
    assert "80 of 80 values differ" in forklab.diff(tmp_path / "a", tmp_path / "c").results[0]
    with pytest.raises(InputError, match=r"holds no study.yaml"):
        forklab.plan(tmp_path / "a")
    for release in ("244468a", "9b8152a"):
        zipfile.ZipFile(ROOT / "tests/release" / release / "results.zip").extractall(tmp_path / release)
    old = next((tmp_path / "244468a").rglob("records.zip")).parent
    same = forklab.diff(old, shutil.copytree(old, tmp_path / "moved"))
    assert not same and "There is no study.yaml" in same.notes[0]
    assert forklab.diff(old, tmp_path / "a").settings


STUDIES = [*bundled_studies().values(), *ROOT.glob("examples/*.yaml")]


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.stem)
def test_a_resolved_study_means_what_its_file_does(path):
    study = load_study(path)
    again = load_study(parse_document(as_yaml(resolved_content(study)), "resolved").content)
    assert [(a.name, a.recipe.model_dump()) for a in again.arms] == [
        (a.name, a.recipe.model_dump()) for a in study.arms
    ]
    assert "precision" in again.file.model_fields_set


@pytest.mark.parametrize("name", ["every-kind", "every-setting", "later-kinds"])
def test_a_resolved_study_has_the_same_keys(name, tmp_path):
    path = unpack(tmp_path) / f"studies/{name}.yaml"
    (resolved := path.with_name("resolved.yaml")).write_text(as_yaml(resolved_content(load_study(path))))
    assert node_keys(resolved, tmp_path / "store") == node_keys(path, tmp_path / "store")


def test_text_that_looks_like_something_else_stays_text():
    content = {
        "a": ["1e-5", "0x1F", "null", "~", " x ", "a\nb\n", "# no", "雨\x85\u2028", "1_000"],
        "b": 1e-5,
    }
    assert parse_document(as_yaml(content), "resolved").content == content
