"""What every entry under `data:` has. `data.sources.base` adds what a kind of source must be able to do."""

import math
import re
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import BeforeValidator, Field, model_validator

from forklab.kinds import SOURCES
from forklab.study.spec import Count, Fraction, ModelSpec, NonNegative, Spec, Strings, Whole, parse_kind

Scalar = str | bool | int | float
Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "lines", "paragraphs", "document"]

Operator = Literal["gt", "gte", "lt", "lte", "eq", "ne"]
_SPELLINGS = {
    **{name: name for name in get_args(Operator)},
    **{">": "gt", ">=": "gte", "≥": "gte", "ge": "gte", "min": "gte", "=": "eq", "==": "eq"},
    **{"<": "lt", "<=": "lte", "≤": "lte", "le": "lte", "max": "lte", "!=": "ne", "≠": "ne"},
}


def _as_comparison(value: Any) -> Any:
    """Gives each operator one spelling, so that how it is written does not change a key."""
    if not isinstance(value, dict):
        return value
    bounds = {}
    for written, bound in value.items():
        name = _SPELLINGS.get(str(written).strip().lower().removeprefix("$"))
        if name is None:
            raise ValueError(f"'{written}' is not a comparison. Use gt, gte, lt, lte, eq or ne")
        if bound is None:  # An arm removes a bound in this way.
            continue
        if name in bounds:
            raise ValueError(f"'{written}' gives '{name}' a second time. Keep one, and spell it one way")
        try:
            bounds[name] = float(str(bound))
        except ValueError:
            bounds[name] = math.nan
        if not math.isfinite(bounds[name]):
            raise ValueError(f"'{written}' compares with a number, such as 4 or 0.5, not with {bound!r}")
    if not bounds:
        raise ValueError("give a value, or a comparison such as {gte: 4}")
    return bounds


@lru_cache
def spelt_bounds(value: Scalar) -> dict[str, float]:
    """The comparison that a text such as ">0.5" or ">=2, <4" spells. Empty for any other value."""
    parts = [re.fullmatch(r"\s*([<>=!≤≥≠]+)(.+)", part) for part in re.split(r",|&+|\band\b", str(value))]
    try:
        return _as_comparison({part[1]: part[2] for part in parts if part}) if all(parts) else {}
    except ValueError:
        return {}


_Values = Scalar | tuple[Scalar, ...]
Condition = Annotated[
    _Values | dict[Operator, float],
    BeforeValidator(_as_comparison, json_schema_input_type=_Values | dict[str, float | None]),
]


class EmbeddingModel(ModelSpec):
    """A frozen text encoder, such as `sentence-transformers/all-MiniLM-L6-v2`."""


def _as_model(value: Any) -> Any:
    return {"model": value} if isinstance(value, str) else value


class SourceFilter(Spec):
    """A corpus filter: one saved by `forklab curate fit`, or one that the study fits."""

    path: str | None = None
    """A saved filter's folder, relative to the study file."""
    labelled: str | None = None
    """A source with `text` and `in_scope` to fit the filter on."""
    max_leak: Annotated[float, Field(gt=0, lt=1)] = 0.01
    """For fitting: the limit on the 95% bound of the share of beyond-scope documents that pass."""
    preset: Literal["calibrated", "paper"] = "calibrated"
    embeddings: Annotated[
        EmbeddingModel | None, BeforeValidator(_as_model, json_schema_input_type=EmbeddingModel | str | None)
    ] = None
    """For fitting: also use this model's sentence embeddings. A name stands for `{model: NAME}`."""
    let_through: Fraction = 0.0
    """Put back this share of the dropped documents, chosen at random."""
    at_random: bool = False
    """A control: drop as many documents of each length as the filter would, but chosen at random."""

    def describe(self) -> str:
        origin = self.path or f"fitted on {self.labelled} ({self.preset}, max_leak {self.max_leak:g})"
        if model := self.embeddings:
            origin += f" with embeddings from {'@'.join(filter(None, [model.model, model.revision]))}"
        if self.at_random:
            origin = f"random drops in place of the filter {origin}"
        return f"{origin}, letting {100 * self.let_through:g}% through" if self.let_through else origin

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if bool(self.path) == bool(self.labelled):
            raise ValueError("give either 'path' (a saved filter) or 'labelled' (a source to fit one on)")
        # A worker gets every field written out, so a default value cannot count as given.
        if self.path and self.model_dump(exclude_defaults=True).keys() & {"max_leak", "preset", "embeddings"}:
            raise ValueError("a saved filter is already fitted; remove 'max_leak', 'preset' and 'embeddings'")
        if self.embeddings and self.preset == "paper":
            raise ValueError("the 'paper' preset has no embeddings stage; remove 'preset' or 'embeddings'")
        return self


