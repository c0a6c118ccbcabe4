"""Pinned Hub commits, against a stand-in for the Hub whose branches the tests move."""

import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.records import erosion_study, with_design

import forklab
from forklab.cli import main
from forklab.errors import InputError
from forklab.planning import pins
from forklab.planning.plan import make_plan
from forklab.report.archive import read_records, write_records
from forklab.runner.rerun import study_record
from forklab.store.store import Store
from forklab.study import load
from forklab.study.load import load_study

OLD, NEW = "a" * 40, "b" * 40
STUDY = {
    "name": "pinned",
    "base": {"model": "lab/base"},
    "data": {"web": {"hub": "lab/web"}, "asks": {"hub": "lab/asks", "revision": "v1"}},
    "stages": {"window": {"kind": "pretrain", "data": "web", "tokens": 100}},
    "evals": {
        "no": {"kind": "refusal", "data": "asks", "judge": {"kind": "generative", "model": "lab/judge"}}
    },
}


def pinned_at(commit):
    return {
        "format": 1,
        "models": {"lab/base": commit, "lab/judge": commit},
        "datasets": {"lab/asks@v1": commit, "lab/web": commit},
    }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        named = re.search("[0-9a-f]{40}", self.path)
        commit = named[0] if named else self.server.head
        is_api, is_config = self.path.startswith("/api/"), self.path.endswith("/config.json")
        info = {"id": "lab/any", "sha": commit, "siblings": [{"rfilename": "config.json"}]}
        body = json.dumps(info if is_api else {"model_type": "llama"}).encode()
        error = (
            "RevisionNotFound"
            if commit in self.server.gone
            else ""
            if is_api or is_config
            else "EntryNotFound"
        )
        self.send_response(404 if error else 200)
        headers = {
            "X-Repo-Commit": commit,
            "ETag": commit,
            "Content-Length": len(body),
            "X-Error-Code": error,
        }
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.head, server.gone = OLD, []
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_TOKEN", "made-up")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("FORKLAB_STORE", str(tmp_path / "store"))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def study(tmp_path):
    (tmp_path / "work").mkdir()
    (file := tmp_path / "work" / "study.yaml").write_text(json.dumps(STUDY))
    return file


def keys(study, **options):
    plan = forklab.plan(study, **options)
    assert not plan.unresolved
    return set(plan.nodes)


def lock(study):
    return study.with_name("study.forklab.lock")


def test_an_output_folder_keeps_its_commits(hub, study, tmp_path):
    first, out = forklab.plan(study), tmp_path / "out"
    write_records(with_design(erosion_study(items=2), study=study_record(first, out)), out)
    assert read_records(out).design.study.pins() == pinned_at(OLD) | {"files": {}}
    hub.head = NEW
    lock(study).unlink()
    assert keys(out, store=tmp_path / "other") == set(first.nodes)
    with pytest.raises(InputError, match="runs with its own pins"):
        forklab.plan(out, update_pins=True)


def test_a_study_keeps_its_commits_until_it_asks_for_newer_ones(hub, study, tmp_path, caplog):
    first = keys(study)
    assert json.loads(lock(study).read_text()) == pinned_at(OLD)
    assert not (tmp_path / "store").exists()
    hub.head = NEW
    shutil.rmtree(tmp_path / "cache")
    clone = shutil.copytree(study.parent, tmp_path / "clone") / study.name
    assert keys(study) == keys(clone, store=tmp_path / "other") == first
    specs = [node.spec for node in forklab.plan(study).nodes.values()]
    assert OLD in repr(specs) and NEW not in repr(specs)
    with pytest.raises(SystemExit, match="0"):
        main(["plan", str(study), "--update-pins"])
    assert json.loads(lock(study).read_text()) == pinned_at(NEW)
    assert "lab/web from aaaaaaaaaa to bbbbbbbbbb" in caplog.text
    assert keys(study).isdisjoint(first)
    # A study with no pins resolves its names as the release did, and gets the same keys.
    lock(clone).unlink()
    assert keys(clone) == keys(study)


def test_a_commit_in_the_study_wins_and_other_pins_stay(hub, study):
    first = keys(study)
    assert keys(study, set={"base.revision": OLD, "data.web.revision": OLD}) == first
    assert keys(study, set={"base.revision": NEW}) != first
    assert json.loads(lock(study).read_text()) == pinned_at(OLD)
    hub.head = NEW
    keys(study, set={"base.revision": "step5"})
    assert json.loads(lock(study).read_text())["models"] == pinned_at(OLD)["models"] | {"lab/base@step5": NEW}


def test_offline_the_pins_win_over_what_the_store_last_saw(hub, study, monkeypatch, tmp_path):
    Store().create()
    first = keys(study)
    hub.head = NEW
    last = keys(STUDY)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert keys(study) == keys(study, store=tmp_path / "empty") == first
    with pytest.raises(InputError, match="no pin was changed"):
        keys(study, update_pins=True)
    assert json.loads(lock(study).read_text()) == pinned_at(OLD)
    lock(study).unlink()
    assert keys(study) == last and not lock(study).exists()
    make_plan(load_study(study), Store(), fetch=True)
    assert json.loads(lock(study).read_text()) == pinned_at(NEW)


@pytest.mark.parametrize("given", [STUDY, "study"])
def test_a_study_with_no_file_of_its_own_keeps_its_pins_in_the_store(
    hub, study, monkeypatch, tmp_path, given
):
    monkeypatch.setattr(load, "BUNDLED", study.parent)
    keys(given)
    assert not (tmp_path / "store").exists()
    Store().create()
    first = keys(given)
    hub.head = NEW
    assert keys(given) == first and first <= keys(given, null=True)
    assert keys(given, update_pins=True) == keys(given) != first
    assert len(list(tmp_path.glob("store/pins/*"))) == 1 and list(study.parent.iterdir()) == [study]


def test_in_a_read_only_folder_the_store_stands_in_until_the_file_changes(hub, study, monkeypatch, caplog):
    def write_text(file, text, write=pins.write_text):
        if file.parent == study.parent:
            raise PermissionError(13, "Permission denied")
        write(file, text)

    monkeypatch.setattr(pins, "write_text", write_text)
    Store().create()
    first = keys(study)
    hub.head = NEW
    assert keys(study) == first and "Cannot write the study's pins" in caplog.text
    assert keys(study, update_pins=True) == keys(study) != first
    lock(study).write_text(json.dumps(pinned_at(OLD)))
    assert keys(study) == first


def test_a_commit_that_is_gone_names_the_flag_that_repairs_it(hub, study):
    keys(study)
    hub.head, hub.gone = NEW, [OLD]
    with pytest.raises(InputError, match="--update-pins"):
        keys(study)
    assert keys(study, update_pins=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("<<<<<<< HEAD", "Cannot read the pins"),
        ("[]", "not a file of pins"),
        ('{"format": 2}', "newer forklab"),
        ('{"format": 1, "models": {"lab/base": "main"}}', "a commit of 40 digits"),
    ],
)
def test_a_damaged_file_is_refused_and_left_alone(hub, study, text, message):
    lock(study).write_text(text)
    with pytest.raises(InputError, match=message):
        keys(study, update_pins=True)
    assert lock(study).read_text() == text


def test_the_pins_are_in_no_key_of_a_command_that_lists_their_folder(hub, study):
    own = {"stages.own": {"kind": "command", "run": ["true", "{input}", "{output}"], "files": ["."]}}
    assert keys(study, set=own) == keys(study, set=own) and lock(study).exists()
