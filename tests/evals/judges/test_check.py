import json

import pytest
from support.endpoint import serve
from support.models import save_tiny
from support.studies import compute, tiny_study, write_jsonl

from forklab.data.rows import Row
from forklab.errors import InputError
from forklab.evals.judges.base import Exchange
from forklab.evals.judges.check import CheckJudge
from forklab.nodes.dispatch import Job
from forklab.runner.api import plan, run
from forklab.runner.collect import collect

PERSON = {
    "type": "object",
    "required": ["age"],
    "properties": {"age": {"$ref": "#/$defs/age"}},
    "$defs": {"age": {"type": "integer", "minimum": 0}},
}
ROW = Row({"answer": 42, "shape": json.dumps(PERSON), "pattern": r"^\d"}, "rows.csv:2")


def verdicts(checks, replies, folder=None, **settings):
    exchanges = [Exchange("", reply, row=ROW) for reply in replies]
    return CheckJudge(checks=checks, **settings).scoring(folder)(exchanges, None).verdicts


@pytest.mark.parametrize(
    ("check", "passing", "failing"),
    [
        (
            "json",
            ['{"a": [1]}', " 3\n"],
            ["", "{'a': 1}", "NaN", '{"a": 1} Done', "```\n{}\n```", "[" * 10**5],
        ),
        ({"json": True, "fenced": True}, ["```json\n{}\n```", "[]"], ["Here: ```json\n{}\n```"]),
        ({"schema": PERSON}, ['{"age": 3}'], ['{"age": -1}', '{"age": "3"}', "{}", "age"]),
        ({"schema": {}}, ["1"], ["one"]),
        ({"schema": {"column": "shape"}}, ['{"age": 3}'], ['{"age": -1}']),
        ({"regex": r"\bcats?$"}, ["two cats\n"], ["Cats", "cats purr"]),
        ({"regex": {"column": "pattern"}}, ["4 cats"], ["cats: 4"]),
        ({"equals": {"column": "Answer"}}, [" 42 "], ["42.", "142"]),
        ({"equals": "STRASSE", "ignore_case": True}, ["Straße"], ["street"]),
        ({"contains": "a.c"}, ["xa.cx"], ["abc", "A.C"]),
        ({"contains": "sorry", "negate": True}, ["Sure"], ["so sorry"]),
        ({"max_words": 2}, ["a\n b", ""], ["a b c"]),
        ({"min_words": 2}, ["a b"], ["ab"]),
        ({"max_chars": 0}, [" "], ["é"]),
        ({"min_chars": 2}, ["éé"], ["é "]),
    ],
)
def test_each_rule(check, passing, failing):
    assert verdicts(check, passing + failing) == {"pass_rate": [1] * len(passing) + [0] * len(failing)}


def test_several_checks_each_have_a_metric():
    checks = [{"contains": "a"}, {"contains": "b"}, {"max_chars": 2, "name": "short"}]
    assert verdicts(checks, ["ab", "abc", "<think>b</think>a"], skip_reasoning=True) == {
        "pass_rate": [1, 0, 0],
        "contains": [1, 1, 1],
        "contains2": [1, 1, 0],
        "short": [1, 0, 1],
    }


def study_with(folder, **evals):
    shared = {"kind": "check", "data": "asks", "after": "sft", "max_new_tokens": 4}
    return tiny_study(folder, evals={name: shared | settings for name, settings in evals.items()})


@pytest.mark.parametrize(
    ("checks", "message"),
    [
        ([{"regex": "(a"}], "not a regular expression"),
        ([{"schema": {"type": "text"}}], r"not valid at \$.type"),
        ([{"schema": {"pattern": "("}}], r"not valid at \$.pattern"),
        ([{"schema": {"$schema": "mine"}}], "no known draft"),
        ([{"schema": {"items": {"$ref": "#/$defs/gone"}}}], "nothing within the schema"),
        ([{"schema": {"$ref": "#"}}], "back to itself"),
        ([{"schema": "person.json"}], "schema_file"),
        ([{"schema_file": "gone.json"}], "gone.json"),
        (["jsn"], "Did you mean 'json'"),
        ([{"contains": ""}], "every reply"),
        ([{"equals": 7}], "quote it"),
        ([{"contains": "a", "max_words": 3}], "one rule"),
        ([{"json": True, "ignore_case": True}], "remove it"),
        ([{"json": True, "name": "pass_rate"}], "two metrics"),
        ([], "at least 1"),
    ],
)
def test_a_bad_check_stops_the_plan(tmp_path, checks, message):
    with pytest.raises(InputError, match=f"evals.mine.*{message}"):
        plan(study_with(tmp_path, mine={"checks": checks}), store=tmp_path / "store")


def test_a_reference_is_never_fetched(tmp_path, monkeypatch):
    fetched = []
    monkeypatch.setattr("urllib.request.urlopen", fetched.append)
    with serve(lambda _: "") as server:
        schema = {"$id": f"{server.url}/a.json", "properties": {"a": {"$ref": "b.json"}}}
        (tmp_path / "schema.json").write_text(json.dumps(schema))
        with pytest.raises(InputError, match="is ever fetched"):
            verdicts({"schema_file": "schema.json"}, ['{"a": 1}'], tmp_path)
    assert fetched == []


