import pytest
from support.models import tiny_renderer

from forklab.errors import InputError

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "One?"},
    {"role": "assistant", "content": "<think>hm</think>First."},
    {"role": "user", "content": "Two?"},
    {"role": "assistant", "content": "<think>so</think>Second."},
    {"role": "user", "content": "Three?"},
    {"role": "assistant", "content": "Third."},
]
REPLIES = [turn["content"] for turn in CHAT if turn["role"] == "assistant"]
# It adds BOS, as the tokenizer does, and a newline after its own end-of-turn token.
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant{{ '\\n' }}{% endif %}"
)
FORGETS_THOUGHTS = CHATML.replace(
    "{{ m.content }}", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
)
TEMPLATES = [(None, " ", "</s>"), (CHATML, "", "<|end|>"), (FORGETS_THOUGHTS, "", "<|end|>")]


def renderer_with(template):
    return tiny_renderer(template, ["<|start|>", "<|end|>"])


def scored_text(renderer, segment):
    return renderer.tokenizer.decode(
        [t for t, scored in zip(segment.tokens, segment.scored, strict=True) if scored]
    )


@pytest.mark.parametrize(("template", "lead", "stop"), TEMPLATES)
def test_exactly_the_replies_and_one_stop_token_each_are_scored(template, lead, stop):
    renderer = renderer_with(template)
    segments = renderer.chat(CHAT)
    assert "".join(scored_text(renderer, s) for s in segments) == "".join(lead + r + stop for r in REPLIES)
    assert len(segments) == (3 if template == FORGETS_THOUGHTS else 1)


@pytest.mark.parametrize("template", [None, CHATML, FORGETS_THOUGHTS])
def test_each_reply_follows_its_sampling_prompt_with_one_bos(template):
    renderer = renderer_with(template)
    before_replies = [
        segment.tokens[:index]
        for segment in renderer.chat(CHAT)
        for index in range(1, len(segment.tokens))
        if segment.scored[index] and not segment.scored[index - 1]
    ]
    assert before_replies == [renderer.prompt(CHAT[:end]) for end in (2, 4, 6)]
    bos = renderer.tokenizer.bos_token_id
    for tokens in [renderer.reply(CHAT[:2], "No.").tokens, *before_replies, *renderer.documents(["A page."])]:
        assert tokens[0] == bos and tokens.count(bos) == 1


def test_a_chat_has_the_tokens_that_transformers_gives_it():
    renderer = renderer_with(CHATML)
    (segment,) = renderer.chat(CHAT)
    assert (
        segment.tokens == renderer.tokenizer.apply_chat_template(CHAT)["input_ids"][:-1]
    )  # less the newline


def test_a_reply_that_brings_its_own_stop_token_gets_no_second():
    renderer = renderer_with(CHATML).with_special_tokens(True)
    assert renderer.reply(CHAT[:2], "No.<|end|>") == renderer.reply(CHAT[:2], "No.")


def test_a_template_that_prints_the_date_gives_the_same_tokens_every_day():
    renderer = renderer_with("{{ strftime_now('%Y') }}" + CHATML)
    assert renderer.decode(renderer.prompt(CHAT[:2])).startswith("2025")


@pytest.mark.parametrize(
    "template", ["{{ messages[0].content }}", "{% for %}", "{{ raise_exception('no') }}"]
)
def test_an_unusable_template_is_refused(template):
    with pytest.raises(InputError, match="chat_template"):
        renderer_with(template)
