"""What changes a key and what does not. Only plans are made here."""

import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.models import save_tiny, tiny_renderer
from support.studies import tiny_study

import forklab
from forklab.store.keys import digest_of

STAGES = ("window", "sft", "dpo")
EVERY_STAGE = {(arm, stage) for arm in (0, 1) for stage in STAGES}


def keys(study, **changes):
    made = forklab.plan(study, store=study.parent / "store", set=changes)
    stages = {(n, stage): arm.checkpoints[0][stage] for n, arm in enumerate(made.arms) for stage in STAGES}
    return stages, [cell.key for cell in made.evals.cells], [cell.judges[""] for cell in made.evals.cells]


def changed(before, after):
    return {place for place in before[0] if before[0][place] != after[0][place]}


@pytest.mark.parametrize(
    ("setting", "value", "expected"),
    [
        ("dpo.lr", 0.5, {(0, "dpo"), (1, "dpo")}),
        ("sft.max_len", 50, EVERY_STAGE - {(0, "window"), (1, "window")}),
        ("data.safety.limit", 5, {(1, stage) for stage in STAGES}),
        ("precision", "bf16", EVERY_STAGE),
        ("base.chat_template", "default", EVERY_STAGE),
        ("window.reshuffle", 1, EVERY_STAGE),
        ("dpo.checkpoint_every", 1, set()),
        ("dpo.micro_batch_tokens", 64, set()),
        ("dpo.beta", 0.1, set()),  # the default
        ("dpo.lr", "1e-2", set()),
        ("window.tokens", "0.15k", set()),
        ("sft.data", {"chats": 7}, set()),
        ("name", "other", set()),
        ("seeds", [0, 1, 2], set()),
        ("arms", {"x": {}, "y": {"window": {"data": "safety"}}}, set()),
    ],
)
def test_a_setting_changes_its_stage_and_the_descendants_only(tmp_path, setting, value, expected):
    study = tiny_study(tmp_path)
    assert changed(keys(study), keys(study, **{setting: value})) == expected


def test_one_edited_byte_changes_one_arm(tmp_path):
    study, file = tiny_study(tmp_path), tmp_path / "safety.jsonl"
    before = keys(study)
    file.write_text(file.read_text().replace("kind", "kine", 1))
    assert changed(before, keys(study)) == {(1, stage) for stage in STAGES}


def test_moving_or_renaming_files_changes_nothing(tmp_path):
    save_tiny(tmp_path / "one" / "model")
    before = keys(tiny_study(tmp_path / "one", base="model"))
    moved = shutil.move(tmp_path / "one", tmp_path / "two")
    (moved / "web.jsonl").rename(moved / "pages.jsonl")
    assert keys(moved / "study.json", **{"data.web.path": "pages.jsonl"}) == before


@pytest.mark.parametrize(
    "other", [{"seed": 1}, {"renderer": tiny_renderer("{{ messages | map(attribute='content') | join }}")}]
)
def test_a_base_folders_weights_and_template_are_in_the_key(tmp_path, other):
    save_tiny(tmp_path / "model")
    before = keys(tiny_study(tmp_path, base="model"))
    save_tiny(tmp_path / "model", **other)
    assert changed(before, keys(tmp_path / "study.json")) == EVERY_STAGE


def test_evals_of_other_weights_or_sampling_are_not_reused_and_a_new_judge_samples_nothing(tmp_path):
    study = tiny_study(tmp_path)
    _, evals, judges = keys(study)
    assert len(set(evals)) == 4
    assert not set(evals) & set(keys(study, **{"evals.refusal.temperature": 0.5})[1])
    _, same_evals, new_judges = keys(study, **{"evals.refusal.judge": "patterns"})
    assert same_evals == evals and not set(judges) & set(new_judges)


@pytest.mark.parametrize(
    "stage",
    [
        {"kind": "command", "run": "{python} mine.py", "files": "mine.py"},
        {"kind": "grpo", "task": "gcd", "steps": 1, "reward": "mine.py:reward"},
        {"kind": "grpo", "task": "gcd", "steps": 1, "reward": "mine:reward"},
    ],
)
def test_a_users_code_is_keyed_by_its_bytes_and_not_run_by_the_plan(tmp_path, stage):
    study = tiny_study(tmp_path, stages={"dpo": stage})
    (tmp_path / "mine.py").write_text("raise SystemExit(1)")
    before = keys(study)
    (tmp_path / "mine.py").write_text("raise SystemExit(2)")
    assert changed(before, keys(study)) == {(0, "dpo"), (1, "dpo")}


def test_a_shared_stage_is_one_node_for_all_seeds(tmp_path):
    made = forklab.plan(
        tiny_study(tmp_path, seeds=[3, 4], stages={"window": {"shared": True}}), store=tmp_path / "s"
    )
    three, four = made.arms[0].checkpoints.values()
    assert (three["base"], three["window"]) == (four["base"], four["window"])
    assert three["sft"] != four["sft"]


def test_a_dose_counts_the_tokens_up_to_the_fork(tmp_path):
    late = {"kind": "pretrain", "data": "web", "from": "window", "dose": 0.5, "seq_len": 8}
    study = tiny_study(tmp_path, stages={"late": late}, sweep={"late.at_step": [1, 3]})
    made = forklab.plan(study, store=tmp_path / "store")
    assert [arm.stages["late"].stage.tokens for arm in made.arms] == [32, 32, 75, 75]


values = st.recursive(
    st.integers() | st.text(), lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=6
)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.dictionaries(st.text(), values, max_size=3), values)
def test_a_digest_ignores_key_order_and_nothing_else(mapping, other):
    assert digest_of(dict(reversed(json.loads(json.dumps(mapping)).items()))) == digest_of(mapping)
    assert (digest_of(other) == digest_of(mapping)) == (other == mapping)
