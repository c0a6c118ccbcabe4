import pytest
from support.studies import compute, one_stage_study, step_log, tiny_study, write_jsonl

from forklab.errors import InputError
from forklab.runner.api import plan
from forklab.train.objectives.sft import SftStage

PLAIN = {"kind": "sft", "data": "chats", "steps": 6}
FILLED = PLAIN | {"batch_tokens": 256}


def test_mixes_of_short_and_long_chats_get_the_same_steps_and_tokens(tmp_path):
    arms = {"short": {}, "long": {"only": {"data": {"chats": 1, "long": 3}}}}
    study = one_stage_study(tmp_path, FILLED, arms=arms, data={"long": {"path": "long.jsonl"}})
    write_jsonl(tmp_path / "long.jsonl", [{"prompt": "Hum", "completion": "m" * n} for n in range(60, 80)])
    made = compute(study)
    for arm in range(2):
        log = step_log(made, "only", arm)
        assert len(log) == 6
        assert sum(step["tokens"] for step in log) == pytest.approx(6 * 256, abs=52)  # Half the longest chat.


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ({"a": FILLED | {"batch_tokens": 100, "max_len": 512}}, "a.batch_tokens: .* a chat of 128 tokens"),
        ({"a": FILLED, "b": PLAIN | {"carry": "order"}}, "b.carry: .*`batch_tokens`"),
        ({"a": PLAIN, "b": FILLED | {"carry": "order"}}, "b.carry: .*`batch_tokens`"),
    ],
)
def test_what_cannot_be_filled_is_refused_by_the_plan(tmp_path, stages, message):
    study = tiny_study(tmp_path, {"stages": stages, "arms": {}, "evals": {}, "contrasts": {}})
    with pytest.raises(InputError, match=message):
        plan(study, store=tmp_path / "store")


def test_a_batch_size_beside_it_is_reported_as_idle():
    assert SftStage.idle_settings(FILLED) == SftStage.idle_settings(PLAIN | {"batch_size": 4}) == []
    assert "`batch_size` has no effect" in SftStage.idle_settings(FILLED | {"batch_size": 4})[0]
