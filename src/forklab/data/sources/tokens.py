"""Arrays of token ids that another tool wrote, which are read where they lie."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from forklab.data.pretokenized.arrays import note_places
from forklab.data.pretokenized.formats import TOKEN_ENDINGS, open_token_file, other_half
from forklab.data.rows import OnBadRow, Row
from forklab.data.sources.base import BaseSource, Pin
from forklab.data.sources.file import Locations, locate
from forklab.errors import InputError
from forklab.store.store import Store
from forklab.study.keying import Indirect
from forklab.study.sources import Selection
from forklab.study.spec import Whole


class TokenArraySource(BaseSource):
    tokenized: ClassVar[bool] = True

    tokens_path: Indirect[Locations] = Field(min_length=1)
    """Files, folders or globs of `.npy` or `.bin` arrays, relative to the study file, or fsspec addresses."""
    dtype: Indirect[Literal["uint8", "uint16", "int16", "uint32", "int32", "uint64", "int64"] | None] = None
    """Needed for files that have neither a header nor an `.idx`."""
    separator: Whole | None = None
    """An id that separates documents, besides the tokenizer's start, end and padding tokens."""
    tokens: Indirect[Whole | None] = None
    """About how many tokens the arrays hold. A plan reads that from the files unless they are remote."""

    def pin(self, folder: Path, store: Store, fetch: bool) -> Pin:
        # As in Megatron, a pair of files may be named by what comes before their endings.
        given = [pattern.removeprefix("file://") for pattern in self.tokens_path]
        whole = [f"{p}.bin" if (folder / Path(f"{p}.idx").expanduser()).is_file() else p for p in given]
        found = locate(whole, folder, store, fetch, TOKEN_ENDINGS, other_half)
        if found is None:
            return Pin(self, {}, missing=str(list(self.tokens_path)))
        paths = dict.fromkeys((p.with_suffix(".bin") if p.suffix == ".idx" else p).absolute() for p in found)
        arrays = [open_token_file(path, self.dtype) for path in paths]
        files = note_places([path for each in arrays for path in (each.path, each.index) if path], store)
        contents = [[files[str(each.path)], each.dtype.str, files.get(str(each.index))] for each in arrays]
        sized = self.model_copy(update={"tokens": sum(each.count for each in arrays)})
        return Pin(sized, {"arrays": contents}, files)

    def read(self, files: Collection[str], on_bad_row: OnBadRow) -> Iterator[Row]:
        raise InputError(
            "`tokens_path` holds token ids and no text, so only a pretrain stage can read it. "
            "Set base.tokenizer to the tokenizer that wrote it, and give evals and filters text."
        )

    def declared_size(self, unit: Literal["rows", "tokens"]) -> int | None:
        return self.tokens if unit == "tokens" and not self.limit else None

    @model_validator(mode="after")
    def _no_selection(self) -> Self:
        for name, field in Selection.model_fields.items():
            if name not in ("limit", "sample") and getattr(self, name) != field.get_default(
                call_default_factory=True
            ):
                raise ValueError(f"'{name}' needs rows of text, and `tokens_path` has only ids. Remove it")
        return self
