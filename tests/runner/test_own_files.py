"""What runs is what was hashed."""

import json
import os
import signal
import sys

import pytest
from support.models import save_tiny
from support.studies import compute, one_stage_study

import forklab
from forklab.executors.scheduler import Scheduler
from forklab.nodes.dispatch import Job, execute
from forklab.nodes.evals import read_measurement

COPY = 'cp "$1"/* "$2"/\n'
SFT = {"kind": "sft", "data": "chats", "steps": 1, "batch_size": 2}
GRPO = {"kind": "grpo", "data": "asks", "steps": 2, "batch_size": 1, "group_size": 2, "max_new_tokens": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(save_tiny(tmp_path_factory.mktemp("model")))


@pytest.fixture
def study(tmp_path, model):
    def write(files, stage=SFT, score=None, folder=tmp_path, **changes):
        for name, text in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
        custom = {"kind": "custom", "data": "asks", "max_new_tokens": 1, "function": "mine.py:score"}
        evals = {} if score is None else {"mine": custom | score}
        return one_stage_study(folder, stage, base=model, evals=evals, **changes)

    return write


def command(run, **settings):
    return {"kind": "command", "run": run} | settings


def planned(study):
    made = forklab.plan(study, store=study.parent / "store")
    made.store.create()
    return made


def failures(made):
    """Computes a plan's nodes from their JSON, as a worker or a cluster does."""
    scheduler = Scheduler(made.pending)
    while node := scheduler.take():
        job = Job(node, str(made.store.root), str(made.study.folder))
        scheduler.finish(node.key, execute(Job.from_json(json.loads(json.dumps(job.to_json())))))
    return [each.message for each in scheduler.outcomes.values() if each.status in ("error", "bad_input")]


def scores(made):
    found = (read_measurement(made.store.path(cell.key)).values["score"] for cell in made.evals.cells)
    return {value for values in found for value in values.values()}


def append(path, text="\n# edited\n"):
    path.write_text(path.read_text() + text)


@pytest.mark.parametrize(
    ("run", "name"),
    [
        ("sh train.sh {input} {output}", "train.sh"),
        ("./bin/train {input}", "bin/train"),
        (["sh", "train.sh", "--config=conf/a b.yaml"], "conf/a b.yaml"),
        ("sh train.sh data.path=one.txt,two.txt", "two.txt"),
        ("sh train.sh @args.txt", "args.txt"),
        ("sh train.sh --held-out rows-{seed}.txt", "rows-0.txt"),
        ("sh -c 'cd . && sh train.sh {input}<one.txt'", "one.txt"),
        ("{python} -m pkg.train", "pkg/train.py"),
        ("{python} -m pkg.train", "pkg/layers.py"),
        ("{python} tools/go.py", "tools/sibling.py"),
        ("sh train.sh --data corpus", "corpus/deep/a.txt"),
        ("sh train.sh data.dir=corpus/ --root .", "corpus/a.txt"),
        ("sh train.sh 'corpus/*.txt'", "corpus/a.txt"),
    ],
)
def test_a_file_that_a_command_names_is_in_its_key(study, tmp_path, run, name):
    files = {"pkg/train.py": "from . import layers", "tools/go.py": "import sibling", "other.txt": "1"}
    path = study({name: "1"} | files, command(run))
    keys = planned(path).nodes.keys()
    append(tmp_path / "other.txt")
    assert planned(path).nodes.keys() == keys
    append(tmp_path / name)
    assert {key.partition("-")[0] for key in planned(path).nodes.keys() ^ keys} == {"stage"}


@pytest.mark.parametrize(
    ("function", "source", "name"),
    [
        ("mine.py:score", "import helper", "helper.py"),
        ("mine.py:score", "def score(*_):\n    from outer import x", "helper.py"),
        ("mine.py:score", "from space.deep import part", "space/deep/part.py"),
        ("mine.py:score", "import importlib\nimportlib.import_module('helper')", "helper.py"),
        ("mine.py:score", "import sys\nsys.path.insert(0, str(HERE / 'lib'))\nimport far", "lib/far.py"),
        ("pkg.mine:score", "from .near import x", "pkg/near.py"),
        ("pkg.mine:score", "", "pkg/__init__.py"),
    ],
)
def test_a_module_that_a_function_imports_is_in_its_key(study, tmp_path, function, source, name):
    files = {"mine.py": source, "pkg/mine.py": source, "outer.py": "import helper, mine", "unused.py": ""}
    path = study(files | {name: "raise SystemExit"}, GRPO | {"reward": function}, {"function": function})
    keys = planned(path).nodes.keys()
    append(tmp_path / "unused.py")
    assert planned(path).nodes.keys() == keys
    append(tmp_path / name)
    assert {key.partition("-")[0] for key in planned(path).nodes.keys() ^ keys} >= {"stage", "items", "eval"}


def test_a_key_gains_nothing_for_folders_that_are_no_input(study):
    files = {f"{name}/a.txt": "1" for name in ("wandb", "train", "ckpt", "hf", "skip", "listed")}
    run = "sh -c 'cd . && x / .. --report_to wandb --split train --save_dir ckpt --cache-dir=hf skip listed'"
    made = planned(study(files, command(run, ignore_files="skip", files="listed")))
    assert "unlisted" not in json.dumps([node.identity for node in made.nodes.values()])


@pytest.mark.parametrize(
    ("there", "name"), [({}, "dump/$$.txt"), ({"dump/rows.txt": "1"}, "dump/cache-$$.bin")]
)
def test_what_a_command_adds_to_a_named_folder_does_not_make_it_run_again(study, there, name):
    files = {"train.sh": f"{COPY}mkdir -p dump; echo 1 > {name}"} | there
    path = study(files, command("sh train.sh {input} {output} dump"), seeds=[0, 1])
    assert failures(planned(path)) == [] and not planned(path).pending


def test_a_file_that_a_script_names_is_in_the_key_once_it_has_run(study, tmp_path):
    files = {"train.sh": f"{COPY}sh inner.sh", "inner.sh": "cat rows.txt >> seen.txt", "seen.txt": ""}
    path = study(files | {"rows.txt": "a"}, command("sh train.sh {input} {output}"))
    for rows in "aabba":
        (tmp_path / "rows.txt").write_text(rows)
        assert failures(planned(path)) == []
    assert (tmp_path / "seen.txt").read_text() == "ab"


@pytest.mark.parametrize(
    ("value", "edited"),
    [
        ("float((HERE / 'keys' / ('a' + '.txt')).read_text())", "keys/a.txt"),
        ("float(pyarrow.OSFile(f'{HERE}/' + 'keys/a.txt').read())", "keys/a.txt"),  # Python opens nothing.
        ("len(list((HERE / 'keys').iterdir()))", "keys/new.txt"),
    ],
)
def test_a_score_follows_the_files_that_its_function_opens(study, tmp_path, value, edited):
    mine = (
        "import pathlib, pyarrow, tempfile\nHERE = pathlib.Path(__file__).parent\n"
        "def score(*_):\n"
        "    calls = HERE / 'calls.txt'\n"
        "    calls.write_text(calls.read_text() + '.')\n"
        "    with tempfile.NamedTemporaryFile() as scratch:\n"
        "        open(scratch.name).close()\n"
        f"    return {value}\n"
    )
    path = study({"mine.py": mine, "keys/a.txt": "1", "calls.txt": "", "other.txt": ""}, score={})
    assert scores(compute(path)) == {1}
    append(tmp_path / "other.txt")
    assert not planned(path).pending
    (tmp_path / edited).write_text("2")
    assert scores(compute(path)) == {2} and not planned(path).pending


def test_an_opened_file_that_is_edited_between_two_seeds_fails_the_second(study, tmp_path):
    mine = "import pathlib\nscore = lambda *_: float(pathlib.Path(__file__).with_suffix('.key').read_text())"
    made = planned(study({"mine.py": mine, "mine.key": "1"}, score={}, seeds=[0, 1]))
    compute(tmp_path / "study.json", set={"seeds": [0]})
    (tmp_path / "mine.key").write_text("2")
    (message,) = failures(made)
    assert "mine.key has changed" in message


@pytest.mark.parametrize(
    "run",
    [
        "x {ouput}",
        "x --model={model}",
        "sh -c 'x {checkpoint} > {output}/a'",
        "{python} -c 'f(\"{Output}\")'",
    ],
)
def test_an_unknown_slot_is_refused(study, run):
    with pytest.raises(forklab.InputError, match=r"stages.only.*which forklab does not fill in"):
        planned(study({}, command(run)))


@pytest.mark.parametrize(
    "words",
    [
        ["sh", "-c", "cp ${HOME}/{a,b} {1..3} {output}; find . -exec ls {} +; ls | awk '{print}'"],
        ["x", '--json={"a": {"b": 1}}', "{{name}}", "--template", "{question}", "Q: {question} A:", "a{3}"],
        ["{python}", "-c", "outputs = 1; print(f'{outputs}')"],
        ["x", "ckpt-{step}"],
    ],
)
def test_braces_that_mean_something_else_are_left_alone(study, words):
    (spec,) = planned(study({}, command(words, own_slots="step"))).stages.values()
    assert list(spec.stage.run) == words


def test_a_key_gains_nothing_for_listed_files_programs_and_logs(study):
    files = {"train.sh": COPY, "a.log": "1", "b.txt": "1", "pkg/__init__.py": "", "helper.py": "x = 1"}
    run = [sys.executable, "/bin/sh", "./train.sh", "a.log", "--out=b.txt", "/dev/null", "x" * 5000]
    score = {"function": "pkg.mine:score", "files": ["helper.py"]}
    made = planned(
        study(files | {"pkg/mine.py": "import helper, json"}, command(run, files="train.sh"), score)
    )
    assert "unlisted" not in json.dumps([node.identity for node in made.nodes.values()])


@pytest.mark.parametrize("name", ["mine.py", "helper.py", "words.txt", "more/new.txt"])
@pytest.mark.parametrize("user", ["reward", "eval"])
def test_an_edit_after_planning_fails_the_node_and_stores_nothing(study, tmp_path, name, user):
    files = {"mine.py": "from helper import score", "helper.py": "score = lambda *_: 1"}
    code = {"function": "mine.py:score", "files": ["words.txt", "more"]}
    uses = (GRPO | {"reward": code}, None) if user == "reward" else (SFT, code)
    made = planned(study(files | {"words.txt": "a", "more/old.txt": "b"}, *uses))
    (tmp_path / name).write_text("score = lambda *_: 2")
    (message,) = failures(made)
    assert name in message and "since the study was planned" in message
    assert not any(made.store.find(key) for key, node in made.nodes.items() if node.files)


def test_a_module_that_is_edited_during_the_node_runs_as_it_was_hashed(study):
    mine = (
        "import pathlib\n"
        "def score(*_):\n"
        "    pathlib.Path(__file__).with_name('helper.py').write_text('VALUE = 2')\n"
        "    import helper\n"
        "    return helper.VALUE\n"
    )
    assert scores(compute(study({"mine.py": mine, "helper.py": "VALUE = 1"}, score={}))) == {1}


def test_an_edit_that_is_undone_within_a_stage_leaves_no_snapshot_and_nothing_to_resume(study, tmp_path):
    mine = (
        "import pathlib\n"
        "words, flag = (pathlib.Path(__file__).with_name(name) for name in ('words.txt', 'editing'))\n"
        "def reward(*_):\n"
        "    if flag.exists():\n"
        "        words.write_text('b'), words.write_text('a')\n"
        "    return 1\n"
    )
    stage = GRPO | {"reward": {"function": "mine.py:reward", "files": "words.txt"}}
    path = study({"mine.py": mine, "words.txt": "a", "editing": ""}, stage)
    made = forklab.plan(
        path,
        store=tmp_path / "store",
        set={"evals": {"l": {"kind": "loss", "data": "web", "every": {"only": 1}}}},
    )
    made.store.create()
    assert all("words.txt changed while the node ran" in message for message in failures(made))
    assert not any(key.startswith(("stage", "snapshot")) for key in made.store.stored_keys())
    (tmp_path / "editing").unlink()
    (key,) = made.stages
    (made.store.work(key) / "out-of-the-edit").touch()
    seen = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "forklab.nodes.training.train_stage", lambda _, space: seen.extend(space.work.iterdir()) or {}
        )
        compute(path)
    assert {"label.json", "out-of-the-edit"} & {path.name for path in seen} == {"label.json"}