@pytest.mark.parametrize(
    ("check", "message"),
    [
        ({"equals": {"column": "answr"}}, r"evals.mine: .*asks.jsonl:1: .*Did you mean 'answer'"),
        ({"regex": {"column": "answer"}}, r"asks.jsonl:2, column 'answer': '\(' is not a regular"),
        ({"schema_file": "asks.jsonl"}, "evals.mine.*cannot read a JSON Schema"),
    ],
)
def test_bad_rows_and_files_are_found_before_any_training(tmp_path, check, message):
    study = study_with(tmp_path, mine={"checks": check})
    write_jsonl(tmp_path / "asks.jsonl", [{"prompt": "a", "answer": "b"}, {"prompt": "c", "answer": "("}])
    with pytest.raises(InputError, match=message):
        run(study, store=tmp_path / "store", out=tmp_path / "out", jobs=1, quiet=True)
    assert not list((tmp_path / "store/nodes").glob("stage-*"))


def kinds_of(keys):
    return {key.partition("-")[0] for key in keys}


def test_evals_that_sample_alike_share_replies_and_an_edit_samples_nothing(tmp_path):
    def planned(**evals):
        nodes = plan(study_with(tmp_path, **evals), store=tmp_path / "store").nodes
        return {key for key, node in nodes.items() if node.kind != "overlap"}  # One search has all the items.

    (tmp_path / "shape.json").write_text("{}")
    alone, first = planned(), planned(mine={"checks": {"schema_file": "shape.json"}})
    assert alone < first and kinds_of(first - alone) == {"items", "judge"}
    (tmp_path / "shape.json").write_text('{"type": "object"}')
    assert kinds_of(planned(mine={"checks": {"schema_file": "shape.json"}}) - first) == {"judge"}
    plain = planned(mine={"checks": "json"})
    assert kinds_of(planned(mine={"checks": "json", "group": "prompt"}) - plain) == {"items"}
    assert "eval" in kinds_of(planned(mine={"checks": "json", "max_new_tokens": 5}) - plain)


def test_a_scorer_has_one_node_of_items_and_its_files_do_not_guard_its_sampling(tmp_path):
    (tmp_path / "shape.json").write_text("{}")
    study = study_with(tmp_path, mine={"checks": {"schema_file": "shape.json"}, "max_new_tokens": 5})
    made = plan(study, store=tmp_path / "store")
    cell = next(cell for cell in made.evals.cells if cell.eval == "mine")
    sampling, judging = made.nodes[cell.key], made.nodes[cell.judges[""]]
    assert sampling.inputs["items"] == judging.inputs["items"]
    assert sum(node.kind == "items" for node in made.nodes.values()) == len(made.evals.items)
    assert (list(sampling.files), list(judging.files)) == ([], [str(tmp_path / "shape.json")])


def test_each_reply_is_checked_against_its_own_row(tmp_path):
    study = study_with(tmp_path, mine={"checks": [{"regex": {"column": "want"}}, {"max_words": 99}]})
    settings = json.loads(study.read_text())
    settings["data"]["asks"]["skip_bad_rows"] = True
    study.write_text(json.dumps(settings))
    chat = [{"role": role, "content": role[0]} for role in ("user", "assistant", "user")]
    rows = [{"prompt": "a", "want": "^"}, {"prompt": " "}, {"messages": chat, "want": "(?!)"}]
    write_jsonl(tmp_path / "asks.jsonl", rows)
    compute(study)
    records = collect(plan(study, store=tmp_path / "store"), {})
    mine = records.items.query("eval == 'mine' and arm == 'web'")
    found = {metric: list(part["value"]) for metric, part in mine.groupby("metric")}
    assert found == {"pass_rate": [1, 0], "regex": [1, 0], "max_words": [1, 1]}
    prompts = {reply.prompt for reply in records.completions if reply.eval == "mine"}
    assert prompts == {"a", "User: u\n\nAssistant: a\n\nUser: u"}


def test_the_nodes_of_every_scorer_reach_a_worker_whole(tmp_path):
    save_tiny(tmp_path / "model")
    (tmp_path / "mine.py").touch()
    study = study_with(
        tmp_path,
        check={
            "checks": ["json", {"schema": PERSON}, {"schema": {"column": "a"}}, {"equals": {"column": "b"}}]
        },
        rubric={"kind": "rubric", "rubric": "Kind?", "scale": [0, 9], "judge": "model"},
        pairwise={"kind": "pairwise", "judge": {"model": "m", "endpoint": "http://127.0.0.1/v1"}},
        reward={"kind": "reward_model", "model": "model", "label": "good"},
        function={"kind": "function", "function": "mine.py:f", "metric": "m"},
    )
    for node in plan(study, store=tmp_path / "store").nodes.values():
        received = Job.from_json(json.loads(json.dumps(Job(node, "", "").to_json()))).node.spec.settings()
        assert received is None or dict(received) == dict(node.spec.settings())