def _as_filter(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


class Pairing(Spec):
    """Makes one pair for each prompt: its best reply against its worst."""

    rating: Annotated[Strings, Field(min_length=1)]
    """The field that rates a reply, or a dotted path to it. Of several, the mean is taken."""
    better: Literal["higher", "lower"] = "higher"
    min_gap: NonNegative = 0.0
    """Drop a prompt whose best and worst ratings differ by less. A tie is always dropped."""


def _as_pairing(value: Any) -> Any:
    return {"rating": value} if isinstance(value, str | list) else value


class Selection(Spec):
    """Which rows of a source are used, and how their columns are read. Applied in this order."""

    sample: Literal["once", "per_seed", "head"] | None = None
    """Which rows a `limit`, a `holdout` or a budget takes. By default they come at random from the whole
    source, and `head` takes the first. `once` and `per_seed` also read no more of a file than a stage needs,
    and draw the same rows for all seeds or others for each."""
    where: dict[str, Condition] = Field(default_factory=dict)
    """Keep rows in which every named column has the value, one of the values, or passes as in `{gte: 4}`."""
    where_not: dict[str, Condition] = Field(default_factory=dict)
    """Drop rows in which any named column has the value, one of the values, or passes the comparison."""
    unique: str | None = None
    """Keep only the first row with each value of this column."""
    pairs: Annotated[
        Pairing | None, BeforeValidator(_as_pairing, json_schema_input_type=Pairing | Strings | None)
    ] = None
    """Turn rated replies into preference pairs. A field's name stands for `{rating: NAME}`."""
    limit: Count | None = None
    """Keep so many of the rows that are left, chosen as `sample` says."""
    holdout: Whole = 0
    """Set aside so many of those rows. They are never trained on, and evals read only them."""
    columns: dict[str, str] = Field(default_factory=dict)
    """A role (`text`, `prompt`, `completion`, `messages`, `chosen`, ...) and the column that holds it."""
    template: str | dict[str, str] | None = None
    """Text with `{column}` slots, or one such text per role."""
    ignore: Strings = ()
    """Fields of rows or turns, such as `label` or `reasoning_content`, that are to have no effect."""
    special_tokens: bool = False
    """Read text that spells a special token, such as `</s>`, as that token. By default it stays text."""
    skip_bad_rows: bool = False
    """Count and skip rows that cannot be read, instead of stopping at the first."""
    filter: Annotated[
        SourceFilter | None, BeforeValidator(_as_filter, json_schema_input_type=SourceFilter | str | None)
    ] = None
    """Keep the rows whose text passes this filter. A folder's name stands for `{path: NAME}`."""

    def compares_rows(self) -> bool:
        """Whether what becomes of a row depends on the others, so that pieces cannot be read apart."""
        return bool(self.unique or self.pairs)


class SourceSettings(Selection):
    """A source has no `kind`. The key that holds its address, such as `path`, says which kind it is."""

    has_rows: ClassVar[bool] = True
    read_by: ClassVar[str] = ""  # For a source with no rows: the kinds that can read it, in words.
    streams: ClassVar[bool] = False  # Whether pretraining reads only as many tokens as it needs.
    has_shards: ClassVar[bool] = False  # Whether it implements `shards`.
    tokenized: ClassVar[bool] = False  # Whether it holds arrays of ids, which pretraining reads in place.
    generated: ClassVar[bool] = False  # Whether its rows are made at random, so that the first are a sample.

    def is_drawn(self) -> bool:
        """Whether `sample` asks for every reading of the source to be a draw from its shards."""
        return self.sample in ("once", "per_seed")

    def samples_by_default(self) -> bool:
        """Whether a part of the source comes from all over it, although `sample` is not given."""
        # A stream without shards may have no end.
        return self.sample is None and not self.generated and (self.has_shards or not self.streams)

    def picks_rows(self) -> bool:
        """Whether `limit` or `holdout` takes such a part."""
        return self.samples_by_default() and bool(self.limit or self.holdout)

    @model_validator(mode="after")
    def _can_be_sampled(self) -> Self:
        if self.is_drawn() and not self.has_shards:
            raise ValueError("only 'path', 'url' and 'hub' sources can be sampled. Remove 'sample'")
        if self.is_drawn() and self.compares_rows():
            whole = "unique" if self.unique else "pairs"
            raise ValueError(f"'{whole}' compares all the rows, and 'sample' reads only some. Remove one")
        from_start = self.streams and not (self.is_drawn() or self.samples_by_default())
        if self.filter and self.filter.at_random and from_start and not self.limit:
            raise ValueError("'at_random' would first read the whole stream. Give a 'limit', or no 'sample'")
        if self.is_drawn() and self.limit and self.limit <= self.holdout:
            raise ValueError("'holdout' takes all the rows that 'limit' draws. Raise 'limit' or remove it")
        return self


def parse_source(value: Any) -> Any:
    if isinstance(value, SourceSettings):
        return value
    given = value if isinstance(value, dict) else {}
    if kind := next((name for name in SOURCES.names() if name in given), None):
        return parse_kind(SOURCES, value, kind)
    raise ValueError(
        f"found {', '.join(map(str, given)) or repr(value)}, but a source needs one of "
        f"{', '.join(SOURCES.names())}, as in {{path: FILE}}. "
        "A plugin may provide another kind; if so, install it"
    )
