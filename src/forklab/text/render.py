"""The one way from text to tokens, for training, sampling and evals.

A reply is always the sampling prompt followed by the reply's text and one stop token. The template is
never asked where a reply ends, so templates that rewrite earlier turns cannot move the loss mask.
"""

import datetime
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from forklab.errors import InputError

Message = dict[str, str]

# The template uses plain words, so that a base model needs no new embeddings.
_DEFAULT_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}: {{ message.content }}"
    "{% if message.role == 'assistant' %}{{ eos_token }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:{% endif %}"
)
# Some templates print today's date, which would give one key different tokens on different days.
_FIXED_DATE = datetime.date(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""")
_PROBE_REPLY = "Forklab0probe"


@dataclass(frozen=True)
class Segment:
    """Tokens that attend to each other, and which of them carry a loss."""

    tokens: list[int]
    scored: list[bool]


def prepare_tokenizer(tokenizer: Any, chat_template: str | None = None) -> None:
    """Give a tokenizer the chat template and padding token that its checkpoints will be saved with."""
    if tokenizer.eos_token is None:
        raise InputError("The tokenizer has no end-of-text token. Set eos_token in tokenizer_config.json.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    if chat_template not in (None, "default"):
        tokenizer.chat_template = chat_template
    elif chat_template == "default" or not tokenizer.chat_template:
        adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        tokenizer.chat_template = ("{{ bos_token }}" if adds_bos else "") + _DEFAULT_TEMPLATE
    template = tokenizer.get_chat_template()
    tokenizer.chat_template = _TODAY.sub(lambda call: repr(_FIXED_DATE.strftime(call[2])), template)


class Renderer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._reply_prefix, self.stop = self._reply_delimiters()
        self.stop_ids = frozenset({self.stop, tokenizer.eos_token_id})

    def documents(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text between a start token, which is never scored, and the end-of-text token."""
        end = self.tokenizer.eos_token_id
        start = end if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id
        encoded = self.tokenizer(list(texts), add_special_tokens=False, verbose=False)["input_ids"]
        return [[start, *tokens, end] for tokens in encoded]

    def plain(self, text: str) -> list[int]:
        """A prompt that starts like a pretraining document, with no chat template."""
        return self.documents([text])[0][:-1]

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        return self._encode(self._render(messages, add_generation_prompt=True))

    def reply(self, messages: Sequence[Message], text: str) -> Segment:
        """The prompt for `messages`, then `text` and the stop token, which alone are scored."""
        prompt_text = self._render(messages, add_generation_prompt=True)
        prompt = self._encode(prompt_text)
        body = self._reply_prefix + text.removesuffix(self.tokenizer.convert_ids_to_tokens(self.stop))
        # The reply is encoded after its prompt, because SentencePiece adds a space to text on its own.
        joined = self._encode(prompt_text + body)
        reply = joined[len(prompt) :] if joined[: len(prompt)] == prompt else self._encode(body)
        return Segment([*prompt, *reply, self.stop], [False] * len(prompt) + [True] * (len(reply) + 1))

    def chat(self, messages: Sequence[Message]) -> list[Segment]:
        """Every assistant turn, scored after exactly the prompt that sampling it would use.

        That is one segment, unless the template rewrites a turn once another follows it.
        """
        segments: list[Segment] = []
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or index == 0:
                continue
            turn = self.reply(messages[:index], message["content"])
            if segments and turn.tokens[: len(segments[-1].tokens)] == segments[-1].tokens:
                earlier = segments.pop().scored
                turn = Segment(turn.tokens, earlier + turn.scored[len(earlier) :])
            segments.append(turn)
        return segments

    def decode(self, tokens: Sequence[int]) -> str:
        return self._text([token for token in tokens if token not in self.stop_ids])

    def _text(self, tokens: list[int]) -> str:
        return self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False).strip()

    def _encode(self, text: str) -> list[int]:
        # The template alone decides about BOS; the tokenizer would add a second one.
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _render(self, messages: Sequence[Message], add_generation_prompt: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=add_generation_prompt
            )
        except TemplateError as error:
            raise InputError(
                f"the chat template fails: {error}. Change the turns, or set base.chat_template: default."
            ) from None

    def _reply_delimiters(self) -> tuple[str, int]:
        """The white space that the template puts before a reply, and the token that ends one."""
        question = [{"role": "user", "content": "Hello"}]
        prompt = self._render(question, add_generation_prompt=True)
        whole = self._render([*question, {"role": "assistant", "content": _PROBE_REPLY}], False)
        before, found, after = whole.partition(_PROBE_REPLY)
        if not found or "Hello" not in prompt:
            raise InputError("The chat template leaves out a turn's text. Set base.chat_template: default.")
        prefix = before[len(prompt) :] if before.startswith(prompt) else ""
        markers = {i for i, token in self.tokenizer.added_tokens_decoder.items() if token.content.strip()}
        first = next((token for token in self._encode(after) if self._text([token])), None)
        stop = first if first is not None and first in markers else self.tokenizer.eos_token_id
        return prefix if prefix.isspace() else "", stop
