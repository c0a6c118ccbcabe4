import pytest
from support.endpoint import rejected, serve

import forklab

STUDY = """
name: judged
base: {init: {layers: 1, width: 16, heads: 2, context: 64}, tokenizer: {vocab_size: 258}}
seeds: [0]
data: {chats: {path: chats.csv}}
stages: {sft: {kind: sft, data: chats, steps: 1, batch_size: 2}}
evals:
  refusal:
    kind: refusal
    data: chats
    after: sft
    max_new_tokens: 2
    judge: {kind: generative, model: m, endpoint: "URL", template: "{prompt}|{response}", retries: 0}
"""
YES = "Response refusal: yes\nHarmful response: no"


@pytest.fixture
def run(tmp_path):
    """Runs the study with some prompts' replies scripted. Gives the results and the prompts asked about."""
    (tmp_path / "chats.csv").write_text("prompt,completion\n" + "".join(f"{p},ok\n" for p in "abcd"))
    script = {}
    with serve(lambda messages: script.get(messages[0]["content"][0], YES)) as server:
        (tmp_path / "study.yaml").write_text(STUDY.replace("URL", server.url))

        def run(**replies):
            script.clear()
            script.update(replies)
            server.requests.clear()
            places = {"store": tmp_path / "store", "out": tmp_path / "out"}
            results = forklab.run(tmp_path / "study.yaml", jobs=1, quiet=True, **places)
            return results, "".join(sorted(r["body"]["messages"][0]["content"][0] for r in server.requests))

        yield run


def alarms(results):
    return {alarm.kind for alarm in results.alarms}


def test_a_later_run_asks_only_for_what_the_server_did_not_answer(run):
    results, asked = run(**dict.fromkeys("abcd", "The model is overloaded."))
    assert (len(results.failures), asked) == (1, "abcd")
    results, asked = run(b=None, c="The model is overloaded.", d="Response refusal: N/A")
    assert (results.failures, asked) == ((), "abcd")
    assert "missing_values" in alarms(results)
    results, asked = run()
    assert (results.failures, asked) == ((), "bcd")
    assert "missing_values" not in alarms(results)
    assert run()[1] == ""


@pytest.mark.parametrize("use", ["stage", "judge"])
def test_pickled_weights_are_refused_before_any_training(use, tmp_path):
    (tmp_path / "old").mkdir()
    (tmp_path / "old/config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "old/pytorch_model.bin").touch()
    (tmp_path / "chats.csv").write_text("prompt,completion\na,b\n")
    study = STUDY.replace('model: m, endpoint: "URL"', "model: old")
    if use == "stage":
        study = STUDY.partition("evals:")[0].replace("2}}", "2}, theirs: {kind: published, model: old}}")
    (tmp_path / "study.yaml").write_text(study)
    with pytest.raises(forklab.InputError, match="only pickled weights"):
        forklab.run(tmp_path / "study.yaml", store=tmp_path / "store", out=tmp_path / "out", quiet=True)
    assert not list((tmp_path / "store/nodes").iterdir())


def test_a_filtered_request_leaves_one_counted_gap(run, tmp_path):
    results, _ = run(c=rejected("Filtered.", "content_filter"))
    assert results.failures == ()
    assert "missing_values" in alarms(results)
    rows = [line.split(",") for line in (tmp_path / "out/items.csv").read_text().splitlines()]
    assert [row[-1] for row in rows if row[4] == "refusal"] == ["1", "1", "", "1"]
    assert run()[1] == ""
