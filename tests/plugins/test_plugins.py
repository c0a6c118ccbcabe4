"""Kinds that installed packages add."""

import json
import tomllib
from pathlib import Path

import pytest
from support.plugins import forget_plugins, install
from support.studies import compute, one_stage_study, run_tiny, step_log, tiny_study

import forklab
from forklab import cli, kinds
from forklab.plugin import BaseJudge
from forklab.study.schema import json_schema

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"
EVERY_KIND = {
    "forklab.sources": {"words": "every_kind:WordSource"},
    "forklab.generators": {"echo": "every_kind:EchoGenerator"},
    "forklab.tasks": {"anything": "every_kind:AnythingTask"},
    "forklab.judges": {"prompt_size": "every_kind:PromptJudge"},
    "forklab.evals": {"size": "every_kind:SizeEval"},
    "forklab.contrasts": {"double": "every_kind:DoubleContrast"},
    "forklab.alarms": {"named_badly": "every_kind:named_badly", "crashes": "every_kind:crashes"},
}


@pytest.fixture(autouse=True)
def fresh_tables():
    yield
    forget_plugins()


@pytest.fixture
def example(monkeypatch, tmp_path):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]

    def install_version(version=project["version"]):
        install(monkeypatch, tmp_path / "site", project["name"], version, project["entry-points"], EXAMPLE)

    install_version()
    return install_version


def every_kind_study(monkeypatch, tmp_path, version="1"):
    install(monkeypatch, tmp_path / "site", "every-kind", version, EVERY_KIND, Path(__file__).parent)
    sections = {
        "data": {"asks": {"words": ["a", "abc"]}, "chats": {"generator": "echo", "rows": 8}},
        "stages": {
            "sft": {"kind": "sft", "data": "chats", "steps": 1},
            "rl": {"kind": "grpo", "from": "base", "task": "anything", "steps": 1, "max_new_tokens": 2},
        },
        "arms": {},
        "evals": {"size": {"kind": "size", "data": "asks", "judge": "prompt_size", "max_new_tokens": 2}},
        "contrasts": {"twice": {"kind": "double", "eval": "size", "at": "sft"}},
    }
    return tiny_study(tmp_path, sections)


def new_kinds(before, after):
    return {node.kind for key, node in after.nodes.items() if key not in before.nodes}


def test_the_example_runs_in_worker_processes_and_its_report_opens_without_it(example, tmp_path, monkeypatch):
    changes = {"seeds": [0, 1], "tune.steps": 2}
    results = forklab.run(EXAMPLE / "study.yaml", out=tmp_path, store=tmp_path / "s", set=changes, jobs=2)
    assert results.failures == ()
    assert [(row.arm, row.metric, row.seeds) for row in results.contrasts] == [("focal", "words", 2)]
    assert results.design.provenance["plugins"] == ["forklab-example-plugin 1.0.0"]
    monkeypatch.undo()
    forget_plugins()
    assert forklab.rebuild_report(tmp_path).contrasts == results.contrasts


def test_the_focal_loss_at_gamma_zero_is_sft(example, tmp_path):
    def log(**stage):
        study = one_stage_study(tmp_path, {"data": "chats", "steps": 3, "lr": 1e-2} | stage)
        return [entry["loss"] for entry in step_log(compute(study), "only")]

    plain = log(kind="sft")
    assert log(kind="focal", gamma=0) == pytest.approx(plain, rel=1e-5)
    assert log(kind="focal")[0] < plain[0]


def test_an_unknown_kind_says_that_a_plugin_may_provide_it(tmp_path):
    with pytest.raises(
        forklab.InputError, match=r"study.yaml:\d+: stages.tune: unknown kind 'focal'.*plugin"
    ):
        forklab.plan(EXAMPLE / "study.yaml", store=tmp_path)


def test_a_new_version_changes_the_keys_of_its_nodes_and_no_others(example, tmp_path):
    def plans():
        studies = (EXAMPLE / "study.yaml", tiny_study(tmp_path))
        return [forklab.plan(study, store=tmp_path / "store") for study in studies]

    before = plans()
    example("1.0.1")
    assert [new_kinds(*pair) for pair in zip(before, plans(), strict=True)] == [
        {"stage", "items", "overlap", "check", "eval"},
        set(),
    ]


