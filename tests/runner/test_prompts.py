"""The prompts and stop tokens that a whole study gives a model."""

import json

import pytest
from support.models import save_tiny, tiny_renderer
from support.studies import checkpoint, compute, one_stage_study, run_tiny, tiny_study, write_jsonl

from forklab.errors import InputError
from forklab.evals.items import prompt_tokens
from forklab.nodes.evals import read_items
from forklab.text.tokenizer import load_renderer

USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
SOUND = {"text": "T", "prompt": "Q", "completion": "A", "answer": "1", "chosen": "A", "rejected": "B"}
TURNS = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
NO_TOOLS = TURNS.replace("in messages", "in messages if m.role != 'tool'")


def study_on(folder, kind, row, template=None, **changes):
    stage = {"kind": kind, "data": "chats", "steps": 1} | ({"seq_len": 8} if kind == "pretrain" else {})
    study = one_stage_study(folder, stage, base={"chat_template": template}, **changes)
    write_jsonl(folder / "chats.jsonl", [{"messages": [USER, REPLY]}] * (kind == "sft") + [SOUND, row])
    return study


@pytest.mark.parametrize(
    "settings",
    [
        {"kind": "loss", "view": "chat"},
        {"kind": "kl", "view": "chat"},
        {"kind": "kl", "view": "prompt"},
        {"kind": "direction", "versus": "pairs", "against": "only"},
    ],
)
def test_an_eval_that_samples_nothing_is_refused_before_training(tmp_path, settings):
    turns = [USER, REPLY, {"role": "tool", "content": "1", "tool_call_id": "a"}]
    tool_chat = {"messages": [*turns, REPLY] if settings.get("view") == "chat" else [*turns, USER]}
    evals = {"loss": settings | {"data": "asks"}}
    study = study_on(tmp_path, "sft", SOUND, NO_TOOLS, evals=evals)
    write_jsonl(tmp_path / "asks.jsonl", [tool_chat, SOUND | {"prompt": "Another"}])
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
    stops = renderer.tokenizer.convert_tokens_to_ids(["</s>", "<|user|>"])
    config.write_text(json.dumps({"eos_token_id": stops}))
    trained = checkpoint(compute(study), "only")
    assert json.loads((trained / "generation_config.json").read_text())["eos_token_id"] == stops
    assert load_renderer(trained).stop_ids == set(stops)
