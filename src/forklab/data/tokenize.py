"""From selected rows to token rows, counting all that is cut or dropped."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from itertools import islice

from forklab.data.layouts import DroppedRow, as_chat, as_document, as_pair, as_prompt, view_rows
from forklab.data.rows import Row, column_key
from forklab.data.token_rows import TokenRow
from forklab.errors import InputError
from forklab.study.stages import View
from forklab.tasks.problems import Problem, problem_from_fields
from forklab.text.render import Message, Renderer, Segment

_DOCUMENTS_PER_CALL = 256


@dataclass
class Tally:
    rows: int = 0
    truncated: int = 0
    dropped: Counter[str] = field(default_factory=Counter)


def tokenize(
    rows: Iterable[Row], view: View, renderer: Renderer, skip_bad_rows: bool, tally: Tally
) -> Iterator[TokenRow]:
    if view.kind == "text":
        documents = (text for _, text in view_rows(rows, as_document, skip_bad_rows, tally.dropped))
        converted = _documents(documents, view, renderer)
    else:
        reader = _ChatReader(view, renderer, tally)
        read: Callable[[Row], TokenRow] = getattr(reader, view.kind)
        converted = (tokens for _, tokens in view_rows(rows, read, skip_bad_rows, tally.dropped))
    for row in converted:
        tally.rows += 1
        yield row


def as_problem(row: Row) -> Problem:
    return problem_from_fields({column_key(name): value for name, value in row.fields.items()}, row.origin)


def _documents(texts: Iterator[str], view: View, renderer: Renderer) -> Iterator[TokenRow]:
    taken = 0
    while chunk := list(islice(texts, _DOCUMENTS_PER_CALL)):
        for tokens in renderer.documents(chunk):
            yield TokenRow([tokens])
            taken += len(tokens) - 1
            if view.take_tokens and taken >= view.take_tokens:
                return


@dataclass(frozen=True)
class _ChatReader:
    """One method for each view that goes through the chat template."""

    view: View
    renderer: Renderer
    tally: Tally

    def chat(self, row: Row) -> TokenRow:
        messages = as_chat(row)
        whole = _rendered(row, lambda: self.renderer.chat(messages))
        kept = [segment for segment in map(self._cut, whole) if any(segment.scored)]
        if not kept:
            raise DroppedRow(row, "no reply within max_len")
        return self._row(kept, whole)

    def pair(self, row: Row) -> TokenRow:
        pair = as_pair(row)
        whole = _rendered(
            row, lambda: [self.renderer.reply(pair.prompt, r) for r in (pair.chosen, pair.rejected)]
        )
        chosen, rejected = map(self._cut, whole)
        if not any(chosen.scored):
            raise DroppedRow(row, "no reply within max_len")
        if chosen == rejected:
            raise DroppedRow(
                row, "equal replies" if whole[0] == whole[1] else "replies differ only past the limit"
            )
        return self._row([chosen, rejected], whole)

    def problem(self, row: Row) -> TokenRow:
        problem = as_problem(row)
        return self._question(
            row, [{"role": "user", "content": problem.prompt}], {"problem": asdict(problem)}
        )

    def prompt(self, row: Row) -> TokenRow:
        messages = as_prompt(row)
        return self._question(row, messages, {"prompt": messages[-1]["content"], "row": row.fields})

    def _question(self, row: Row, messages: list[Message], fields: dict[str, object]) -> TokenRow:
        tokens = _rendered(row, lambda: self.renderer.prompt(messages))
        if self.view.max_len and len(tokens) > self.view.max_len:
            raise DroppedRow(row, "prompt too long for max_len")
        return TokenRow([tokens], fields=fields)

    def _cut(self, segment: Segment) -> Segment:
        end = min(len(segment.tokens), self.view.max_len or len(segment.tokens))
        run = 0
        for index, scored in enumerate(segment.scored[:end] if self.view.max_reply_len else ()):
            run = run + 1 if scored else 0
            if run == self.view.max_reply_len and segment.tokens[index] != self.renderer.stop:
                end = index + 1  # later turns would follow a reply that never ended
                break
        return Segment(segment.tokens[:end], segment.scored[:end])

    def _row(self, kept: list[Segment], whole: list[Segment]) -> TokenRow:
        self.tally.truncated += kept != whole
        return TokenRow([segment.tokens for segment in kept], [segment.scored for segment in kept])


def _rendered(row: Row, render: Callable[[], list]) -> list:
    try:
        return render()
    except InputError as error:
        raise InputError(f"{row.origin}: {error}") from None
