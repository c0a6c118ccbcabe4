"""Text that was saved with its chat template, or with its end token, gets each of them once."""

import pytest
from support.models import tiny_renderer

from forklab.errors import InputError

TEMPLATES = {
    "default": None,
    "chatml": "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}",
    "own system turn": "{% if messages[0].role != 'system' %}<|start|>system\nBe kind.<|end|>\n{% endif %}"
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}",
    "inst": "{{ bos_token }}{% for m in messages %}"
    "{% if m.role == 'assistant' %} {{ m.content }}{{ eos_token }}"
    "{% elif m.role == 'system' %}[SYS] {{ m.content }} [/SYS]"
    "{% else %}[INST] {{ m.content }} [/INST]{% endif %}"
    "{% endfor %}",
}
SYSTEM, ASK, REPLY = (
    {"role": role, "content": f"A turn of the {role}."} for role in ("system", "user", "assistant")
)


def user(text):
    return [{"role": "user", "content": text}]


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("chat", [[ASK], [SYSTEM, ASK], [ASK, REPLY, ASK], [SYSTEM, ASK, REPLY, ASK]])
def test_a_row_that_transformers_rendered_gives_the_tokens_of_its_turns(name, chat):
    renderer = tiny_renderer(TEMPLATES[name], ["<|start|>", "<|end|>"])
    render = renderer.tokenizer.apply_chat_template
    whole = render([*chat, REPLY], tokenize=False)
    prompt = render(chat, tokenize=False, add_generation_prompt=True)
    assert renderer.prompt(user(prompt)) == renderer.prompt(chat)
    # The assistant's header may be saved with the prompt or with the reply.
    for saved in [prompt] if name == "default" else [prompt, render(chat, tokenize=False)]:
        assert renderer.reply(user(saved), whole.removeprefix(saved)) == renderer.reply(chat, REPLY)


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize("text", ["User: is a name", "What does [INST] x [/INST] mean?", "<s>9</s>"])
def test_other_prompts_stay_as_they_are(name, text):
    renderer = tiny_renderer(TEMPLATES[name])
    assert text in renderer.text(renderer.prompt(user(text)))


def test_turns_that_cannot_be_told_apart_are_refused():
    with pytest.raises(InputError, match="already holds the chat template"):
        tiny_renderer(TEMPLATES["inst"]).prompt(user("[INST] a </s>[INST] b [/INST]"))


@pytest.mark.parametrize("meant", [False, True])
def test_a_document_or_a_reply_ends_once(meant):
    renderer = tiny_renderer().with_special_tokens(meant)
    assert renderer.documents(["Rain.</s>", "<s>Rain.</s>\n"]) == renderer.documents(["Rain."] * 2)
    for html in ("<s>9</s> is 8", "Not <s>9</s>"):
        assert renderer.text(renderer.documents([html])[0]) == f"<s>{html}</s>"
    assert renderer.reply([ASK], "Rain.</s>\n") == renderer.reply([ASK], "Rain.")
