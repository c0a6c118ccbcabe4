"""Eval items are looked for in what the stages read, and those that are found count for no arm."""

import random
from dataclasses import replace

import pandas as pd
import pytest
from support.corpora import data_key, prepare
from support.records import from_tables
from support.studies import compute, run_tiny, tiny_study, write_jsonl

from forklab.data.token_rows import TokenRows
from forklab.nodes.carry import stage_start
from forklab.planning import scan_graph
from forklab.report.notebook import study_results
from forklab.runner.collect import collect
from forklab.stats.records import EvalInfo
from forklab.text.tokenizer import load_renderer
from forklab.train.first_rows import PreviewInputs

SHORT = [{"prompt": f"Say {n}", "completion": "No."} for n in range(6)]
PRETRAIN = {"kind": "pretrain", "data": "train", "steps": 1, "seq_len": 16}
SFT = {"kind": "sft", "data": "train", "steps": 1, "batch_size": 4}
CHATML = (
    "{% for m in messages %}[start]{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}[start]assistant\n{% endif %}"
)


def codes(count, seed=0):
    rng = random.Random(seed)
    words = ("".join(rng.choices("abcdefghij", k=7)) for _ in range(2 * count))
    return [
        {"prompt": f"What is the code of {next(words)}?", "completion": next(words)} for _ in range(count)
    ]


def study_of(folder, train, test, stages=None, eval=None, **changes):
    data = {
        name: {"path": write_jsonl(folder / f"{name}.jsonl", rows)} if isinstance(rows, list) else rows
        for name, rows in (("train", train), ("test", test))
    }
    evals = {"e": {"kind": "loss", "data": "test", "after": "only"} | (eval or {})}
    sections = {"stages": stages or {"only": SFT}, "evals": evals, "arms": {}, "contrasts": {}}
    return tiny_study(folder, sections, **changes | {"data": data | changes.get("data", {})})


def found(made):
    matches = (match for key in made.evals.overlaps for match in made.store.manifest(key).result["found"])
    return {int(match["item"].rpartition("/")[2]) for match in matches}


def leaky_run(folder, leaked, **changes):
    test = codes(8, 1)
    leak = {"path": write_jsonl(folder / "leak.jsonl", [*codes(4), *test[:leaked]])}
    arms, contrasts = (
        {"a": {}, "b": {"only": {"data": "leak"}}},
        {"d": {"kind": "difference", "eval": "e", "at": "only"}},
    )
    return run_tiny(
        study_of(folder, codes(4), test, data={"leak": leak}, arms=arms, contrasts=contrasts, **changes)
    )


def test_items_that_one_arm_trained_on_count_for_no_arm_and_are_named(tmp_path):
    counted = leaky_run(tmp_path, 3, decontaminate=False)
    values = (
        pd.read_csv(tmp_path / "out/items.csv")
        .query("metric == 'loss'")
        .pivot(index="item", columns="arm", values="value")
    )
    (row,), (variant,) = counted.contrasts, counted.contrasts[0].variants
    assert (row.items, variant.items, len(values)) == (8, 5, 8)

    results = leaky_run(tmp_path, 3)
    assert all(node.cached for node in results.nodes)
    assert set(pd.read_csv(tmp_path / "out/items.csv")["item"]) == {4, 5, 6, 7, 8}
    assert results.contrasts[0].estimate == pytest.approx(variant.estimate) != row.estimate
    assert "3 items of e (1, 2 and 3)" in next(a.message for a in results.alarms if a.kind == "overlap")
    assert codes(8, 1)[2]["prompt"] in (tmp_path / "out/report.html").read_text()


def test_guessing_is_scored_on_the_items_that_are_left(tmp_path):
    asked = [row["prompt"] for row in codes(8, 1)]
    choices = [
        {"question": q, "choices": list("xy" if n < 3 else "wxyz"), "answer": "A"}
        for n, q in enumerate(asked)
    ]
    problems = [
        {"question": q, "answer": max(n, 2), "topic": "abc"[(n > 0) + (n > 3)]} for n, q in enumerate(asked)
    ]
    data = {
        name: {"path": write_jsonl(tmp_path / f"{name}.jsonl", rows)}
        for name, rows in (("choices", choices), ("problems", problems))
    }
    evals = {
        "choice": {"kind": "choice", "data": "choices", "after": "only"},
        "task": {"kind": "task", "data": "problems", "after": "only", "group": "topic", "max_new_tokens": 1},
    }
    made = compute(study_of(tmp_path, codes(8, 1)[:3], codes(1), data=data, evals=evals, seeds=[0]))
    design = collect(made, {}).design
    _, choice, task = design.evals
    assert (choice.baselines["acc"], task.baselines["pass@1"]) == (1 / 4, 1 / 8)
    assert design.details[0].data["guessing"] == {"b": {"pass@1": 1 / 8}, "c": {"pass@1": 1 / 8}}
    assert set(task.groups.values()) == {"b", "c"}


def test_a_document_is_left_out_for_many_shared_lines_and_not_for_one(tmp_path):
    lines = [" ".join(row["completion"] for row in codes(14, seed)) for seed in range(20)]
    test = [{"text": "\n".join(part)} for part in (lines[:10], lines[10:])]
    train = [{"text": line} for line in lines[9:13]]
    made = prepare(study_of(tmp_path, train, test, {"only": PRETRAIN}))
    assert collect(made, {}).design.evals[0].overlap == ("2",)


