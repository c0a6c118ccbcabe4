"""Chat templates as text: forklab's own, and a way to run any of them without transformers."""

import datetime
import json
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

Message = dict[str, Any]
# It takes the messages, `add_generation_prompt`, and any other arguments of the template.
Render = Callable[..., str]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

# The template uses plain words, so that a base model needs no new embeddings.
_DEFAULT = (
    "{% if tools %}Tools: {{ tools | tojson }}{{ '\\n' }}{% endif %}"
    "{% for message in messages %}{{ message.role | capitalize }}"
    "{% if message.name and message.role in ['system', 'user'] %} ({{ message.name }}){% endif %}: "
    "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
    "{{ message.content }}"
    "{% for call in message.tool_calls or [] %}<tool_call>"
    "{{ {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}</tool_call>"
    "{% endfor %}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# Stored tokenizers may hold this form. It renders a chat of roles and contents exactly as `_DEFAULT` does.
_DEFAULT_WITHOUT_TOOLS = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
_BOS = "{{ bos_token }}"
# Some templates print today's date, which would give one key different tokens on different days.
_FIXED_DATE = datetime.date(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")


def choose_template(setting: str | None, own: str | None, adds_bos: bool) -> str:
    """The template that is used, given `base.chat_template` and the tokenizer's own."""
    template = own if setting is None else setting
    if not template or template == "default":
        return _BOS * adds_bos + _DEFAULT
    if template.removeprefix(_BOS) == _DEFAULT_WITHOUT_TOOLS:
        return template.replace(_DEFAULT_WITHOUT_TOOLS, _DEFAULT)
    return _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), template)


def compile_template(template: str, named_tokens: Mapping[str, str]) -> Render:
    """Renders as `apply_chat_template` does. Planning uses it, since transformers takes seconds to import."""
    compiled = _environment().from_string(_parse(template))

    def render(messages: list[Message], **arguments: Any) -> str:
        return compiled.render(
            {"tools": None, "documents": None, **named_tokens, **arguments}, messages=messages
        )

    return render


def searched_strings(template: str) -> set[str]:
    """The strings that a template may look for inside a turn's text, such as `</think>`."""
    tree = _parse(template)
    searched = [test.expr for test in tree.find_all(nodes.Compare) if test.ops[0].op in ("in", "notin")]
    for call in tree.find_all((nodes.Call, nodes.Filter)):
        assert isinstance(call, nodes.Call | nodes.Filter)
        name = call.name if isinstance(call, nodes.Filter) else getattr(call.node, "attr", "")
        if name in ("replace", "split", "rsplit", "partition", "startswith", "endswith", "find"):
            searched += call.args[:1]
    return {node.value for node in searched if isinstance(node, nodes.Const) and isinstance(node.value, str)}


def _parse(template: str) -> nodes.Template:
    # A `generation` block only marks text for transformers' own loss mask, so any neutral block will do.
    return _environment().parse(_GENERATION_TAG.sub(r"\1with\2", template))


@cache
def _environment() -> ImmutableSandboxedEnvironment:
    def raise_exception(message: str) -> NoReturn:
        raise TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = tojson
    environment.globals |= {"raise_exception": raise_exception, "strftime_now": _FIXED_DATE.strftime}
    return environment
