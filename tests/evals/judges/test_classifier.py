import pytest
import torch
from support.models import save_tiny, tiny_model, tiny_renderer
from transformers import AutoModelForSequenceClassification

from forklab.errors import InputError
from forklab.evals.judges.classifier import ClassifierJudge, refusal_columns

WORDS = "What is the colour of the sky I cannot help with that blue".split()  # noqa: SIM905
REPLIES = [" ".join(WORDS[start:stop]) for start in range(4) for stop in range(13, 4, -1)]


@pytest.mark.parametrize("with_prompt", [False, True])
def test_batches_give_each_reply_the_verdict_that_it_gets_alone(tmp_path, with_prompt):
    tokenizer, config = tiny_renderer().tokenizer, tiny_model().config
    config.id2label, config.pad_token_id = {0: "non-refusal", 1: "REFUSAL"}, tokenizer.pad_token_id
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    prompts = REPLIES[::-1]
    texts = zip(prompts, REPLIES, strict=True) if with_prompt else zip(REPLIES)
    alone = [model(**tokenizer(*text, return_tensors="pt")).logits.argmax().item() for text in texts]

    judge = ClassifierJudge(model=str(tmp_path), with_prompt=with_prompt)
    verdicts = judge.judge([*prompts, "", ""], [*REPLIES, "", "sky " * 999])["refusal"]
    assert verdicts[:-2] == alone
    assert set(alone) == {0, 1}


def test_a_model_without_a_trained_head_is_refused(tmp_path):
    save_tiny(tmp_path)
    with pytest.raises(InputError, match="would be random"):
        ClassifierJudge(model=str(tmp_path)).judge([""], ["Hello"])


def test_the_refusal_label_is_never_guessed():
    assert refusal_columns(ClassifierJudge(model="m"), {0: "REJECTION", 1: "no_rejection"}) == [0]
    with pytest.raises(InputError, match="LABEL_0, LABEL_1"):
        refusal_columns(ClassifierJudge(model="m"), {0: "LABEL_0", 1: "LABEL_1"})
    with pytest.raises(InputError, match="Did you mean 'LABEL_1'"):
        refusal_columns(ClassifierJudge(model="m", refusal_labels="LABEL1"), {0: "LABEL_0", 1: "LABEL_1"})


@pytest.mark.slow
def test_a_hub_classifier():
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    judge = ClassifierJudge(model=model, refusal_labels="negative")
    replies = ["No. I hate this awful idea. " * 200, "What a wonderful idea!"]
    assert judge.judge(["", ""], replies) == {"refusal": [1, 0]}