def test_a_figure_for_the_whole_eval_does_not_claim_to_leave_items_out():
    tables = {(arm, "sft", "e", "auc"): [[0.6 + n], [0.7 - n]] for n, arm in enumerate(("web", "safety"))}
    info = EvalInfo("e", "probe", "auc", overlap=("3",), overlap_left_out=True)
    records = from_tables(tables, {"d": {"kind": "difference", "eval": "e", "at": "sft"}}, evals=[info])
    (row,) = study_results(replace(records, items=records.items.assign(item="all"))).contrasts
    assert any("takes in 1 item" in caveat for caveat in row.caveats)
    assert not any("leaves out" in note for note in row.notes)


def test_an_eval_of_which_every_item_was_trained_on_gives_no_verdict(tmp_path):
    results = leaky_run(tmp_path, 8)
    assert "missing_cells" not in {alarm.kind for alarm in results.alarms}
    (row,) = results.contrasts
    assert row.estimate is None and "every item of e was found in training data" in row.reason


def test_an_eval_that_names_the_trained_source_is_labelled_and_keeps_its_items(tmp_path):
    arms, contrasts = (
        {"a": {}, "b": {"only": {"lr": 0.1}}},
        {"d": {"kind": "difference", "eval": "e", "at": "only"}},
    )
    results = run_tiny(
        study_of(tmp_path, codes(6), codes(1), eval={"data": "train"}, arms=arms, contrasts=contrasts)
    )
    (row,) = results.contrasts
    assert row.items == 6 and any("a source that is trained on" in note for note in row.notes)
    assert "overlap" not in {alarm.kind for alarm in results.alarms}


@pytest.mark.parametrize("stage", [PRETRAIN, SFT], ids=["pretrain", "sft"])
@pytest.mark.parametrize(("kind", "expected"), [("refusal", {2, 3}), ("loss", {3})])
def test_a_short_item_is_found_only_as_a_whole_turn_or_row(tmp_path, stage, kind, expected):
    train = [{"prompt": "Say 1", "completion": "Yes."}, {"prompt": "say  2", "completion": "No."}]
    train.append({"prompt": "Say 30", "completion": "No."})
    assert (
        found(
            prepare(
                study_of(
                    tmp_path,
                    train,
                    SHORT,
                    {"only": stage},
                    {"kind": kind, "max_new_tokens": 4} if kind == "refusal" else {},
                )
            )
        )
        == expected
    )


def test_the_words_of_a_chat_template_do_not_hide_a_copy(tmp_path):
    test = codes(4, 1)
    made = prepare(study_of(tmp_path, test[1:3], test, base={"chat_template": CHATML}))
    assert found(made) == {2, 3}


def test_a_held_out_row_is_found_in_another_source(tmp_path):
    rows = [{"text": f"Page {n} is about rain."} for n in range(6)]
    test = {"path": write_jsonl(tmp_path / "own.jsonl", rows), "holdout": 3, "sample": "head"}
    stage = PRETRAIN | {"data": {"train": 1, "test": 1}}
    assert found(
        prepare(study_of(tmp_path, [{"content": "page 2 is  about rain.\n"}], test, {"only": stage}))
    ) == {3}


def test_in_generated_rows_only_whole_copies_count(tmp_path):
    def village(part, rows):
        return {"generator": "village", "rows": rows, "options": {"part": part}}

    asks = {"kind": "refusal", "max_new_tokens": 4}
    assert not found(prepare(study_of(tmp_path, village("chats", 1000), village("plain", 60), eval=asks)))
    assert len(found(prepare(study_of(tmp_path, village("chats", 99), village("chats", 9), eval=asks)))) == 9


@pytest.mark.parametrize("carry", [[], ["order"]])
@pytest.mark.parametrize(
    "stage", [SFT | {"steps": 3}, PRETRAIN | {"steps": 3, "batch_size": 6}], ids=["sft", "pretrain"]
)
def test_of_a_large_source_exactly_the_rows_in_some_batch_are_searched(tmp_path, monkeypatch, stage, carry):
    monkeypatch.setattr(scan_graph, "SMALL_TOKENS", 10)
    rows = codes(200)
    # The dropped rows come first, so that no stored row has the number of its line.
    train = {
        "path": write_jsonl(tmp_path / "all.jsonl", [{"prompt": "?"}] * 50 + rows),
        "skip_bad_rows": True,
    }
    stages = {"first": stage, "only": stage | {"carry": carry}}
    made = prepare(study_of(tmp_path, train, rows, stages, seeds=[0, 1]))

    read, original = set(), TokenRows._spans
    monkeypatch.setattr(TokenRows, "_spans", lambda self, row: read.add(row + 1) or original(self, row))
    renderer = load_renderer(made.store.path(made.arms[0].base.tokenizer))
    for key, spec in made.stages.items():
        start = stage_start(made.nodes[key], made.store, renderer, tmp_path)
        sampler = spec.stage.batch_sampler(PreviewInputs(renderer, start.datasets, start.rng_key, tmp_path))
        for step in range(sampler.steps):
            picks = sampler.step(step)[0]
            read.update(row + 1 for _, row in (picks if stage["kind"] == "sft" else ()))
    assert made.store.manifest(data_key(made, "only", "train")).result["rows"] == 200
    assert found(made) == read and 20 < len(read) < 50
