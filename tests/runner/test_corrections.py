"""Keys change where the release was wrong, and nowhere else. tests/release holds the unchanged keys."""

import json
import subprocess
import sys

import pytest
from support.models import save_tiny, tiny_renderer
from support.studies import checkpoint, compute, one_stage_study, run_tiny, tiny_study, write_jsonl

import forklab
from forklab.errors import InputError
from forklab.evals.items import prompt_tokens
from forklab.nodes.evals import read_items
from forklab.planning import corrections
from forklab.store.store import Store
from forklab.text.tokenizer import load_renderer

USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
SOUND = {"text": "T", "prompt": "Q", "completion": "A", "answer": "1", "chosen": "A", "rejected": "B"}
TURNS = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
TRIMS = TURNS.replace("m.content", "m.content | trim")
FORGETS = TURNS.replace("m.content", "m.content.split('</think>')[-1]")
NO_TOOLS = TURNS.replace("in messages", "in messages if m.role != 'tool'")
HEADER = TURNS.replace("{{ m.content }}", "{{ '[final]' * (m.role == 'assistant') }}{{ m.content }}")
TOOL_CHAT = {"messages": [USER, REPLY, {"role": "tool", "content": "1", "tool_call_id": "a"}, REPLY]}


def corrected(study):
    nodes = forklab.plan(study, store=study.parent / "store").nodes.values()
    return {node.kind: node.identity["corrections"] for node in nodes if "corrections" in node.identity}


def study_on(folder, kind, row, template=None, **changes):
    stage = {"kind": kind, "data": "chats", "steps": 1} | ({"seq_len": 8} if kind == "pretrain" else {})
    study = one_stage_study(folder, stage, base={"chat_template": template}, **changes)
    write_jsonl(folder / "chats.jsonl", [{"messages": [USER, REPLY]}] * (kind == "sft") + [SOUND, row])
    return study


@pytest.mark.parametrize(
    ("kind", "row", "template", "correction"),
    [
        ("pretrain", {"text": "<b>9</b>", "label": 0, "weight": 1}, HEADER, None),
        ("pretrain", {"text": "<s>9"}, None, "special-token text"),
        ("pretrain", {"text": "T", "Weight": 0}, None, "row fields"),
        ("sft", SOUND | {"id": "<s>", "label": True, "tools": []}, None, None),
        ("sft", {"messages": [USER | {"weight": 0}, REPLY | {"weight": 1}]}, None, None),
        ("sft", {"messages": [USER, REPLY | {"weight": 0}, USER, REPLY]}, None, "row fields"),
        ("sft", {"messages": [USER, REPLY | {"thinking": "Hm."}]}, TURNS, "row fields"),
        ("sft", {"prompt": "Q", "completion": "A", "label": False}, None, "row fields"),
        ("sft", {"prompt": "Q", "completion": "A</s>"}, None, "special-token text"),
        ("sft", {"prompt": "Q ", "completion": "A"}, TRIMS, None),
        ("sft", {"prompt": "Q", "completion": "A\n"}, TRIMS, "chat template"),
        ("sft", {"prompt": "Q", "completion": "Hm.</think>A"}, TURNS, None),
        ("sft", {"prompt": "Q", "completion": "Hm.</think>A"}, FORGETS, "chat template"),
        ("sft", TOOL_CHAT, None, None),
        ("sft", TOOL_CHAT, NO_TOOLS, "row fields"),
        ("sft", {"prompt": "Q C", "input": "C", "completion": "A"}, None, None),
        ("sft", {"prompt": "Q", "input": "C", "completion": "A"}, None, "whole prompt"),
        ("dpo", SOUND, HEADER, "chat template"),
        ("grpo", {"question": " Q\n", "answer": "So. #### 1"}, None, None),
        ("grpo", {"question": "Q", "answer": "1", "system": "S"}, None, "whole prompt"),
        ("grpo", {"question": "Q", "answer": "So it is \\boxed{41}."}, None, "gold answer"),
    ],
)
def test_tokenized_data_gets_a_new_key_only_if_it_changes(tmp_path, kind, row, template, correction):
    expected = {"data": [correction]} if correction else {}
    expected |= {"stage": ["answer checker"]} if kind == "grpo" else {}
    assert corrected(study_on(tmp_path, kind, row, template)) == expected


def test_a_special_token_is_found_behind_json_escapes_but_not_in_rows_that_are_left_out(tmp_path):
    study = study_on(tmp_path, "pretrain", SOUND)
    for spelling in ("<\\/s>", "\\u003cs\\u003e"):
        (tmp_path / "chats.jsonl").write_text(f'{{"text": "T"}}\n{{"text": "{spelling}"}}\n')
        assert corrected(study) == {"data": ["special-token text"]}
    assert corrected(study_on(tmp_path, "pretrain", {"text": "<s>"}, data={"chats": {"limit": 1}})) == {}


