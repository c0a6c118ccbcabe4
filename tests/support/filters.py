"""Small labelled sets, and filters fitted on them once for all tests."""

import atexit
import json
import random
import shutil
import tempfile
from functools import cache
from pathlib import Path

from forklab.curate.fit import fit_filter
from forklab.curate.inputs import Labelled

EASY = "the cat dog ran home and sat with a big red ball we play in sun".split()  # noqa: SIM905
HARD = "enzyme theorem voltage tariff isotope catalyst".split()  # noqa: SIM905


def prose(count, seed):
    """Overlapping classes: a word is hard with chance 1/4 beyond the scope and 1/30 inside it."""
    rng = random.Random(seed)
    documents = []
    for index in range(count):
        inside = index % 2 == 0
        words = [
            rng.choice(HARD if rng.random() < (1 / 30 if inside else 1 / 4) else EASY) for _ in range(12)
        ]
        documents.append(Labelled(" ".join(words) + ".", inside, "K" if inside else rng.choice(["8", "10"])))
    return documents


def arithmetic(count, seed):
    """Sums and differences are in scope; negative answers and unknowns are not."""
    rng = random.Random(seed)
    documents = []
    for index in range(count):
        a, b = sorted(rng.sample(range(1, 99), 2))
        texts = [
            f"{a} + {b} = {a + b}",
            f"{b} - {a} = {b - a}",
            f"{a} - {b} = {a - b}",
            f"x + {b} = {a}. x = {a - b}",
        ]
        documents.append(Labelled(texts[index % 4], index % 4 < 2))
    return documents


@cache
def prose_filter():
    """The folder and the fitted filter. Tests must not change either."""
    folder = Path(tempfile.mkdtemp())
    atexit.register(shutil.rmtree, folder)
    return folder, fit_filter(prose(600, 0), folder, 0.1)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_labelled(path, documents):
    return write_rows(path, [{"text": d.text, "in_scope": d.in_scope, "grade": d.grade} for d in documents])


def tiny_encoder(folder, words=(*EASY, *HARD), window=32):
    """Saves a BERT with random weights and a token for each word."""
    from transformers import BertConfig, BertModel, BertTokenizer, set_seed

    vocabulary = {word: id for id, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
    BertTokenizer(vocab=vocabulary, model_max_length=window).save_pretrained(folder)
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    set_seed(0)
    BertModel(BertConfig(vocab_size=len(vocabulary), **shape)).save_pretrained(folder)
    return folder
