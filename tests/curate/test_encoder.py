from dataclasses import replace

import numpy as np
import pytest
from support.filters import EASY, HARD, prose
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import ModernBertConfig, ModernBertModel, PreTrainedTokenizerFast, set_seed

from forklab.curate import fit
from forklab.curate.audit import audit_filter
from forklab.curate.calibration import describe_bound
from forklab.curate.encoder import EncoderRecipe, fit_encoder, load_encoder
from forklab.curate.filter import load_filter
from forklab.curate.fit import fit_filter
from forklab.curate.inputs import distinct
from forklab.errors import InputError


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    words = ["[PAD]", "[UNK]", *EASY, *HARD]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(folder)
    ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    set_seed(0)
    config = ModernBertConfig(vocab_size=len(words), classifier_pooling="mean", **shape, **ids)
    ModernBertModel(config).save_pretrained(folder)
    return str(folder)


def test_the_encoder_learns_and_is_the_calibrated_stage(base, tmp_path):
    fitted = fit_filter(prose(400, 0), tmp_path, 0.1, encoder=EncoderRecipe(base, lr=1e-2, max_len=16))
    cascade, unseen = load_filter(tmp_path), prose(400, 1)
    texts = [document.text for document in unseen]
    assert list(cascade.thresholds)[-1] == "encoder"
    assert cascade.reasons(texts) == fitted.reasons(texts)
    assert cascade.summary["leak_bound"] <= 0.1
    _, held_out = fit._split(distinct(prose(400, 0))[0], 0.1, 0)
    leaked = cascade.reasons([document.text for document in held_out]).count(None)
    assert f"with 95% confidence ({leaked} of {len(held_out)} held-out" in describe_bound(cascade.summary)
    assert audit_filter(cascade, unseen).stages[-1].beyond_dropped.count > 0
    easy, hard, hard_at_the_end = cascade.encoder.score(
        ["cat dog", "enzyme tariff", "cat " * 32 + "enzyme tariff"]
    )
    assert easy < 0 < hard
    assert hard_at_the_end == pytest.approx(hard, abs=1e-4)


def test_the_held_out_documents_choose_only_the_encoders_threshold(base, tmp_path, monkeypatch):
    labels, recipe, filters = prose(120, 0), EncoderRecipe(base, epochs=1, max_len=16), []
    for seed in (1, 2):
        held_out = [replace(document, in_scope=False) for document in prose(40, seed)]
        monkeypatch.setattr(fit, "_split", lambda *_, held_out=held_out: (labels, held_out))
        filters.append(fit_filter(labels, tmp_path, 0.1, encoder=recipe))
    first, second = filters
    assert [stage for stage, value in first.thresholds.items() if second.thresholds[stage] != value] == [
        "encoder"
    ]
    texts = [document.text for document in prose(50, 3)]
    assert np.array_equal(first.scores(texts), second.scores(texts), equal_nan=True)


def test_lower_layers_stay_frozen(base):
    recipe = EncoderRecipe(base, epochs=1, top_layers=1)
    tuned = fit_encoder(["cat", "enzyme dog"], np.array([False, True]), recipe, 0, print).model.model
    before = load_encoder(base).model.model
    moved = [
        not a.mlp.Wo.weight.equal(b.mlp.Wo.weight) for a, b in zip(tuned.layers, before.layers, strict=True)
    ]
    assert moved == [False, True]


def test_a_folder_without_a_model_is_bad_input(tmp_path):
    with pytest.raises(InputError, match="Cannot load the encoder"):
        load_encoder(tmp_path)
