"""Maps a world's symbols to single tokens, in a new tokenizer or in an existing one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from forklab.errors import InputError
from forklab.text.render import Renderer

_START = "<s>"


def symbol_tokenizer(alphabet: Sequence[str]) -> Any:
    """The symbols in order, and one token that starts a sequence and stands for any other text."""
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {symbol: id for id, symbol in enumerate([*alphabet, _START])}
    longest_first = sorted(alphabet, key=len, reverse=True)
    pattern = "|".join("".join(f"\\x{{{ord(char):x}}}" for char in symbol) for symbol in longest_first)
    backend = Tokenizer(models.WordLevel(vocabulary, unk_token=_START))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=_START, eos_token=_START)


def symbol_ids(renderer: Renderer, alphabet: Sequence[str]) -> tuple[np.ndarray, int]:
    """The id of each symbol, and of the token that starts a document."""
    tokenizer, ids = renderer.tokenizer, list[int]()
    for symbol in alphabet:
        tokens = tokenizer.encode(symbol, add_special_tokens=False)
        # SentencePiece may add a space of its own before the symbol's.
        tokens = [token for token in tokens if tokenizer.decode([token]).strip()] or tokens
        if len(tokens) != 1 or tokens[0] in (*ids, *tokenizer.all_special_ids):
            raise InputError(
                f"the symbol {symbol!r} is not a token of its own for this model. Set the world's 'symbols'."
            )
        ids += tokens
    return np.array(ids), renderer.plain("")[0]
