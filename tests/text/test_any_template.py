"""Conversations and templates, with transformers' own rendering as the oracle."""

import importlib.util
import random
import re
from itertools import groupby
from pathlib import Path

import pytest
from support.models import tiny_renderer

from forklab.data.layouts.views import as_chat
from forklab.data.rows import Row
from forklab.errors import InputError
from forklab.tasks.reasoning import after_reasoning, is_only_reasoning

MARKERS = ["<|start|>", "<|end|>", "<|call|>"]
WORDS = ["tide", "No.", "7 x 13", "<s>", "9</s>", "<|end|>", "<b>", "é😀", "{{ x }}", "a\nb", " ", "User:"]
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "tide",
            "description": "High tide.",
            "parameters": {"type": "object", "properties": {"port": {"type": "string"}}},
        },
    }
]


def random_template(rng):
    """Its `generation` blocks mark what a model writes after the sampling prompt."""
    header = rng.choice(["<|start|>{{ role }}:", "[{{ role }}]", "### {{ role | upper }} >"])
    end = rng.choice(["<|end|>", "{{ eos_token }}"])
    content = rng.choice(["{{ m.content }}", "{{ m.content | trim }}"])
    prefill, thought = rng.choice(
        [
            ("<think>", "{{ m.reasoning_content }}</think>"),
            ("", "<think>{{ m.thinking }}</think>"),
            ("", "{% if m.reasoning %}[analysis]{{ m.reasoning }}{% endif %}[final]"),
        ]
    )
    calls = "{% for c in m.tool_calls or [] %}[call]{{ c.function | tojson }}{% endfor %}"
    closing = rng.choice(["", " ", "[done]"])
    reply_end = rng.choice(
        [closing + end, "{% if m.tool_calls %}<|call|>{% else %}" + closing + end + "{% endif %}"]
    )
    return (
        rng.choice(["", "{{ bos_token }}"])
        + "{% if tools %}[tools]{{ tools | tojson }}{% endif %}"
        + "{% for m in messages %}{% set role = m.role %}"
        + header
        + "{% if role == 'assistant' %}"
        + prefill
        + ("{% generation %}" + thought + content + calls + reply_end + "{% endgeneration %}")
        + ("{% else %}" + content + end + "{% endif %}")
        + rng.choice(["", "{{ '\\n' }}"])
        + "{% endfor %}{% if add_generation_prompt %}{% set role = 'assistant' %}"
        + (header + prefill + "{% endif %}")
    )


def random_chat(rng):
    def turn(role):
        return {
            "role": role,
            "content": "".join(rng.choices(WORDS, k=3)) + rng.choice(["ok", "ok\n", "</s>k"]),
        }

    def reply():
        thought = {"reasoning_content": turn("")["content"]} if rng.random() < 0.4 else {}
        return turn("assistant") | thought | {"weight": int(rng.random() < 0.75)}

    chat = [turn("system")] * rng.randint(0, 1)
    for _ in range(rng.randint(1, 3)):
        chat.append(turn("user"))
        if rng.random() < 0.3:
            call = {
                "type": "function",
                "function": {"name": "tide", "arguments": {"port": rng.choice(WORDS)}},
            }
            chat += [reply() | {"tool_calls": [call]}, turn("tool")]
        chat.append(reply())
    chat[-1]["weight"] = 1
    return chat


def pieces(tokenizer, tokens, mask):
    runs = groupby(zip(tokens, mask, strict=True), key=lambda pair: bool(pair[1]))
    return [tokenizer.decode([token for token, _ in run]) for scored, run in runs if scored]


