"""Replacing every name and path in a study's settings by the contents that it stands for."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from forklab.data.readers.download import public_url
from forklab.data.readers.files import expand
from forklab.errors import InputError
from forklab.nodes.filters import pin_filter
from forklab.nodes.sources import PinnedSource, pin_source
from forklab.planning.models import PinnedModel, pin_model
from forklab.store.keys import UNRESOLVED
from forklab.store.store import Store
from forklab.study.code import Code
from forklab.study.differences import PLACEMENT
from forklab.study.document import Place
from forklab.study.load import Study
from forklab.study.sources import Source
from forklab.study.spec import Spec
from forklab.tasks.user_code import module_file


class Resolver:
    """Looks each thing up once, however many arms use it."""

    def __init__(self, study: Study, store: Store, fetch: bool) -> None:
        self._study, self._store, self._fetch = study, store, fetch
        self._models: dict[tuple[str, str | None], PinnedModel] = {}
        self._sources: dict[tuple[str, str], PinnedSource] = {}
        self.unresolved: dict[str, None] = {}

    @contextmanager
    def blaming(self, *place: str) -> Iterator[None]:
        """Points an input error to the part of the study that it comes from."""
        try:
            yield
        except InputError as error:
            raise self.error(place, str(error)) from None

    def error(self, place: Place, problem: str) -> InputError:
        return self._study.document.error(place, problem)

    def model(self, name: str, revision: str | None, sized: bool = False) -> PinnedModel:
        """A plan can do without a model that the study has `sized`."""
        if (name, revision) not in self._models:
            where = self._study.folder, self._store
            self._models[name, revision] = pinned = pin_model(
                name, revision, *where, self._fetch or not sized
            )
            if pinned.id.startswith(UNRESOLVED):
                self.unresolved[f"the model '{name}'"] = None
        return self._models[name, revision]

    def source(self, name: str, source: Source) -> PinnedSource:
        memo = name, source.model_dump_json()
        if memo not in self._sources:
            with self.blaming("data", name):
                where = self._study.folder, self._store, self._fetch
                pinned = pin_source(name, source.model_copy(update={"filter": None}), *where)
            if pinned.id.startswith(UNRESOLVED):
                self.unresolved[f"the data '{name}'"] = None
            if source.filter:
                labels = source.filter.labelled
                labelled = self.source(labels, self._study.file.data[labels]) if labels else None
                with self.blaming("data", name, "filter"):
                    pinned = pin_filter(pinned, source.filter, labelled, *where)
                if pinned.filter and pinned.filter.get("digest") == UNRESOLVED:
                    self.unresolved[f"the filter '{source.filter.path}' (run `forklab curate fit`)"] = None
            self._sources[memo] = pinned
        return self._sources[memo]

    @property
    def hashes(self) -> dict[str, str]:
        models = {f"model {name}": pinned.id for (name, _), pinned in self._models.items()}
        return models | {f"data {p.name}{' filtered' * bool(p.filter)}": p.id for p in self._sources.values()}

    def identity(self, spec: Spec, without: Collection[str] = ()) -> dict[str, Any]:
        """Every setting that is not at its default, so that a field added later changes no key.

        A field named `files` stands for their bytes, and one named `model` for that model's contents.
        """
        identity: dict[str, Any] = {}
        for name, field in type(spec).model_fields.items():
            value = getattr(spec, name)
            at_default = value == field.get_default(call_default_factory=True) and name != "kind"
            if not (name in PLACEMENT or name in without or at_default):
                identity[name] = self._file_digests(value) if name == "files" else self._value(value)
        if pinned := self.local_model(spec):
            identity |= {"model": pinned.id, "revision": None}
        if identity.get("endpoint"):
            identity["endpoint"] = public_url(identity["endpoint"])
        if isinstance(spec, Code):
            path = module_file(spec, self._study.folder)
            identity["function"] = [self._store.digest(path), spec.function.rpartition(":")[2]]
        return identity

    def local_model(self, spec: Spec) -> PinnedModel | None:
        """The model that a judge loads, if it loads one."""
        model = getattr(spec, "model", None)
        return (
            self.model(model, getattr(spec, "revision", None))
            if model and not getattr(spec, "endpoint", None)
            else None
        )

    def _value(self, value: Any) -> Any:
        if isinstance(value, Spec):
            return self.identity(value)
        if isinstance(value, dict):
            return {key: self._value(item) for key, item in value.items()}
        return [self._value(item) for item in value] if isinstance(value, tuple | list) else value

    def _file_digests(self, patterns: tuple[str, ...]) -> list[str]:
        paths = []
        for pattern in patterns:
            path = self._study.folder / Path(pattern).expanduser()
            inside = sorted(p for p in path.rglob("*") if p.is_file() and "__pycache__" not in p.parts)
            paths += inside or expand(pattern, self._study.folder)
        return [self._store.digest(path) for path in paths]