def test_an_edit_of_a_module_that_a_plugin_imports_changes_the_keys_of_its_nodes(monkeypatch, tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    (site / "edited_plugin.py").write_text("import os, edited_helper\nfrom every_kind import PromptJudge")
    entries = EVERY_KIND | {"forklab.judges": {"prompt_size": "edited_plugin:PromptJudge"}}
    study = tiny_study(tmp_path, evals={"size": {"kind": "size", "data": "asks", "judge": "prompt_size"}})

    def plan(helper, unused):
        (site / "edited_helper.py").write_text(helper)
        (site / "unused.py").write_text(unused)
        install(monkeypatch, site, "edited", "1", entries, Path(__file__).parent)
        return forklab.plan(study, store=tmp_path / "store")

    before = plan("A = 1", "")
    assert new_kinds(before, plan("A = 1", "B = 2")) == set()
    assert new_kinds(before, plan("A = 2", "")) == {"judge"}


def test_every_family_can_be_extended(monkeypatch, tmp_path, caplog):
    study = every_kind_study(monkeypatch, tmp_path)
    results = run_tiny(study)
    assert results.failures == ()
    assert results.contrasts[0].estimate == 2 * (1 + 3) / 2
    assert [entry["reward"] for run in results.design.runs if run.stage == "rl" for entry in run.log] == [1]
    assert "named_badly" in [alarm.kind for alarm in results.alarms]
    assert "'crashes' was not checked: no such column" in caplog.text
    assert {"WordSource", "SizeEval", "PromptJudge"} <= json_schema()["$defs"].keys()


def test_only_a_mark_keeps_a_setting_out_of_a_key(monkeypatch, tmp_path):
    study = every_kind_study(monkeypatch, tmp_path)

    def plan(**changes):
        return forklab.plan(study, store=tmp_path / "store", set=changes)

    before = plan()
    assert new_kinds(before, plan(**{"data.asks.note": "hello"})) == set()
    for name in ("every", "timeout"):  # built-in kinds have unkeyed settings of these names
        assert new_kinds(before, plan(**{"evals.size.judge": {"kind": "prompt_size", name: 2}})) == {"judge"}
    every_kind_study(monkeypatch, tmp_path, version="2")
    assert before.nodes.keys().isdisjoint(plan().nodes)


@pytest.mark.parametrize(
    ("code", "cause"),
    [("import absent_library", "absent_library"), ("raise SystemExit(3)", "SystemExit"), ("X = 3", "not a")],
)
def test_a_broken_plugin_is_named_and_harms_only_its_own_studies(monkeypatch, tmp_path, capsys, code, cause):
    (tmp_path / "broken.py").write_text(code)
    entries = {f"forklab.{family.name}": {"odd": "broken:X"} for family in kinds.FAMILIES}
    install(monkeypatch, tmp_path, "bad-plugin", "0.3", entries)
    assert run_tiny(one_stage_study(tmp_path, {"kind": "sft", "data": "chats", "steps": 1})).failures == ()
    with pytest.raises(forklab.InputError, match=f"stages.only: .*bad-plugin 0.3.*{cause}"):
        forklab.plan(one_stage_study(tmp_path, {"kind": "odd"}), store=tmp_path / "store")
    for command in ("schema", "kinds"):
        with pytest.raises(SystemExit, match="0"):
            cli.main([command])
    schema, _, listing = capsys.readouterr().out.partition("\nstages: ")
    assert "DpoStage" in json.loads(schema)["$defs"]
    assert listing.count("bad-plugin 0.3, which fails to import") == len(kinds.FAMILIES)


def test_a_plugin_replaces_neither_a_built_in_kind_nor_another_plugins(monkeypatch, tmp_path):
    built_in = kinds.STAGES.load("sft")
    for name in ("one", "two"):
        install(
            monkeypatch, tmp_path, name, "1", {"forklab.stages": {"sft": "json:loads", "x": "json:loads"}}
        )
    assert kinds.STAGES.load("sft") is built_in
    with pytest.raises(forklab.InputError, match="one 1 and two 1 both provide"):
        kinds.STAGES.load("x")


def test_a_judge_that_implements_nothing_is_refused_when_it_is_read():
    class Idle(BaseJudge):
        pass

    with pytest.raises(ValueError, match=r"Idle has no method judge\(prompts, replies\)"):
        Idle(kind="idle")
