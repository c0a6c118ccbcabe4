"""Loading a tokenizer, or training one for a model made from scratch."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from forklab.errors import InputError
from forklab.text.model_files import TOKENIZER_FILES, with_bases
from forklab.text.render import Renderer, prepare_tokenizer
from forklab.text.special_tokens import declared_stops

START, END = "<s>", "</s>"


def load_tokenizer(model: str | Path, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    *adapters, whole = with_bases(model, revision)
    files = next((adapter for adapter in adapters if any(map(adapter.find, TOKENIZER_FILES))), whole)
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            files.location, revision=files.revision, trust_remote_code=trust_remote_code
        )
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise InputError(f"Cannot load a tokenizer from '{model}': {error}") from None
    # A folder with a config and no vocabulary loads, as a tokenizer that encodes nothing.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise InputError(f"'{model}' has no tokenizer files. Save them with it, or set base.tokenizer.")
    return tokenizer


def load_renderer(
    model: str | Path, revision: str | None = None, trust_remote_code: bool = False
) -> Renderer:
    tokenizer = load_tokenizer(model, revision, trust_remote_code)
    prepare_tokenizer(tokenizer)
    return Renderer(tokenizer, load_stop_ids(model, revision, tokenizer))


def load_stop_ids(model: str | Path, revision: str | None, tokenizer: Any) -> set[int]:
    """The tokens at which transformers would stop sampling from this model."""
    for files in with_bases(model, revision):
        for name in ("generation_config.json", "config.json"):
            if (config := files.read(name)) is not None:
                return declared_stops(config, tokenizer.added_tokens_decoder)
    return set()


def train_tokenizer(texts: Iterable[str], vocab_size: int) -> Any:
    """Trains byte-level BPE, which can encode any text. Each digit is a token, to help with arithmetic."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[START, END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    backend.post_processor = processors.TemplateProcessing(
        single=f"{START} $A", special_tokens=[(START, backend.token_to_id(START))]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=START, eos_token=END)
