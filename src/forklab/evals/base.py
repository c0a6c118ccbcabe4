"""The base classes of evals: what a kind of eval must be able to do."""

import json
from abc import abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, cast

from pydantic import BeforeValidator, Field, SerializeAsAny

from forklab.data.layouts.columns import texts_in
from forklab.data.layouts.questions import ItemText
from forklab.data.layouts.turns import ordinary_columns
from forklab.data.layouts.unread import UnreadColumns
from forklab.data.layouts.views import as_item, view_rows
from forklab.data.rows import Row, column_text
from forklab.errors import InputError
from forklab.evals.items import EvalContext, Item, Measurement, Sources
from forklab.evals.judges.base import BaseJudge
from forklab.kinds import EVALS, plugin_of
from forklab.study.code import Code
from forklab.study.evals import EvalSettings
from forklab.study.keying import Files, Indirect, ItemsOnly
from forklab.study.schema import StudyFile
from forklab.study.spec import Spec, parse_kind


class BaseEval(EvalSettings):
    bf16_is_enough: ClassVar[bool] = False  # Set it to allow bf16 for an eval that samples no replies.

    @abstractmethod
    def prepare(self, sources: Sources) -> list[Item]:
        """Reads the items. It runs once per study, before any training and without a model."""

    @abstractmethod
    def measure(self, items: list[Item], ctx: EvalContext) -> Measurement:
        """Scores one checkpoint on the items."""

    def narrowed(self, measurement: Measurement, items: list[Item]) -> Measurement:
        """Restates the baselines for these items. It is called if the others were found in training data."""
        return measurement

    def fetch(self, folder: Path) -> None:
        """Downloads what `measure` reads from the network, before it runs on a machine that has none."""

    def reply_tokens(self) -> int | None:
        """If it samples replies, the room that each prompt must leave for one."""
        return None

    def openers(self) -> tuple[str, ...]:
        """The starts of replies that the eval scores, if any. Each prompt must leave room for them."""
        return ()

    def renders_chats(self) -> bool:
        """Whether it samples nothing but puts its items through the chat template, which may refuse one."""
        return False

    def scores_whole_texts(self) -> bool:
        """Whether its items are documents or chats, which may share a phrase with training data unharmed."""
        return False

    def reads_weight_files(self) -> bool:
        """Whether it opens the files of the weights itself, so that an adapter must be merged on disk."""
        return False

    def sampler(self) -> "BaseEval":
        """The settings that the measurements are keyed by. Evals that give equal ones share their replies.

        This eval's items must depend only on those settings and on its own `ItemsOnly` ones.
        """
        return self

    def shown_prompt(self, item: Item) -> str:
        return item.text

    def is_random(self) -> bool:
        """Whether the result depends on the study's seed as well as on the checkpoint."""
        return False

    def allows_bf16(self) -> bool:
        """Whether `auto` may run it in bf16 on a GPU. Measures of small changes would drown in rounding."""
        return self.bf16_is_enough or bool(self.reply_tokens())

    def judges(self) -> dict[str, BaseJudge]:
        return {}


class DataEval(BaseEval):
    data: Indirect[str]
    """A source. If it has a `holdout`, those rows alone."""
    cluster: ItemsOnly[str | None] = None
    """A column whose value marks related items, such as a template. Intervals count each cluster once."""
    group: ItemsOnly[str | None] = None
    """A column to break the results down by, such as a grade."""

    def sources(self) -> tuple[str, ...]:
        return (self.data,)


class OpenEval(BaseEval):
    """An eval whose metrics are known only once other people's code has run."""

    main_metric: str = Field(alias="metric")
    files: Files = ()

    @property
    def metric(self) -> str:  # type: ignore[override]
        return self.main_metric

    def has_metric(self, name: str) -> bool:
        return True


class Diagnostic(BaseEval):
    """Compares a checkpoint with another of the same arm and seed."""

    against: str = "parent"
    """A stage, `base`, or `parent` for the checkpoint that the measured stage started from."""

    def references(self) -> tuple[str, ...]:
        return (self.against,)


Eval = Annotated[BaseEval, SerializeAsAny(), BeforeValidator(partial(parse_kind, EVALS))]


def evals_of(study: StudyFile) -> dict[str, BaseEval]:
    """The study's evals by name. `kinds.EVALS` loads only subclasses of `BaseEval`."""
    return cast(dict[str, BaseEval], study.evals)


def items_from_rows(
    spec: DataEval, sources: Sources, read: Callable[[Row], tuple[str, Any]], view: str = "prompt"
) -> list[Item]:
    """`read` gives a row's text and content. Items are numbered from 1, in the order of the rows.

    `view` is `text` or `chat` if an item is a whole document or chat, and not a question.
    """

    def labelled(row: Row) -> tuple[str, Any, str | None, str | None]:
        return *read(row), _label(row, spec.cluster), _label(row, spec.group)

    items, first_copy = [], dict[str, str]()
    source = sources.specs[spec.data]
    rows = view_rows(sources.rows(spec.data), labelled, source.skip_bad_rows, sources.dropped)
    unread = unread_columns(spec, sources, are_documents=view == "text")
    for number, (row, (text, content, cluster, group)) in enumerate(rows, start=1):
        unread.check(row, partial(_shown, text, content))
        # An item that is repeated is one piece of evidence, not two.
        original = first_copy.setdefault(json.dumps([text, content]), str(number))
        cluster = original if cluster is None else cluster
        parts = parts_of(row, text) if view == "prompt" else None
        items.append(Item(str(number), text, content, cluster, group, source.special_tokens, parts))
    return items


def unread_columns(spec: DataEval, sources: Sources, are_documents: bool = False) -> UnreadColumns:
    """Refuses a column that the items leave out, or only names it if other people's code may be reading it.

    Documents get the notice that training gives them, so that an ordinary corpus can be held out.
    """
    has_code = any(isinstance(part, Code) or plugin_of(type(part)) for part in spec.nested())
    named = [*ordinary_columns(sources.specs[spec.data]), *names_in(spec), *sources.named]
    return UnreadColumns(named, strict=not (are_documents or has_code))


def names_in(spec: Spec) -> list[str]:
    """The texts in an eval's or a judge's settings, any of which may name a column."""
    return list(texts_in(spec.model_dump(exclude={"kind", "data"}, exclude_defaults=True)))


def _shown(text: str, content: Any, row: Row) -> Any:
    return text, (isinstance(content, dict) and content.get("messages")) or content


def parts_of(row: Row, text: str) -> dict[str, str] | None:
    """The parts of the question that the row poses, if the item's text is that question or a part of it."""
    with suppress(InputError):
        item = as_item(row)
        if item != ItemText(text) and (item.question.strip() in text or text in item.whole):
            return asdict(item)
    return None


def _label(row: Row, column: str | None) -> str | None:
    return None if column is None else column_text(row, column)
