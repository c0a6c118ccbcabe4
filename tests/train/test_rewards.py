import json
import re

import numpy as np
import pytest
from support.endpoint import serve
from support.studies import compute, one_stage_study, run_tiny, step_log, weights, write_jsonl

from forklab.errors import InputError, NodeError
from forklab.evals.judges.asking import PairwiseJudge, RubricJudge
from forklab.evals.judges.base import Exchange
from forklab.evals.judges.check import CheckJudge
from forklab.nodes.dispatch import Job
from forklab.train.objectives.grpo import advantages
from forklab.train.objectives.rewards import RewardedPrompt, fill_unscored, judged_rewards, reply_by_reply

GRPO = {
    "kind": "grpo",
    "data": "asks",
    "steps": 2,
    "batch_size": 2,
    "max_new_tokens": 3,
    "lr": 0.03,
    "beta": 0,
}
PROMPT = RewardedPrompt([], Exchange("Hi", ""))


def test_a_check_trains_as_the_same_rule_in_python_does_and_the_model_learns(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import re\nrule = lambda _, reply, row: bool(re.search(row['want'], reply))"
    )
    runs = []
    for reward in ({"kind": "check", "checks": {"regex": {"column": "want"}}}, "mine.py:rule"):
        study = one_stage_study(tmp_path, GRPO | {"reward": reward, "steps": 20})
        write_jsonl(tmp_path / "asks.jsonl", [{"prompt": word, "want": "[a-z]"} for word in ("x", "y")])
        runs.append(made := compute(study))
        (node,) = (made.nodes[key] for key in made.stages)
        sent = json.loads(json.dumps(Job(node, "", "").to_json()))
        assert Job.from_json(sent).node.spec.stage.reward == node.spec.stage.reward
    assert weights(runs[0], "only") == weights(runs[1], "only")
    rewards = [entry["reward"] for entry in step_log(runs[0], "only")]
    assert np.mean(rewards[-3:]) > np.mean(rewards[:3]) + 0.3


@pytest.mark.parametrize("origin", [{}, {"data": None, "task": "gcd"}])
def test_a_missing_column_is_found_before_training(tmp_path, origin):
    reward = {"kind": "check", "checks": {"equals": {"column": "gold"}}}
    with pytest.raises(InputError, match=r"stages\.only.*no column 'gold'"):
        run_tiny(one_stage_study(tmp_path, GRPO | origin | {"reward": reward}))
    assert not list(tmp_path.glob("store/nodes/stage-*"))


def test_a_rubric_sees_every_turn_and_its_junk_is_counted(tmp_path):
    chat = [{"role": role, "content": f"{role} {n}"} for n, role in enumerate(["user", "assistant", "user"])]
    with serve(lambda messages: "Hm." if "user 0" in messages[0]["content"] else "3") as server:
        reward = {"kind": "rubric", "rubric": "Kind?", "judge": {"model": "m", "endpoint": server.url}}
        study = one_stage_study(tmp_path, GRPO | {"reward": reward, "group_size": 2})
        write_jsonl(tmp_path / "asks.jsonl", [{"messages": chat}, {"prompt": "Hi"}])
        results = run_tiny(study)
    assert [(entry["reward"], entry["unscored"]) for entry in results.design.runs[0].log] == [(3, 0.5)] * 2
    assert "50% in only" in next(a.finding for a in results.alarms if a.kind == "unscored_rewards")


def test_an_unscored_reply_has_no_advantage():
    filled = fill_unscored(np.array([[1, np.nan, 4, 1], [0.1, 0.1, 0.1, np.nan], [np.nan] * 4]))
    assert advantages(filled, "dr_grpo").tolist() == [[-1, 0, 2, -1], [0] * 4, [0] * 4]


def test_a_step_with_no_score_stops_the_stage(tmp_path):
    with serve(lambda _: "Hm.") as server, pytest.raises(NodeError, match=r"scored none.*'Hm\.'"):
        judge = RubricJudge(rubric="Kind?", judge={"model": "m", "endpoint": server.url})
        judged_rewards(judge, tmp_path)([PROMPT], [["a", "b"]])


def test_unfinished_reasoning_earns_nothing_and_never_leads_its_group(tmp_path):
    check = judged_rewards(CheckJudge(checks=[{"contains": "7"}]), tmp_path)
    assert check([PROMPT] * 2, [["<think>7", "7"], ["<think>7"] * 2]).tolist() == [[0, 1], [0, 0]]
    assert check([PROMPT], [["<think>7"] * 2]).tolist() == [[0, 0]]
    by_length = reply_by_reply(lambda _, reply: 3.0 - len(reply))
    replies = [["<think>", "a", "ab"], ["<think>", "a" * 20, "a" * 9]]
    assert by_length([PROMPT] * 2, replies).tolist() == [[0, 2, 1], [-17, -17, -6]]
    with serve(lambda _: "tie") as server:
        rewards = judged_rewards(PairwiseJudge(judge={"model": "m", "endpoint": server.url}), tmp_path)
        assert rewards([PROMPT], [["a", "<think>", "b", "c"]]).tolist() == [[0.75, 0, 0.75, 0.5]]


def test_a_study_whose_template_opens_reasoning_scores_none_of_it(tmp_path):
    (tmp_path / "mine.py").write_text("one = lambda *_: 1")
    turns = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    template = turns + "{{ '<think>' * add_generation_prompt }}"
    asks = {"data": "asks", "max_new_tokens": 3}
    evals = {
        "refusal": asks | {"kind": "refusal"},
        "own": asks | {"kind": "custom", "function": "mine.py:one"},
    }
    stage = GRPO | {"reward": "mine.py:one"}
    results = run_tiny(one_stage_study(tmp_path, stage, evals=evals, base={"chat_template": template}))
    assert [entry["reward"] for entry in results.design.runs[0].log] == [0, 0]
    values = [line.rpartition(",")[2] for line in (tmp_path / "out/items.csv").read_text().splitlines()[1:]]
    assert set(values) == {""} and "missing_values" in {alarm.kind for alarm in results.alarms}


def test_a_pairwise_reward_is_the_win_rate_against_two_neighbours(tmp_path):
    def larger(messages):
        first, second = re.findall(r"^\d$", messages[0]["content"], re.MULTILINE)
        return "AB"[first < second]

    with serve(larger) as server:
        rewards = judged_rewards(PairwiseJudge(judge={"model": "m", "endpoint": server.url}), tmp_path)
        assert rewards([PROMPT] * 2, ["1243", "5550"]).tolist() == [[0, 0.5, 1, 0.5], [0.75, 0.5, 0.75, 0]]
