"""The entries under `data:`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from forklab.study.spec import Count, Fraction, Spec, Strings, Whole

Scalar = str | bool | int | float
Format = Literal["jsonl", "json", "csv", "tsv", "parquet", "lines", "paragraphs", "document"]


class SourceFilter(Spec):
    """A corpus filter: one saved by `forklab curate fit`, or one that the study fits."""

    path: str | None = None
    """A saved filter's folder, relative to the study file."""
    labelled: str | None = None
    """A source with `text` and `in_scope` to fit the filter on."""
    max_leak: Annotated[float, Field(gt=0, lt=1)] = 0.01
    """For fitting: the limit on the 95% bound of the share of beyond-scope documents that pass."""
    preset: Literal["calibrated", "paper"] = "calibrated"
    let_through: Fraction = 0.0
    """Put back this share of the dropped documents, chosen at random."""

    def describe(self) -> str:
        origin = self.path or f"fitted on {self.labelled} ({self.preset}, max_leak {self.max_leak:g})"
        return origin + f", letting {100 * self.let_through:g}% through" * bool(self.let_through)

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if bool(self.path) == bool(self.labelled):
            raise ValueError("give either 'path' (a saved filter) or 'labelled' (a source to fit one on)")
        if self.path and self.model_fields_set & {"max_leak", "preset"}:
            raise ValueError("a saved filter is already fitted; remove 'max_leak' and 'preset'")
        return self


def _as_filter(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


class Selection(Spec):
    """Which rows of a source are used, and how their columns are read. Applied in this order."""

    where: dict[str, Scalar | tuple[Scalar, ...]] = Field(default_factory=dict)
    """Keep rows in which every named column has the value, or one of the values."""
    where_not: dict[str, Scalar | tuple[Scalar, ...]] = Field(default_factory=dict)
    """Drop rows in which any named column has the value, or one of the values."""
    unique: str | None = None
    """Keep only the first row with each value of this column."""
    limit: Count | None = None
    """Keep the first so many rows that are left."""
    holdout: Whole = 0
    """Set aside the first so many of those. They are never trained on, and evals read only them."""
    columns: dict[str, str] = Field(default_factory=dict)
    """A role (`text`, `prompt`, `completion`, `messages`, `chosen`, ...) and the column that holds it."""
    template: str | dict[str, str] | None = None
    """Text with `{column}` slots, or one such text per role."""
    skip_bad_rows: bool = False
    """Count and skip rows that cannot be read, instead of stopping at the first."""
    filter: Annotated[
        SourceFilter | None, BeforeValidator(_as_filter, json_schema_input_type=SourceFilter | str | None)
    ] = None
    """Keep the rows whose text passes this filter. A folder's name stands for `{path: NAME}`."""


class FileSource(Selection):
    path: Strings = Field(min_length=1)
    """Files, folders or globs, relative to the study file."""
    format: Format | None = None
    """Taken from the file's ending unless given."""
    encoding: str | None = None


class UrlSource(Selection):
    url: Strings = Field(min_length=1)
    sha256: Strings = ()
    """Every downloaded file must have one of these digests."""
    format: Format | None = None
    encoding: str | None = None


class HubSource(Selection):
    hub: str
    subset: str | None = None
    split: str = "train"
    revision: str | None = None
    rows: Count | None = None
    """About how many rows the selection holds. Only the plan reads it."""
    tokens: Count | None = None
    """About how many tokens the selection holds. Only the plan reads it."""


class GeneratedSource(Selection):
    generator: str
    rows: Count = 1000
    seed: Whole = 0
    options: dict[str, Any] = Field(default_factory=dict)


class WorldSource(Selection):
    """Endless sequences from a hidden Markov process, for `world` stages and `fates` evals."""

    world: str | dict[str, Any]
    """`separable`, `all-visible`, `entangled`, `mess3`, a file, or such a file's contents."""
    actions: Literal["tied", "per_class", "fresh"] = "tied"
    """All the world's tokens; one of them per class; or one new token per class."""
    decisions: Count = 4
    """Per sequence."""
    spacing: Count = 4
    """World tokens before each decision."""
    query: bool = True
    """Mark each decision with a query token. A pretrained language model expects none."""
    symbols: Strings = ()
    """The text of each of the world's tokens: " A", " B" and so on unless given."""

    @model_validator(mode="after")
    def _has_no_rows(self) -> Self:
        for key in sorted(self.model_fields_set & set(Selection.model_fields)):
            raise ValueError(f"a world has no rows for '{key}' to act on; remove it")
        return self


SOURCE_KINDS: dict[str, type[Selection]] = {
    "path": FileSource,
    "url": UrlSource,
    "hub": HubSource,
    "generator": GeneratedSource,
    "world": WorldSource,
}


def _origin(value: Any) -> str | None:
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return next((f"<{origin}>" for origin in SOURCE_KINDS if origin in fields), None)


Source = Annotated[
    Annotated[FileSource, Tag("<path>")]
    | Annotated[UrlSource, Tag("<url>")]
    | Annotated[HubSource, Tag("<hub>")]
    | Annotated[GeneratedSource, Tag("<generator>")]
    | Annotated[WorldSource, Tag("<world>")],
    Discriminator(
        _origin,
        custom_error_type="source_origin",
        custom_error_message=f"a data source needs one of the keys {', '.join(SOURCE_KINDS)}",
    ),
]
