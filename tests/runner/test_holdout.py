"""Held-out items that training sees anyway raise an alarm, without `decontaminate`."""

import pytest
from support.studies import run_tiny, tiny_study, write_jsonl

SHORT = [{"prompt": f"Say {n}", "completion": "No."} for n in range(6)]


def overlap(tmp_path, rows, kind, other=()):
    data = {"own": {"path": write_jsonl(tmp_path / "own.jsonl", rows), "holdout": 3}}
    data |= {"other": {"path": write_jsonl(tmp_path / "other.jsonl", other)}} if other else {}
    stage = {"kind": "pretrain", "data": dict.fromkeys(data, 1), "steps": 1, "seq_len": 16}
    sections = {"data": data, "stages": {"only": stage}, "evals": {"held": {"kind": kind, "data": "own"}}}
    results = run_tiny(tiny_study(tmp_path, sections | {"arms": {}, "contrasts": {}}))
    found = results.design.evals[0].overlap
    assert bool(found) == ("overlap" in [alarm.kind for alarm in results.alarms])
    return found


@pytest.mark.parametrize(("kind", "found"), [("refusal", ("2",)), ("loss", None)])
def test_a_held_out_prompt_with_another_reply_leaks_for_evals_that_read_prompts(tmp_path, kind, found):
    assert overlap(tmp_path, [*SHORT, {"prompt": "Say 1", "completion": "Yes."}], kind) == found


def test_a_held_out_document_in_another_source_and_layout_leaks(tmp_path):
    rows = [{"text": f"Page {n} is about rain."} for n in range(6)]
    assert overlap(tmp_path, rows, "loss", [{"content": "page 2 is  about rain.\n"}]) == ("3",)


def test_a_sound_holdout_raises_nothing(tmp_path):
    assert overlap(tmp_path, SHORT, "refusal", [{"text": "Say 10"}]) is None
