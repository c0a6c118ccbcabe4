"""The nodes that a study starts from: its tokenizer and its base model."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypedDict

from forklab.data.layouts.views import as_document, view_rows
from forklab.data.sources.pinned import PinnedSource
from forklab.errors import InputError
from forklab.nodes.data.filtering import filtered_text
from forklab.nodes.data.reader import open_rows, reading
from forklab.nodes.node import NodeSpec, Workspace
from forklab.randomness import derive_seed
from forklab.study.base import Base, NewTokenizer
from forklab.text.render import Renderer, prepare_tokenizer
from forklab.text.symbols import symbol_tokenizer
from forklab.text.tokenizer import load_renderer, load_stop_ids, load_tokenizer, train_tokenizer


class TokenizerResult(TypedDict):
    vocab_size: int


@dataclass(frozen=True)
class TokenizerSpec(NodeSpec):
    """A tokenizer that is trained on `sources`, made of an `alphabet`, or loaded from a `location`."""

    kind, prepares, on_demand = "tokenizer", True, True

    base: Base
    new: NewTokenizer | None = None
    sources: tuple[PinnedSource, ...] = ()
    alphabet: tuple[str, ...] = ()
    location: str = ""
    revision: str | None = None

    def sources_read(self) -> Sequence[PinnedSource]:
        return self.sources

    def compute(self, space: Workspace) -> TokenizerResult:
        if self.new:
            # The texts are read first, because an error inside the trainer's loop would lose its message.
            texts: list[str] = []
            for source in self.sources:
                with reading(source, space.store):
                    # Where bad rows are skipped, a prompt with no reply is one, as it is for pretraining.
                    view = as_document if source.settings.skip_bad_rows else filtered_text
                    rows = view_rows(
                        open_rows(source, "train", Counter()), view, source.settings.skip_bad_rows, Counter()
                    )
                    texts += (text for _, text in islice(rows, self.new.max_documents))
            tokenizer = train_tokenizer(texts, self.new.vocab_size)
        elif self.alphabet:
            tokenizer = symbol_tokenizer(self.alphabet)
        else:
            tokenizer = load_tokenizer(self.location, self.revision, self.base.trust_remote_code)
        prepare_tokenizer(tokenizer, self.base.chat_template)
        Renderer(tokenizer).tokenizer.save_pretrained(space.out)
        return {"vocab_size": len(tokenizer)}


class BaseModelResult(TypedDict):
    parameters: int


@dataclass(frozen=True)
class BaseModelSpec(NodeSpec):
    kind, prepares, on_demand = "base", True, True

    base: Base
    location: str = ""
    revision: str | None = None
    seed: int = 0

    def compute(self, space: Workspace) -> BaseModelResult:
        from forklab.model.load import init_model, load_model, save_model

        renderer = load_renderer(space.input("tokenizer"), trust_remote_code=self.base.trust_remote_code)
        if self.base.init:
            model = init_model(self.base.init, renderer.tokenizer, derive_seed("init", self.seed))
        else:
            model = load_model(self.location, self.revision, self.base.trust_remote_code)
            renderer = Renderer(
                renderer.tokenizer, load_stop_ids(self.location, self.revision, renderer.tokenizer)
            )
        if len(renderer.tokenizer) > (rows := model.get_input_embeddings().weight.shape[0]):
            raise InputError(
                f"base: the tokenizer has {len(renderer.tokenizer)} tokens and the model {rows}. "
                "Use the model's own tokenizer."
            )
        save_model(model, renderer, space.out)
        return {"parameters": model.num_parameters()}