def test_helpers_are_imported_afresh_and_from_their_own_study(study, tmp_path, monkeypatch):
    files = {"mine.py": "from pkg import helper\nscore = lambda *_: helper.VALUE", "pkg/__init__.py": ""}
    first = study(files | {"pkg/helper.py": "VALUE = 1"}, score={}, folder=tmp_path / "a")
    monkeypatch.syspath_prepend(first.parent)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.delitem(sys.modules, "pkg", raising=False)
    monkeypatch.delitem(sys.modules, "pkg.helper", raising=False)
    __import__("pkg.helper")  # as a notebook would have
    helper = first.parent / "pkg/helper.py"
    times = helper.stat().st_atime_ns, helper.stat().st_mtime_ns
    for value in (2, 3):
        helper.write_text(f"VALUE = {value}")
        os.utime(helper, ns=times)  # which makes cached bytecode look fresh
        assert scores(compute(first)) == {value}
    assert scores(
        compute(study(files | {"pkg/helper.py": "VALUE = 4"}, score={}, folder=tmp_path / "b"))
    ) == {4}


def test_of_two_local_namesakes_a_function_gets_the_one_that_python_picks(study, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    mine = "import os, sys\nsys.path.insert(0, os.path.dirname(__file__))\nfrom helper import score"
    files = {
        "sub/mine.py": mine,
        "sub/helper.py": "score = lambda *_: 1",
        "helper.py": "score = lambda *_: 2",
    }
    assert scores(compute(study(files, score={"function": "sub/mine.py:score"}))) == {1}


def test_a_listed_folder_may_hold_the_store(study):
    path = study({"mine.py": "score = lambda *_: 1"}, score={"files": "."})
    assert failures(planned(path)) == [] and not planned(path).pending


def test_a_listed_helper_with_a_computed_name_is_imported_afresh(study):
    mine = "score = lambda *_: __import__(''.join(['dyn', 'amic'][:2])).VALUE"
    for value in (1, 2):
        path = study({"mine.py": mine, "dynamic.py": f"VALUE = {value}"}, score={"files": "dynamic.py"})
        assert scores(compute(path)) == {value}


@pytest.mark.parametrize("name", ["train.sh", "config.yaml"])
def test_an_input_that_changes_while_its_command_runs_fails_the_node(study, name):
    files = {"train.sh": f"{COPY}echo '# edited' >> {name}\n", "config.yaml": "lr: 1"}
    made = planned(study(files, command("sh train.sh {input} {output} config.yaml")))
    (message,) = failures(made)
    assert f"{name} changed while the node ran" in message
    assert not any(map(made.store.find, made.stages))


@pytest.mark.parametrize(
    ("word", "there", "settings"),
    [
        ("calls.txt", False, {}),
        ("calls-{seed}.txt", False, {}),
        ("train.log", True, {}),
        ("metrics.json", True, {}),
        ("calls.txt", True, {"ignore_files": "calls.*"}),
        ("tools/results.txt", False, {"files": "tools"}),
        ("tools/results.txt", True, {"files": "tools"}),
    ],
)
def test_a_file_that_the_command_writes_does_not_make_it_run_again(study, tmp_path, word, there, settings):
    files = {"tools/train.sh": f'{COPY}echo "$2" >> "$3"\n'} | ({word: "earlier\n"} if there else {})
    path = study(files, command(f"sh tools/train.sh {{input}} {{output}} {word}", **settings), seeds=[0, 1])
    assert failures(planned(path)) == []
    assert not planned(path).pending
    append(tmp_path / "tools/train.sh")
    assert len(planned(path).pending) == 2
    assert failures(planned(path)) == [] and not planned(path).pending


@pytest.mark.parametrize("user", ["reward", "eval"])
def test_an_exit_in_a_function_fails_its_node_alone(study, user):
    files = {"mine.py": "import sys\nscore = lambda *_: sys.exit()"}
    uses = (GRPO | {"reward": "mine.py:score"}, None) if user == "reward" else (SFT, {})
    messages = failures(planned(study(files, *uses, seeds=[0, 1])))
    assert len(messages) == 2 and all("it called sys.exit()" in message for message in messages)


def test_an_exit_on_import_is_bad_input(study, tmp_path):
    path = study({"mine.py": "raise SystemExit(0)"}, GRPO | {"reward": "mine.py:score"})
    with pytest.raises(forklab.InputError, match=r"importing .* sys.exit\(0\)"):
        forklab.run(path, store=tmp_path / "store", out=tmp_path / "out", jobs=1, quiet=True)


def test_a_signal_handlers_exit_still_ends_the_process(study):
    """That is how a Slurm job ends once it has queued itself again."""
    files = {"mine.py": "import signal\nscore = lambda *_: signal.raise_signal(signal.SIGUSR2)"}
    before = signal.signal(signal.SIGUSR2, lambda *_: sys.exit(7))
    try:
        with pytest.raises(SystemExit, match="7"):
            failures(planned(study(files, score={})))
    finally:
        signal.signal(signal.SIGUSR2, before)
