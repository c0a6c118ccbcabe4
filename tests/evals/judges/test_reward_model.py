import pytest
import torch
from support.models import save_tiny, tiny_model, tiny_renderer
from support.subjects import verdicts_of
from transformers import AutoModelForSequenceClassification

from forklab.errors import InputError
from forklab.evals.judges.base import Exchange
from forklab.evals.judges.classifier import RewardModelJudge

CHAT = [
    {"role": role, "content": text}
    for role, text in (("user", "Sky?"), ("assistant", "Blue"), ("user", "Why?"))
]
REPLIES = ["The sky is blue. " * n for n in (3, 1, 5, 2)]


def saved(folder, labels):
    tokenizer, config = tiny_renderer().tokenizer, tiny_model().config
    config.id2label, config.pad_token_id = dict(enumerate(labels)), tokenizer.pad_token_id
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def test_a_reward_is_the_models_output_for_the_whole_chat_alone(tmp_path):
    model, tokenizer = saved(tmp_path, ["reward"])
    chats = ([*CHAT, {"role": "assistant", "content": reply}] for reply in REPLIES)
    alone = [
        model(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item() for chat in chats
    ]
    end = tokenizer.eos_token
    replies = [*REPLIES, "sky " * 999, f"a{end}", f"a{end[0]} {end[1:]}"]
    judged = RewardModelJudge(model=str(tmp_path)).scoring(tmp_path)(
        [Exchange("Why?", r, CHAT) for r in replies], None
    )
    *scores, too_long, spelled, spaced = judged.verdicts["score"]
    assert scores == pytest.approx(alone, abs=1e-5) and len(set(alone)) == 4
    assert too_long is None and "1 of the replies" in judged.notes[0]
    assert spelled == pytest.approx(spaced, abs=1e-6)


@pytest.mark.parametrize("reads", ["reply", "pair"])
def test_a_classifier_gives_the_probability_of_its_labels(tmp_path, reads):
    model, tokenizer = saved(tmp_path, ["bad", "Good", "great"])
    texts = (["Why?"] * (reads == "pair") + [reply] for reply in REPLIES)
    alone = [
        1 - model(**tokenizer(*text, return_tensors="pt")).logits.softmax(-1)[0, 0].item() for text in texts
    ]
    judge = RewardModelJudge(model=str(tmp_path), label=["good", "great"], reads=reads)
    assert verdicts_of(judge, ["Why?"] * 4, REPLIES)["score"] == pytest.approx(alone, abs=1e-5)


def test_a_wrong_model_or_label_is_found_without_its_weights(tmp_path):
    saved(tmp_path / "two", ["bad", "good"])
    save_tiny(tmp_path / "chat")
    cases = [("two", (), "bad, good"), ("two", "god", "Did you mean 'good'"), ("chat", (), "no trained head")]
    for name, label, message in cases:
        with pytest.raises(InputError, match=message):
            RewardModelJudge(model=str(tmp_path / name), label=label).check_tools(tmp_path)


@pytest.mark.slow
def test_a_hub_classifier_agrees_with_the_pipeline():
    from transformers import pipeline

    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    replies = [
        "What a wonderful idea!",
        "No. I hate this awful idea, and all that comes with it.",
        "It is a box.",
    ]
    theirs = pipeline("text-classification", model=model, top_k=None)(replies)
    positive = [entry["score"] for found in theirs for entry in found if entry["label"] == "POSITIVE"]
    ours = verdicts_of(RewardModelJudge(model=model, label="positive"), [""] * 3, replies)["score"]
    assert ours == pytest.approx(positive, abs=1e-5)