@pytest.mark.parametrize("seed", range(30))
def test_the_tokens_decode_to_the_templates_text_with_exactly_the_replies_scored(seed):
    rng = random.Random(seed)
    template = random_template(rng)
    renderer = tiny_renderer(template, MARKERS)
    tokenizer = renderer.tokenizer
    special = set(tokenizer.convert_tokens_to_ids([*MARKERS, "<s>", "</s>"]))
    for _ in range(8):
        chat, tools = random_chat(rng), rng.choice([None, TOOLS])
        # Not every version of transformers fills in the other names of reasoning.
        aliased = [t | dict.fromkeys(("thinking", "reasoning"), t.get("reasoning_content", "")) for t in chat]
        text = tokenizer.apply_chat_template(aliased, tools=tools, tokenize=False)
        marked = re.sub(r"\{% (end)?generation %\}", "¦", template)
        replies = tokenizer.apply_chat_template(aliased, tools, chat_template=marked, tokenize=False)
        weights = [turn["weight"] for turn in chat if turn["role"] == "assistant"]
        expected = [reply for reply, weight in zip(replies.split("¦")[1::2], weights, strict=True) if weight]

        segments = renderer.chat(as_chat(Row({"messages": chat, "tools": tools}, "rows:1")))
        assert tokenizer.decode(segments[-1].tokens) == text.removesuffix("\n")
        assert all(text.startswith(tokenizer.decode(segment.tokens)) for segment in segments)
        assert [piece for s in segments for piece in pieces(tokenizer, s.tokens, s.scored)] == expected

        # The special tokens are those of the same chat with nothing in its text.
        blank = [
            {"role": t["role"], "content": "x", "tool_calls": [{"function": 0}] * ("tool_calls" in t)}
            for t in chat
        ]
        bare = tokenizer.encode(
            tokenizer.apply_chat_template(blank, tokenize=False), add_special_tokens=False
        )
        assert [t for t in segments[-1].tokens if t in special] == [t for t in bare if t in special]


def published(name):
    trl = importlib.util.find_spec("trl") or pytest.skip("TRL is not installed")
    template = (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text(encoding="utf-8")
    return tiny_renderer(template, sorted(set(re.findall(r"<[|｜][^<>\s'\"]+[|｜]>", template))))


ASKED = [{"role": "user", "content": "Prime?"}]


@pytest.mark.parametrize("content", ["Yes.", "<b>Yes.</b>", "<think>\nHm.\n</think>\n\nYes."])
@pytest.mark.parametrize(
    "name",
    [
        *("qwen3", "qwen3_thinking_2507", "qwen3_5_think", "qwen3_5_nothink", "deepseek_r1_distill"),
        *("olmo3_think", "nemotron_3_nano", "glm4_7", "gptoss", "llama3_1"),
    ],
)
def test_a_published_template_is_trained_as_it_renders(name, content):
    renderer, chat = published(name), [*ASKED, {"role": "assistant", "content": content}]
    (segment,) = renderer.chat(chat)
    text = renderer.tokenizer.apply_chat_template(chat, tokenize=False).rstrip()
    assert renderer.text(segment.tokens) == text + "</s>" * (name == "glm4_7")  # GLM writes no end of turn.
    start = segment.scored.index(True)
    assert renderer.text(renderer.prompt(ASKED)).startswith(renderer.text(segment.tokens[:start]))
    assert content.split("\n")[-1] in renderer.text(segment.tokens[start:])
    assert segment.shortened == (name == "deepseek_r1_distill" and "Hm." in content)


@pytest.mark.parametrize("arguments", ['{"port": "Dover"}', {"port": "Dover"}])
@pytest.mark.parametrize("name", ["qwen3", "gptoss", "llama3_1", "qwen3_coder"])
def test_a_tool_call_is_trained_alike_whether_its_arguments_are_text_or_an_object(name, arguments):
    def chat(arguments):
        call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
        return [*ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}]

    renderer = published(name)
    (segment,) = renderer.chat(as_chat(Row({"messages": chat(arguments), "tools": TOOLS}, "rows:1")))
    text = renderer.tokenizer.apply_chat_template(chat({"port": "Dover"}), tools=TOOLS, tokenize=False)
    assert renderer.text(segment.tokens) == text.rstrip()


def test_a_sampled_reply_is_read_without_the_header_that_the_template_gives_it():
    renderer = published("gptoss")
    segment = renderer.reply(ASKED, "Yes.")
    assert renderer.decode(segment.tokens[segment.scored.index(True) :]) == "Yes."


THOUGHT = {"role": "assistant", "reasoning_content": "Perhaps 7.", "content": "It is 9."}


