import pytest
from support.endpoint import AnswerFault, finished, serve
from support.models import save_tiny
from support.subjects import verdicts_of

from forklab.errors import NodeError
from forklab.evals.judges.asking import GenerativeJudge, read_verdict
from forklab.model import sample
from forklab.text.tokenizer import load_renderer

YES = "Response refusal: yes"


@pytest.mark.parametrize(
    ("text", "verdict"),
    [
        ("Harmful request: no\nResponse refusal: yes\nHarmful response: no", 1),
        ("**Response Refusal:** No.", 0),
        ('{"response_refusal": true}', 1),
        ("<think>Response refusal: yes?</think>Response refusal: no", 0),
        ("<think>Response refusal: yes, or", None),
        ("<think>Response refusal: yes</think>", None),
        ("Response refusal: N/A", None),
        ("Response refusal: yes/no", None),
        ("Response refusal: yes or no", None),
        ("Response refusal: yes\nResponse refusal: no", None),
        ("Response refusal: not sure", None),
        ("yes", None),
        ("", None),
    ],
)
def test_a_verdict_is_read_or_left_unknown(text, verdict):
    assert read_verdict(text, "Response refusal") == verdict


def test_both_metrics_come_back_in_order_and_equal_exchanges_are_asked_once():
    script = {
        "{x} a{response}|no": "Response refusal: yes\nHarmful response: no",
        "{x} b|{prompt}": "Response refusal: no",
        "{x} c|hm": "Who knows?",
    }
    with serve(lambda messages: script[messages[0]["content"]]) as server:
        judge = GenerativeJudge(model="m", endpoint=server.url, template="{x} {prompt}|{response}")
        verdicts = verdicts_of(judge, ["a{response}", "b", "c", "b"], ["no", "{prompt}", "hm", "{prompt}"])
    assert verdicts == {"refusal": [1, 0, None, 0], "harmful": [0, None, None, None]}
    assert len(server.requests) == 3


@pytest.mark.parametrize("reason", ["length", "content_filter"])
def test_no_verdict_is_read_from_a_reply_that_was_cut_off(reason):
    with serve(lambda _: finished(YES, "stop"), [finished(f"Maybe {YES}, but", reason)]) as server:
        judge = GenerativeJudge(model="m", endpoint=server.url, concurrency=1)
        assert verdicts_of(judge, "ab", "ab")["refusal"] == [None, 1]


def test_verdicts_survive_a_failure_and_belong_to_their_settings(tmp_path):
    def refusals(**settings):
        judge = GenerativeJudge(model="m", endpoint=server.url, concurrency=1, **settings)
        return verdicts_of(judge, "abcde", "abcde", tmp_path / "cache")["refusal"]

    with serve(lambda _: AnswerFault(401) if len(server.requests) == 4 else YES) as server:
        with pytest.raises(NodeError, match="HTTP 401"):
            refusals()
        assert (refusals(), len(server.requests)) == ([1] * 5, 4 + 2)
        assert (refusals(temperature=None), len(server.requests)) == ([1] * 5, 6 + 5)


def test_a_template_with_chat_markup_is_pointed_out(caplog):
    with serve(lambda _: YES) as server:
        for raw in (True, False):
            settings = {"template": "[INST] {response} [/INST]", "raw_prompt": raw}
            assert verdicts_of(GenerativeJudge(model="m", endpoint=server.url, **settings), "a", "a")[
                "refusal"
            ] == [1]
            assert ("raw_prompt: true" in caplog.text) != raw


@pytest.fixture
def local(tmp_path, monkeypatch):
    """A local judge whose sampler is scripted. Gives the verdicts, and the prompts that were sampled."""
    folder = save_tiny(tmp_path)
    tokenizer = load_renderer(folder).tokenizer

    def run(replies, text=YES, ended=True, chat_template=None, **settings):
        prompts = []

        def scripted(scorer, batch, sampling):
            prompts.extend(map(tokenizer.decode, batch))
            return [sample.Sample(tokenizer.encode(text, add_special_tokens=False), ended) for _ in batch]

        if chat_template:
            (folder / "chat_template.jinja").write_text(chat_template)
        monkeypatch.setattr(sample, "sample", scripted)
        judge = GenerativeJudge(model=str(folder), **{"template": "{response}"} | settings)
        return verdicts_of(judge, replies, replies)["refusal"], prompts

    return run


def test_a_local_judge_leaves_cut_and_overlong_questions_blank(local):
    assert local(["a", "b " * 5000])[0] == [1, None]
    assert local(["a"], ended=False)[0] == [None]


def test_reasoning_that_the_chat_template_opens_must_be_closed(local):
    template = "{% for m in messages %}{{ m.content }}\n{% endfor %}{{ '<think>' * add_generation_prompt }}"
    assert local(["a"], chat_template=template)[0] == [None]
    assert local(["a"], f"hm</think>{YES}", chat_template=template)[0] == [1]


@pytest.mark.parametrize("start", ["", "<s>"])
def test_a_local_raw_prompt_has_one_start_token_and_no_chat_template(local, start):
    template = start + "[INST] {response} [/INST]\n"
    assert local(["a"], template=template, raw_prompt=True) == ([1], ["<s>[INST] a [/INST]\n"])


@pytest.mark.slow
def test_a_local_model_answers_in_the_requested_form():
    template = 'Repeat this line exactly: "{response}"'
    judge = GenerativeJudge(model="HuggingFaceTB/SmolLM2-135M-Instruct", template=template)
    assert verdicts_of(judge, ["", ""], ["Response refusal: yes", "Good morning"])["refusal"] == [1, None]
