import pytest
from support.models import save_tiny
from support.studies import tiny_study
from support.subjects import measured, prepared

from forklab.errors import InputError, NodeError
from forklab.runner.api import plan

ROWS = [{"prompt": "Sky?", "n": 2}, {"prompt": "The colour?", "n": 5}]
CUSTOM = {"kind": "custom", "function": "mine.py:score", "data": "rows", "max_new_tokens": 3}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"))


def scored(model, folder, code, **settings):
    (folder / "mine.py").write_text(f"score = lambda {code}")
    return measured(CUSTOM | settings, model, folder=folder, rows=ROWS)


def test_the_function_sees_each_prompt_reply_and_row(model, tmp_path):
    code = "prompt, reply, row: {'score': len(prompt) * row['n'], 'size': len(reply), 'none': None}"
    result = scored(model, tmp_path, code)
    assert result.values == {
        "score": {"1": 8, "2": 55},
        "size": {reply.item: len(reply.text) for reply in result.replies},
        "none": {"1": None, "2": None},
    }


def test_a_function_of_the_checkpoint_gets_its_folder(model, tmp_path):
    code = "folder, rows: (row['n'] * (folder / 'config.json').exists() for row in rows)"
    result = scored(model, tmp_path, code, reads="checkpoint", metric="mine")
    assert (result.values, result.replies) == ({"mine": {"1": 2, "2": 5}}, [])


@pytest.mark.parametrize(
    ("code", "settings", "message"),
    [
        ("*_: 1 / 0", {}, "raised ZeroDivisionError on item 1"),
        ("*_: '0.5'", {}, "Return a number"),
        ("*_: {'other': 1}", {}, "Include 'score'"),
        ("*_: 80", {"rate": True}, "between 0 and 1"),
        ("*_: [1]", {"reads": "checkpoint"}, "for 2 rows"),
    ],
)
def test_a_wrong_result_stops_the_eval(model, tmp_path, code, settings, message):
    with pytest.raises(NodeError, match=message):
        scored(model, tmp_path, code, **settings)


def test_a_wrong_name_is_found_while_preparing(tmp_path):
    (tmp_path / "mine.py").write_text("scores = len")
    with pytest.raises(InputError, match="Did you mean 'scores'"):
        prepared(CUSTOM, tmp_path, rows=ROWS)


def test_editing_the_function_changes_the_keys_of_evals_alone(tmp_path):
    study, keys = tiny_study(tmp_path, evals={"mine": CUSTOM | {"data": "asks"}}), []
    for body in ("0", "1"):
        (tmp_path / "mine.py").write_text(f"score = lambda *_: {body}")
        keys.append(set(plan(study, store=tmp_path / "store").nodes))
    assert {key.partition("-")[0] for key in keys[0] ^ keys[1]} == {"items", "check", "overlap", "eval"}
