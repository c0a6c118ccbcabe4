"""forklab's own chat template, and choosing the template that a study uses."""

import datetime
import re
from collections.abc import Callable
from typing import Any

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
_BOS = "{{ bos_token }}"
# Some templates print today's date, which would give one key different tokens on different days.
_FIXED_DATE = datetime.date(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")


def choose_template(setting: str | None, own: str | None, adds_bos: bool) -> str:
    """The template that is used, given `base.chat_template` and the tokenizer's own."""
    template = own if setting is None else setting
    if not template or template == "default":
        return _BOS * adds_bos + _DEFAULT
    return _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), template)
