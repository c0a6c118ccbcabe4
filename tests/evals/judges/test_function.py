import pytest
from support.studies import compute, run_tiny, tiny_study

from forklab.errors import InputError
from forklab.runner.api import plan
from forklab.runner.collect import collect

MINE = {"kind": "function", "function": "mine.py:score", "data": "asks", "after": "sft", "max_new_tokens": 4}


def test_the_function_scores_stored_replies_and_an_edit_samples_nothing(tmp_path):
    study = tiny_study(tmp_path, {"arms": {}, "contrasts": {}}, evals={"mine": MINE | {"metric": "size"}})
    (tmp_path / "mine.py").write_text("scores = len")
    with pytest.raises(InputError, match=r"evals\.mine.*Did you mean 'scores'"):
        run_tiny(study)
    code = "score = lambda prompt, reply, row: {'size': len(reply), 'n': int(row['prompt'][4]) or None}"
    (tmp_path / "mine.py").write_text(code)
    compute(study)
    records = collect(plan(study, store=tmp_path / "store"), {})
    values = records.items.query("eval == 'mine'").fillna(-1).groupby("metric")["value"].agg(list).to_dict()
    assert values == {
        "size": [len(r.text) for r in records.completions if r.eval == "mine"],
        "n": [-1, 1, 2, 3],
    }
    (tmp_path / "mine.py").write_text("score = lambda *_: 1")
    assert [node.kind for node in plan(study, store=tmp_path / "store").pending.values()] == ["judge"]
