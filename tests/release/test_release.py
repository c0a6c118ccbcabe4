"""What the releases computed and documented goes on working. write_fixtures.py wrote their files."""

import importlib
import json
import zipfile
from unittest.mock import ANY

import numpy as np
import pytest
from release.node_keys import HERE, node_keys, unpack

import forklab
from forklab.data.generators.village import VillageGenerator
from forklab.kinds import EVALS, GENERATORS, JUDGES, SOURCES, STAGES, TASKS
from forklab.study.keying import KeyedIfSet, generator_identity

KEYS = json.loads((HERE / "keys.json").read_text())
RELEASES = ("244468a", "9b8152a")
RATES = ("refusal", "acc", "pass@1")
DOCUMENTED = {
    "forklab": "InputError NodeError Results analyze apply_filter audit_filter export fit_filter "
    "label_corpus load_filter plan power rebuild_report run",
    "forklab.curate.inputs": "read_labelled read_norms",
    "forklab.curate.label": "label_corpus",
    "forklab.curate.pipeline": "CascadeFilter",
    "forklab.model.gru": "GruForCausalLM",
    "forklab.randomness": "stream",
    "forklab.report.blocks": "section",
    "forklab.report.sections": "SECTIONS",
    "forklab.stats.records": "Records",
    "forklab.study.assistant": "Assistant",
    "forklab.study.tasks": "GradedTask",
    "forklab.tasks.catalog": "constant_baseline draw_problem guessing_pass_at_k problem_set reward",
    "forklab.tasks.problems": "Problem problem_from_fields",
}


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("name", KEYS)
def test_every_node_keeps_its_key(name, copy, tmp_path):
    assert node_keys(copy / "studies" / f"{name}.yaml", tmp_path) == KEYS[name]


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        (family, kind)
        for family in (STAGES, SOURCES, GENERATORS, TASKS, EVALS, JUDGES)
        for kind in family.built_in
        if kind != "checkpoints"  # That stage computes nothing, so it has no key.
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_pinned_keys_cover_every_kind(family, kind, copy, tmp_path, monkeypatch):
    """Raising a kind's `key_version` changes a pinned key."""
    # An eval such as `check` is a judge of the same name, and that judge's version is the one that counts.
    spec = (JUDGES if kind in JUDGES.built_in else family).load(kind)
    monkeypatch.setattr(spec, "key_version", spec.key_version + 1)
    studies = ("later-kinds", "every-setting")
    assert any(node_keys(copy / "studies" / f"{name}.yaml", tmp_path) != KEYS[name] for name in studies)


def test_an_option_that_a_generator_gains_changes_its_key_only_when_it_is_set():
    class Later(VillageGenerator):
        weather: KeyedIfSet[str] = "dry"

    before = generator_identity(VillageGenerator(part="life"))
    assert (
        generator_identity(Later(part="life"))
        == before
        != generator_identity(Later(part="life", weather="wet"))
    )


@pytest.mark.parametrize("module", DOCUMENTED)
def test_documented_names_can_be_imported(module):
    imported = importlib.import_module(module)
    assert [name for name in DOCUMENTED[module].split() if not hasattr(imported, name)] == []


# A rebuilt report has the stored scores and estimates, and today's rules for intervals and verdicts.
JUDGED_ANEW = {"low", "high", "p", "p_adjusted", "tests", "item_share", "within_margin", "trails_at_most"}
JUDGED_ANEW |= {"verdict", "outcome", "provisional", "caveats", "next_step"}


@pytest.mark.parametrize("release", RELEASES)
def test_a_results_folder_rebuilds_to_the_same_numbers(release, tmp_path):
    zipfile.ZipFile(HERE / release / "results.zip").extractall(tmp_path)
    released, items = (
        json.loads((tmp_path / "results.json").read_text()),
        (tmp_path / "items.csv").read_text(),
    )
    forklab.rebuild_report(tmp_path)
    assert (tmp_path / "items.csv").read_text() == items
    rebuilt = json.loads((tmp_path / "results.json").read_text())
    assert {alarm["kind"] for alarm in released.pop("alarms")} <= {
        alarm["kind"] for alarm in rebuilt["alarms"]
    }
    for row in (row for row in released["groups"] if row["metric"] in RATES):
        # 244468a let bounds pass what rates can be.
        row.update({end: np.clip(row[end], -1, 1) for end in ("low", "high") if row[end] is not None})
    effects = [
        part for found in released["explanations"] for part in (found["interaction"], *found["effects"])
    ]
    for row in [*released["contrasts"], *released["unplanned"], *released.get("rankings", ()), *effects]:
        row.update(dict.fromkeys(row.keys() & JUDGED_ANEW, ANY))
    assert_holds(rebuilt, released)


def assert_holds(now, then, place="results"):
    """Every key and number is still there. Keys may be added, and sentences reworded."""
    if isinstance(then, dict):
        for key in then.keys() - {"answer", "reason", "notes"}:
            assert_holds(now[key], then[key], f"{place}.{key}")
    elif isinstance(then, list):
        assert len(now) == len(then), place
        for index, pair in enumerate(zip(now, then, strict=True)):
            assert_holds(*pair, f"{place}[{index}]")
    else:
        assert now == (pytest.approx(then, rel=1e-9) if isinstance(then, float) else then), place


@pytest.mark.parametrize(("release", "format"), [("244468a", 1), ("9b8152a", 2)])
def test_a_saved_filter_decides_as_it_did(release, format, tmp_path):
    zipfile.ZipFile(HERE / release / "filter.zip").extractall(tmp_path)
    assert json.loads((tmp_path / "filter.json").read_text())["format"] == format
    released = json.loads((HERE / release / "filter-reasons.json").read_text())
    assert len(set(released.values())) > 1
    assert forklab.load_filter(tmp_path).reasons(list(released)) == list(released.values())
