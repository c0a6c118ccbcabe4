"""The node that fits a corpus filter on a labelled source."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, TypedDict

from forklab.data.layouts.turns import ordinary_columns
from forklab.data.layouts.unread import UnreadColumns
from forklab.data.layouts.views import view_rows
from forklab.data.rows import Row
from forklab.errors import InputError
from forklab.nodes.data.reader import SourceSpec, open_rows
from forklab.nodes.node import Workspace


class FilterResult(TypedDict):
    fit: dict[str, Any]  # The summary that the saved filter also holds.
    dropped: dict[str, int]


@dataclass(frozen=True)
class FilterSpec(SourceSpec):
    kind, version = "filter", 2

    max_leak: float
    preset: str
    embeddings: str | None = None  # The filter keeps a copy of this model, so later jobs need no network.
    embeddings_revision: str | None = None

    def compute(self, space: Workspace) -> FilterResult:
        from forklab.curate.fit import fit_filter
        from forklab.curate.inputs import Labelled, as_labelled, text_of

        dropped = Counter[str]()
        rows = open_rows(self.source, "train", dropped)
        unread = UnreadColumns(ordinary_columns(self.source.settings))

        def read(row: Row) -> Labelled:
            return as_labelled(row, text_of(row, unread=unread))

        labelled = view_rows(rows, read, self.source.settings.skip_bad_rows, dropped)
        try:
            fitted = fit_filter(
                [document for _, document in labelled],
                space.out / "filter",
                self.max_leak,
                preset=self.preset,
                embeddings=self.embeddings,
                embeddings_revision=self.embeddings_revision,
                progress=lambda note: space.progress(0, None, note),
            )
        except InputError as error:
            problem = str(error).replace("--max-leak", "max_leak")
            raise InputError(f"data.{self.source.name}, which a filter is fitted on: {problem}") from None
        self.source.check_unchanged(space.store)
        return {"fit": dict(fitted.summary), "dropped": dict(dropped)}
