"""The one way from text to tokens, for training, sampling and evals."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from forklab.errors import InputError
from forklab.text.chat_format import ChatFormat, RenderedReply, scored_turns
from forklab.text.long_text import LONG_CHARS
from forklab.text.special_tokens import TextEncoder
from forklab.text.template import Message, choose_template
from forklab.text.templated import TemplateMarks, bare_document, without_end

__all__ = ["Message", "Renderer", "Segment", "prepare_tokenizer"]

_PROMPT_END_TOKENS = 64  # Enough for the markup that opens reasoning, even at a token for each byte.
_LONGEST_SPLIT = 16  # Several tokens in a row may each end within a character.


@dataclass(frozen=True)
class Segment:
    """Tokens that attend to each other, and which of them carry a loss."""

    tokens: list[int]
    scored: list[bool]
    shortened: bool = False  # Whether the template left out a part of a scored reply.


def prepare_tokenizer(tokenizer: Any, chat_template: str | None = None) -> None:
    """Give a tokenizer the chat template and padding token that its checkpoints will be saved with."""
    if tokenizer.eos_token is None:
        raise InputError("The tokenizer has no end-of-text token. Set eos_token in tokenizer_config.json.")
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token
    own = tokenizer.get_chat_template() if tokenizer.chat_template and chat_template is None else None
    adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
    tokenizer.chat_template = choose_template(chat_template, own, adds_bos)


class Renderer:
    def __init__(self, tokenizer: Any, extra_stops: Iterable[int] = ()) -> None:
        self.tokenizer, self._encoder = tokenizer, TextEncoder(tokenizer)
        self._format = ChatFormat(
            partial(tokenizer.apply_chat_template, tokenize=False),
            tokenizer.get_chat_template(),
            tokenizer.eos_token,
            [token.content for token in tokenizer.added_tokens_decoder.values()],
        )
        self.stop = tokenizer.convert_tokens_to_ids(self._format.stop)
        self.stop_ids = frozenset({self.stop, tokenizer.eos_token_id, *extra_stops})
        self._special_tokens = False
        self._marks = TemplateMarks(self._format.render, tokenizer.bos_token)

    def with_special_tokens(self, meant: bool) -> "Renderer":
        """If they are `meant`, text that spells a special token becomes that token."""
        renderer = copy.copy(self)
        renderer._special_tokens = meant
        return renderer

    def documents(self, texts: Sequence[str]) -> list[list[int]]:
        """Each text between a start token, which is never scored, and the end-of-text token."""
        end = self.tokenizer.eos_token_id
        start = end if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id
        texts = [bare_document(text, self.tokenizer.bos_token, self.tokenizer.eos_token) for text in texts]
        short = [text if len(text) <= LONG_CHARS else "" for text in texts]
        encoded = self.tokenizer(short, add_special_tokens=False, verbose=False)["input_ids"]
        for index, text in enumerate(texts):
            if (escaped := self._escape(text)) != short[index]:
                encoded[index] = self._encoder.encode(escaped)
        return [[start, *tokens, end] for tokens in encoded]

    def plain(self, text: str) -> list[int]:
        """A prompt that starts like a pretraining document, with no chat template."""
        return self.documents([text])[0][:-1]

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        return self._encoder.encode(self._format.prompt(self._escape(self._bare(messages))))

    def reply(self, messages: Sequence[Message], reply: str | Message) -> Segment:
        """The prompt for `messages`, then the reply and its stop token, which alone are scored."""
        rendered = self._rendered(messages, reply)
        prompt, body = self._encode_after(rendered.context, rendered.body)
        tokens = [*prompt, *body, self.tokenizer.convert_tokens_to_ids(rendered.stop)]
        return Segment(tokens, [False] * len(prompt) + [True] * (len(body) + 1), rendered.shortened)

    def reply_start(self, messages: Sequence[Message], text: str) -> tuple[list[int], list[int]]:
        """The tokens of the prompt, and those of a reply that starts with `text` and has not ended."""
        rendered = self._rendered(messages, text)
        return self._encode_after(rendered.context, rendered.body.removesuffix(self._format.closing))

    def chat(self, messages: Sequence[Message]) -> list[Segment]:
        """Every reply that is to be learned, scored as the template renders it when it is the last turn.

        That is one segment, unless the template rewrites a turn once another follows it.
        """
        segments: list[Segment] = []
        for index in scored_turns(messages):
            turn = self.reply(messages[:index], messages[index])
            if segments and turn.tokens[: len(segments[-1].tokens)] == segments[-1].tokens:
                earlier = segments.pop()
                scored = earlier.scored + turn.scored[len(earlier.scored) :]
                turn = Segment(turn.tokens, scored, earlier.shortened or turn.shortened)
            segments.append(turn)
        return segments

    def verbatim(self, parts: Sequence[tuple[str, bool]]) -> Segment:
        """Texts that are already laid out, special tokens included, and whether each is scored."""
        tokens, scored, before = list[int](), list[bool](), ""
        for text, is_scored in parts:
            part = self._encode_after(before, text)[1]
            tokens, scored, before = tokens + part, scored + [is_scored] * len(part), text
        return Segment(tokens, [False, *scored[1:]])  # Nothing predicts the first token.

    def decode(self, tokens: Sequence[int], prompt: Sequence[int] = ()) -> str:
        """The content of a reply that was sampled after `prompt`, which may have opened its reasoning."""
        sampled = self.text([token for token in tokens if token not in self.stop_ids])
        return self._format.content(sampled, self.text(prompt[-_PROMPT_END_TOKENS:]))

    def text(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens), clean_up_tokenization_spaces=False)

    def speller(self) -> Callable[[Sequence[int]], list[str]]:
        """A function that gives the text of each token. A split character goes to its last token."""
        # Tokens are decoded after another, because SentencePiece drops a space at the start of a text.
        before = self.plain("a")[-1:]
        start = len(self.text(before))
        text_of = cache(lambda tokens: self.text([*before, *tokens])[start:])

        def spell(tokens: Sequence[int]) -> list[str]:
            texts, waiting = [], tuple[int, ...]()
            for token in tokens:
                text = text_of(waiting := (*waiting, token))
                if text.endswith("\ufffd") and len(waiting) < _LONGEST_SPLIT:
                    texts.append("")
                else:
                    texts.append(text)
                    waiting = ()
            return texts

        return spell

    def _rendered(self, messages: Sequence[Message], reply: str | Message) -> RenderedReply:
        turn = {"role": "assistant", "content": reply} if isinstance(reply, str) else reply
        *earlier, turn = self._bare([*messages, turn])
        return self._format.reply(self._escape(earlier), self._escape(turn))

    def _bare(self, messages: Sequence[Message]) -> list[Message]:
        """The turns without the template and the stop tokens that they may hold already."""
        bare, was_rendered = list[Message](), False
        for turn in messages:
            content = turn["content"]
            if turn["role"] == "user" and (turns := self._marks.turns(content)):
                bare += [turn | turns[0], *turns[1:]]
                was_rendered = True
                continue
            if turn["role"] == "assistant":
                for end in (self.tokenizer.eos_token, self._format.stop):
                    content = without_end(content, end)
                if self._special_tokens:
                    content = content.removesuffix(self._format.stop)
                content = self._marks.reply(content) if was_rendered else content
            bare.append(turn | {"content": content})
        return bare

    def _encode_after(self, context: str, text: str) -> tuple[list[int], list[int]]:
        # The text is encoded after its context, because SentencePiece adds a space to text on its own.
        start, joined = self._encoder.encode(context), self._encoder.encode(context + text)
        return start, joined[len(start) :] if joined[: len(start)] == start else self._encoder.encode(text)

    def _escape(self, value: Any) -> Any:
        return value if self._special_tokens else self._encoder.escape(value)