@pytest.mark.parametrize(
    ("cells", "touched"),
    [("'@home' is a tag,x", True), ('"\'=1, 2",x', True), ("'Tis,'-", False), ("@a,x", False)],
)
def test_a_cell_that_lost_its_quote_is_read_again(tmp_path, cells, touched):
    (tmp_path / "rows.csv").write_text(f"text,note\nplain,x\n{cells}\n")
    loss = {"loss": {"kind": "loss", "data": "chats"}}
    study = study_on(tmp_path, "pretrain", SOUND, data={"chats": {"path": "rows.csv"}}, evals=loss)
    assert corrected(study).keys() == ({"tokenizer", "data", "items", "eval"} if touched else set())


def test_generated_rows_are_corrected_for_their_template(tmp_path):
    data = {"sums": {"generator": "problems", "options": {"task": "gcd"}}}
    stage = {"kind": "sft", "data": "sums", "steps": 1}
    for template, expected in ((TURNS, {}), (HEADER, {"data": ["chat template"]})):
        assert (
            corrected(one_stage_study(tmp_path, stage, data=data, base={"chat_template": template}))
            == expected
        )


def test_an_eval_is_measured_again_without_training_again(tmp_path):
    study = tiny_study(tmp_path)
    write_jsonl(tmp_path / "asks.jsonl", [{"prompt": "Strike out <s>9"}])
    assert corrected(study).keys() == {"check", "eval"}


def test_an_eval_that_samples_nothing_is_still_refused_before_training(tmp_path):
    evals = {"loss": {"kind": "loss", "data": "asks", "view": "chat"}}
    study = study_on(tmp_path, "sft", SOUND, NO_TOOLS, evals=evals)
    write_jsonl(tmp_path / "asks.jsonl", [TOOL_CHAT])
    with pytest.raises(InputError, match=r"evals\.loss, item 1.*the tool turn"):
        run_tiny(study)
    assert not list(tmp_path.glob("store/nodes/stage-*"))


@pytest.mark.parametrize("meant", [False, True])
def test_a_task_eval_has_the_whole_prompt_and_its_sources_special_tokens(tmp_path, meant):
    evals = {"sums": {"kind": "task", "data": "asks", "shots": 1, "max_new_tokens": 1}}
    study = study_on(tmp_path, "sft", SOUND, evals=evals, data={"asks": {"special_tokens": meant}})
    rows = [{"system": "S", "context": f"C{n}", "question": "<s>Q", "answer": n} for n in (1, 2)]
    write_jsonl(tmp_path / "asks.jsonl", rows)
    made = compute(study)
    renderer, (item,) = (
        load_renderer(checkpoint(made, "only")),
        read_items(made.store.path(made.evals.items["sums"])),
    )
    (tokens,) = prompt_tokens(item, renderer)
    assert (
        renderer.text(tokens)
        == "<s>System: S\nUser: <s>Q\n\nC1\nAssistant: 1</s>\nUser: <s>Q\n\nC2\nAssistant:"
    )
    assert tokens.count(renderer.tokenizer.bos_token_id) == (3 if meant else 1)


def test_the_bases_stop_tokens_are_kept(tmp_path):
    renderer = tiny_renderer(None, ["<|user|>"])
    config = save_tiny(tmp_path / "base", renderer=renderer) / "generation_config.json"
    stages = {"only": {"kind": "sft", "data": "chats", "steps": 1}}
    study = tiny_study(tmp_path, {"base": "base", "stages": stages, "arms": {}, "evals": {}, "contrasts": {}})
    assert corrected(study) == {}
    stops = renderer.tokenizer.convert_tokens_to_ids(["</s>", "<|user|>"])
    config.write_text(json.dumps({"eos_token_id": stops}))
    assert corrected(study) == {"base": ["stop tokens"]}
    trained = checkpoint(compute(study), "only")
    assert json.loads((trained / "generation_config.json").read_text())["eos_token_id"] == stops
    assert load_renderer(trained).stop_ids == set(stops)


def test_a_warm_store_gives_the_same_keys_without_reading_rows(tmp_path, monkeypatch):
    study = study_on(tmp_path, "sft", SOUND | {"weight": 0})
    cold = list(forklab.plan(study, store=tmp_path / "none").nodes)
    Store(tmp_path / "store").create()
    assert corrected(study)
    monkeypatch.delattr(corrections, "_first_correction")
    assert list(forklab.plan(study, store=tmp_path / "store").nodes) == cold


def test_planning_finds_corrections_without_transformers(tmp_path):
    save_tiny(tmp_path / "base", renderer=tiny_renderer(HEADER))
    study = tiny_study(tmp_path, {"base": "base"})
    code = (
        f"import sys, forklab; plan = forklab.plan({str(study)!r}, store={str(tmp_path / 'store')!r})\n"
        "assert any('corrections' in node.identity for node in plan.nodes.values())\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
