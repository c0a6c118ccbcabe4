"""Takes the chat template and the start and end tokens off text that was saved with them."""

import re
from collections.abc import Callable, Sequence

from forklab.errors import InputError
from forklab.text.template import Message

_SLOT = "Forklab0slot"


def without_end(text: str, end: str) -> str:
    """The text without a last end token. In "Write <s>9</s>" it closes an HTML tag, and stays."""
    stripped = text.rstrip()
    closes_tag = end.startswith("</") and text.count(end.replace("/", "", 1)) >= text.count(end)
    return stripped.removesuffix(end) if stripped.endswith(end) and not closes_tag else text


def bare_document(text: str, start: str | None, end: str) -> str:
    """The text without its own start and end tokens."""
    inner = text.removeprefix(start or "")
    bare = without_end(inner, end)
    is_html = end.startswith("</") and bare == inner  # <s> is a start token only if </s> ends the text.
    return text if is_html else bare


class TemplateMarks:
    """What a chat template writes between turns, by which a rendered prompt is cut into its turns again."""

    def __init__(self, render: Callable[[Sequence[Message], bool], str], start: str | None) -> None:
        def marks(*roles: str, prompt: bool = True) -> list[str]:
            try:
                found = render([{"role": role, "content": _SLOT} for role in roles], prompt).split(_SLOT)
            except InputError:  # The template has no place for such turns.
                return []
            return [mark.strip() for mark in found] if len(found) == len(roles) + 1 else []

        self._start = start or ""
        opening, self._asks = marks("user") or ("", "")
        self._user = opening.removeprefix(self._start).strip()
        self._unasked = [*marks("user", prompt=False), "", ""][1]
        self._replies, self._follows = [*marks("user", "assistant", "user"), "", "", ""][1:3]
        opening, self._after_system = [*marks("system", "user"), "", ""][:2]
        self._system = opening.removeprefix(self._start).strip()
        # Some templates add a system turn of their own, which a saved prompt may lack.
        shared = (self._after_system[at:] for at in range(len(self._after_system)))
        self._header = next((end.strip() for end in shared if self._user.endswith(end)), "")

    def turns(self, text: str) -> list[Message] | None:
        """The turns of a prompt that the template has rendered, or None for any other text."""
        text = text.strip().removeprefix(self._start).lstrip()
        openings = [
            mark for mark in (self._user, self._system, self._header) if mark and text.startswith(mark)
        ]
        if not (openings and self._asks):
            return None
        # Only a mark such as [INST] is no ordinary text, so "User:" needs the prompt's ending too.
        is_marked = bool(re.search(r"[<\[]", openings[0]))
        endings = [self._asks, self._replies, *([self._unasked] if is_marked else [])]
        ending = next(
            (found for mark in endings if mark and (found := re.search(rf"{_loosely(mark)}$", text))), None
        )
        if ending is None:
            return None
        body, turns = text[: ending.start()], []
        with_system = re.match(
            rf"{_loosely(self._system)}(.*?){_loosely(self._after_system)}", body, re.DOTALL
        )
        if (
            self._user
            and body.startswith(self._user)
            and not (with_system and self._system.startswith(self._user))
        ):
            body = body.removeprefix(self._user)
        elif self._after_system and with_system:
            turns, body = [_turn("system", with_system[1])], body[with_system.end() :]
        else:
            body = body.removeprefix(openings[-1])
        *earlier, last = re.split(_loosely(self._follows), body) if self._follows else [body]
        for exchange in earlier:
            asked, *replies = re.split(_loosely(self._replies), exchange)
            if len(replies) != 1:
                raise InputError(
                    "the prompt already holds the chat template, and its turns cannot be told apart. "
                    "Give the turns as `messages`."
                )
            turns += [_turn("user", asked), _turn("assistant", replies[0])]
        return [*turns, _turn("user", last)]

    def reply(self, text: str) -> str:
        """A reply to a rendered prompt, without the part of the assistant's header that the prompt lacked."""
        header = self._asks.removeprefix(self._unasked).strip()
        return text.strip().removeprefix(header).strip()


def _loosely(mark: str) -> str:
    """A pattern for a mark with any spacing."""
    return r"\s*".join(map(re.escape, re.findall(r"[<\[][^<>\[\]]*[>\]]|\S", mark)))


def _turn(role: str, content: str) -> Message:
    return {"role": role, "content": content.strip()}
