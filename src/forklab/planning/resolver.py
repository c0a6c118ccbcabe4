"""Replacing every name and path in a study's settings by the contents that it stands for."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from forklab.data.readers.download import public_url
from forklab.data.sources.base import BaseSource
from forklab.data.sources.pinned import PinnedFilter, PinnedSource, pin_source
from forklab.errors import InputError, SettingError
from forklab.kinds import plugin_files
from forklab.nodes.data.fitting import FilterSpec
from forklab.nodes.node import Node, NodeSpec
from forklab.nodes.opened_files import content_digest, portable_name
from forklab.nodes.own_files import EMPTY, OwnFiles, listed_files, own_files
from forklab.planning.models import PinnedModel, pin_model
from forklab.planning.pins import DATASETS, MODELS, Pins
from forklab.store.keys import UNRESOLVED, digest_of
from forklab.store.store import Manifest, Store
from forklab.study.code import Code
from forklab.study.document import Place
from forklab.study.keying import Identity, Mark, identity_of, marked
from forklab.study.load import Study
from forklab.study.sources import SourceFilter, SourceSettings
from forklab.study.spec import ModelSpec, Spec
from forklab.text.model_files import ADAPTER_CONFIG, refuse_cycle
from forklab.user_code import module_file

S = TypeVar("S", bound=Spec)


class Resolver:
    """Looks each thing up once, however many arms use it."""

    def __init__(self, study: Study, store: Store, fetch: bool) -> None:
        self._study, self._store, self._fetch = study, store, fetch
        self._models: dict[tuple[str, str | None], PinnedModel] = {}
        self._sources: dict[tuple[str, str], PinnedSource] = {}
        self._own: dict[int, tuple[Spec, OwnFiles]] = {}
        self._files: dict[int, dict[str, str]] = {}
        self._digests: dict[Path, str] = {}
        self.unresolved: dict[str, None] = {}
        self.pins = Pins(study, store)
        self.filters: dict[str, Node] = {}  # The nodes that fit filters, by key.

    @contextmanager
    def blaming(self, *place: str) -> Iterator[None]:
        """Points an input error to the part of the study that it comes from."""
        try:
            yield
        except InputError as error:
            inner = (error.key,) if isinstance(error, SettingError) else ()
            raise self.error((*place, *inner), str(error)) from None

    def error(self, place: Place, problem: str) -> InputError:
        return self._study.document.error(place, problem)

    def model(
        self,
        name: str,
        revision: str | None,
        sized: bool = False,
        adapters: tuple[str, ...] = (),
        checkpoint: bool = False,
    ) -> PinnedModel:
        """A plan does not need to reach a model whose size the study states. `adapters` rest on the model."""
        if (name, revision) not in self._models:
            where, commit = (self._study.folder, self._store), self.pins.get(MODELS, name, revision)
            with _naming_pin(commit):
                needed = self._fetch or not (sized or checkpoint)
                pinned = pin_model(name, revision, *where, needed, commit, checkpoint)
            self.pins.add(MODELS, name, revision, pinned.revision)
            if pinned.id.startswith(UNRESOLVED):
                self.unresolved["the checkpoints" if checkpoint else f"the model '{name}'"] = None
            if pinned.base:
                refuse_cycle(pinned.location, adapters)
                try:
                    pinned = pinned.on(self.model(*pinned.base, sized, (*adapters, pinned.location)))
                except InputError as error:
                    raise InputError(
                        f"'{name}' is an adapter, whose {ADAPTER_CONFIG} names its base: {error}"
                    ) from None
            self._models[name, revision] = pinned
        return self._models[name, revision]

    def source(self, name: str, source: SourceSettings) -> PinnedSource:
        assert isinstance(source, BaseSource)  # `kinds.SOURCES` loads only its subclasses.
        memo = name, source.model_dump_json()
        if memo not in self._sources:
            with self.blaming("data", name):
                pinned = self._pin_source(name, source.model_copy(update={"filter": None}))
            if pinned.id.startswith(UNRESOLVED):
                self.unresolved[f"the data '{name}'"] = None
            self._sources[memo] = self._filtered(pinned, source.filter) if source.filter else pinned
        return self._sources[memo]

    def _pin_source(self, name: str, source: BaseSource) -> PinnedSource:
        dataset = source.on_hub()
        if commit := self.pins.get(DATASETS, *dataset) if dataset else None:
            source = source.model_copy(update={"revision": commit})
        with _naming_pin(commit):
            pinned = pin_source(name, source, self._study.folder, self._store, self._fetch)
        if dataset and (resolved := pinned.settings.on_hub()):
            self.pins.add(DATASETS, *dataset, resolved[1])
        return pinned

    def _filtered(self, source: PinnedSource, settings: SourceFilter) -> PinnedSource:
        if settings.labelled:
            labelled = self.source(settings.labelled, self._study.file.data[settings.labelled])
            identity: dict[str, Any] = {"max_leak": settings.max_leak, "preset": settings.preset}
            identity["labelled"] = labelled.id
            spec = FilterSpec(labelled, settings.max_leak, settings.preset)
            if settings.embeddings:
                with self.blaming("data", source.name, "filter", "embeddings"):
                    model = self.model(settings.embeddings.model, settings.embeddings.revision)
                identity["embeddings"] = model.id
                spec = replace(spec, embeddings=model.location, embeddings_revision=model.revision)
            node = self.node(f"filter from {labelled.name}", identity, spec)
            id = self.filters.setdefault(node.key, node).key
            pinned = PinnedFilter(str(self._store.path(id) / "filter"), settings.let_through, key=id)
        else:
            from forklab.curate.filter import MANIFEST, filter_digest

            path = (self._study.folder / Path(settings.path or "").expanduser()).absolute()
            with self.blaming("data", source.name, "filter"):
                id = filter_digest(path) if self._fetch or path.exists() else UNRESOLVED
            if id == UNRESOLVED:
                self.unresolved[f"the filter '{settings.path}' (run `forklab curate fit`)"] = None
            else:
                self._digest(path / MANIFEST)  # The manifest holds the digests of the filter's other files.
            pinned = PinnedFilter(str(path), settings.let_through, digest=id)
        prefix = f"{UNRESOLVED} " if id == UNRESOLVED or source.id.startswith(UNRESOLVED) else ""
        if settings.at_random:
            pinned, id = replace(pinned, at_random=True), f"{id} at random"
        return replace(source, id=prefix + digest_of([source.id, id, settings.let_through]), filter=pinned)

    @property
    def hashes(self) -> dict[str, str]:
        models = {f"model {name}": pinned.id for (name, _), pinned in self._models.items()}
        data = {f"data {p.name}{' filtered' if p.filter else ''}": p.id for p in self._sources.values()}
        return models | data

    @property
    def files(self) -> dict[str, str]:
        data = {path: digest for source in self._sources.values() for path, digest in source.files.items()}
        models = {path: digest for model in self._models.values() for path, digest in model.files.items()}
        return data | models | {str(path): digest for path, digest in self._digests.items()}

    def stored(self, key: str) -> Manifest | None:
        return self._store.manifest(key)

    def node(
        self, label: str, identity: Identity, spec: NodeSpec, inputs: dict[str, str] | None = None
    ) -> Node:
        identity = {"kind": spec.kind, "version": spec.version, **identity}
        return Node(spec.kind, self._store.key_for(identity), label, identity, spec, inputs or {})

    def identity(self, spec: Spec, *without: Mark) -> Identity:
        """The spec's settings, with the contents of its files, code and models in place of their names."""
        own = self._own_files(spec)
        digests = [[name, own.outputs.get(path) or self._digest(path)] for path, name in own.unlisted.items()]
        # An empty file, as `__init__.py` often is, enters the key only once it holds something.
        unlisted = [entry for entry in digests if entry[1] != EMPTY]
        identity = identity_of(spec, *without, contents=partial(self._contents, own))
        edited = {
            portable_name(path, self._study.folder): self._digest(path)
            for path, first in own.opened.items()
            if self._digest(path) != first
        }
        identity |= {"edited files": edited} if edited else {}
        return identity | {"unlisted files": unlisted} if unlisted else identity

    def _contents(self, own: OwnFiles, spec: Spec, settings: Identity) -> Identity:
        contents: Identity = {}
        for name in marked(spec, Mark.FILES) & settings.keys():
            paths = listed_files(settings[name], self._study.folder)
            contents[name] = [own.outputs.get(p) or self._digest(p) for p in paths if not own.ignores(p)]
        for name in marked(spec, Mark.URL) & settings.keys():
            try:
                contents[name] = settings[name] and public_url(settings[name])
            except InputError:  # That error's advice is about sources.
                raise InputError(f"`{name}` must be an address such as http://localhost:8000/v1.") from None
        if pinned := self.loaded_model(spec):
            contents |= {"model": pinned.id, "revision": None}
        if isinstance(spec, Code):
            path = module_file(spec, self._study.folder)
            contents["function"] = [self._digest(path), spec.function.rpartition(":")[2]]
        return contents

    def loaded_model(self, spec: Spec) -> PinnedModel | None:
        return (
            self.model(spec.model, spec.revision)
            if isinstance(spec, ModelSpec) and spec.loads_model()
            else None
        )

    def with_models(self, spec: S) -> S:
        """The spec with each model that its parts name pinned, so that a worker in any folder finds it."""
        changes = {}
        for name, value in spec:
            if isinstance(value, Spec) and any(map(self.loaded_model, value.nested())):
                model = self.loaded_model(value)
                place = {"model": model.location, "revision": model.revision} if model else {}
                changes[name] = self.with_models(value).model_copy(update=place)
        return spec.model_copy(update=changes) if changes else spec

    def files_of(self, spec: Spec) -> dict[str, str]:
        """The digest of each of the user's files that the spec's key describes, by path."""
        if id(spec) not in self._files:
            own = self._own_files(spec)
            self._files[id(spec)] = {str(path): self._digest(path) for path in (*own.everything, *own.opened)}
            for part in spec.nested():
                self._files[id(spec)] |= plugin_files(type(part))
        return self._files[id(spec)]

    def _own_files(self, spec: Spec) -> OwnFiles:
        if id(spec) not in self._own:
            # The spec is kept too, so that its id is not given to another.
            self._own[id(spec)] = spec, own_files(spec, self._study.folder, self._store)
        return self._own[id(spec)][1]

    def _digest(self, path: Path) -> str:
        """A file is read once, so that an edit during planning cannot give nodes different versions of it."""
        if path not in self._digests:
            self._digests[path] = content_digest(path, self._store)
        return self._digests[path]


class NodeTable:
    """Nodes by key, in an order in which each node follows its inputs. Equal keys are one node."""

    def __init__(self, resolver: Resolver) -> None:
        self.resolver = resolver
        self.nodes: dict[str, Node] = {}

    def add(
        self, label: str, identity: dict[str, Any], spec: NodeSpec, inputs: dict[str, str] | None = None
    ) -> str:
        fits = [key for source in spec.sources_read() if (key := source.filter and source.filter.key)]
        for key in fits:
            self.nodes.setdefault(key, self.resolver.filters[key])
        node = self.resolver.node(
            label, identity, spec, (inputs or {}) | {f"filter:{key}": key for key in fits}
        )
        return self.nodes.setdefault(node.key, node).key


@contextmanager
def _naming_pin(commit: str | None) -> Iterator[None]:
    """Names the pinned commit in an error. The study's text does not, and a squashed history loses it."""
    try:
        yield
    except InputError as error:
        if not commit:
            raise
        raise InputError(
            f"{error} The study has pinned the commit {commit[:10]}; if that is gone, use --update-pins."
        ) from None