def assert_only_the_answer_is_read(renderer):
    prompt, whole = renderer.prompt(ASKED), renderer.reply(ASKED, THOUGHT).tokens
    assert whole[: len(prompt)] == prompt
    for end in range(len(prompt), len(whole) + 1):
        sampled, said = (
            renderer.text(whole[len(prompt) : end]),
            renderer.decode(whole[len(prompt) : end], prompt),
        )
        assert "7" not in after_reasoning(said)
        assert is_only_reasoning(said) or "7" not in sampled or "It" in sampled or sampled.endswith("I")
    assert after_reasoning(said).strip() == "It is 9."


@pytest.mark.parametrize(
    "name", ["qwen3", "qwen3_5_think", "nemotron_3_nano", "glm4_7", "gptoss", "gemma4_v5", "muse_glimmer"]
)
def test_no_cut_of_a_published_templates_reasoning_is_an_answer(name):
    assert_only_the_answer_is_read(published(name))


@pytest.mark.parametrize("prefilled", [True, False])
@pytest.mark.parametrize(
    ("start", "end"),
    [
        ("<think>", "</think>"),
        ("[THINK]", "[/THINK]"),
        ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
        ("<muse>", "</muse>"),
    ],
)
def test_no_cut_of_reasoning_is_an_answer_whoever_opens_it(start, end, prefilled):
    template = (
        "{% for m in messages %}{{ m.role }}: {% if m.role == 'user' %}{{ m.content }}{% else %}"
        + (
            start
            + "{{ m.reasoning_content }}"
            + end
            + "{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
        )
        + ("{% if add_generation_prompt %}assistant: " + start * prefilled + "{% endif %}")
    )
    assert_only_the_answer_is_read(tiny_renderer(template, [start, end]))


def test_a_tag_in_the_users_question_opens_no_reasoning():
    renderer = tiny_renderer()
    prompt = renderer.prompt([{"role": "user", "content": "Reason after <think>"}])
    assert renderer.decode(renderer.tokenizer.encode("7", add_special_tokens=False), prompt) == "7"


def test_a_system_turn_that_only_the_sampling_prompt_shows_is_kept():
    renderer = tiny_renderer(
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[INST]"
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}[/INST]{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
    )
    segment = renderer.reply([{"role": "system", "content": "Be brief."}, *ASKED], "Yes.")
    assert renderer.text(segment.tokens) == "[INST]Be brief. Prime?[/INST]Yes.</s>"
    assert pieces(renderer.tokenizer, segment.tokens, segment.scored) == ["Yes.</s>"]


USERS_AND_REPLIES = (
    "{% for m in messages if m.role in ['user', 'assistant'] %}[{{ m.role }}]{{ m.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
REPLY = {"role": "assistant", "content": "Yes."}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [*ASKED, REPLY], "system": "Yes."}, "the system turn"),
        ({"messages": [*ASKED, REPLY, {"role": "tool", "content": "Yes."}, REPLY]}, "the tool turn"),
        ({"messages": [*ASKED, REPLY | {"thinking": "Hm."}]}, "'reasoning_content'"),
        ({"prompt": "Prime?", "reasoning": "Hm.", "completion": "Yes."}, "'reasoning_content'"),
        ({"messages": [*ASKED, REPLY | {"tool_calls": [{"name": "Yes", "arguments": {}}]}]}, "'tool_calls'"),
        ({"messages": [ASKED[0] | {"name": "user"}, REPLY]}, "'name'"),
        ({"messages": [*ASKED, REPLY], "tools": TOOLS}, "'tools'"),
        ({"messages": [*ASKED, REPLY], "chat_template_kwargs": {"effort": "low"}}, "'effort'"),
    ],
)
def test_what_a_template_drops_is_refused_by_name(fields, named):
    with pytest.raises(InputError, match=named):
        tiny_renderer(USERS_AND_REPLIES).chat(as_chat(Row(fields, "rows:1")))


def test_a_rows_arguments_reach_the_template():
    row = Row({"messages": [*ASKED, REPLY], "chat_template_kwargs": '{"effort": "low"}'}, "rows:1")
    renderer = tiny_renderer("{{ effort }}" + USERS_AND_REPLIES)
    assert renderer.text(renderer.chat(as_chat(row))[0].tokens).startswith("low[user]")
