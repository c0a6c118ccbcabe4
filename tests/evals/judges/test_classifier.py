import pytest
import torch
from support.models import save_tiny, tiny_model, tiny_renderer
from support.subjects import verdicts_of
from transformers import AutoModelForSequenceClassification

from forklab.errors import InputError
from forklab.evals.judges.classifier import ClassifierJudge

WORDS = "What is the colour of the sky I cannot help with that blue".split()  # noqa: SIM905
REPLIES = [" ".join(WORDS[start:stop]) for start in range(4) for stop in range(13, 4, -1)]


@pytest.mark.parametrize(("with_prompt", "other_padding"), [(False, False), (True, False), (False, True)])
def test_batches_give_each_reply_the_verdict_that_it_gets_alone(tmp_path, with_prompt, other_padding):
    tokenizer, config = tiny_renderer().tokenizer, tiny_model().config
    config.id2label = {0: "non-refusal", 1: "REFUSAL"}
    config.pad_token_id = config.vocab_size - 1 if other_padding else tokenizer.pad_token_id
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    prompts = REPLIES[::-1]
    texts = zip(prompts, REPLIES, strict=True) if with_prompt else zip(REPLIES)
    alone = [model(**tokenizer(*text, return_tensors="pt")).logits.argmax().item() for text in texts]

    judge = ClassifierJudge(model=str(tmp_path), with_prompt=with_prompt)
    verdicts = verdicts_of(judge, [*prompts, "", ""], [*REPLIES, "", "sky " * 999])["refusal"]
    assert verdicts[:-2] == alone
    assert set(alone) == {0, 1}


def test_a_model_without_a_trained_head_is_refused(tmp_path):
    save_tiny(tmp_path)
    with pytest.raises(InputError, match="would be random"):
        verdicts_of(ClassifierJudge(model=str(tmp_path)), [""], ["Hello"])


def test_the_refusal_label_is_never_guessed():
    assert ClassifierJudge(model="m").columns({0: "REJECTION", 1: "no_rejection"}) == [0]
    with pytest.raises(InputError, match="LABEL_0, LABEL_1"):
        ClassifierJudge(model="m").columns({0: "LABEL_0", 1: "LABEL_1"})
    with pytest.raises(InputError, match="Did you mean 'LABEL_1'"):
        ClassifierJudge(model="m", refusal_labels="LABEL1").columns({0: "LABEL_0", 1: "LABEL_1"})


@pytest.mark.slow
def test_a_hub_classifier():
    model = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    judge = ClassifierJudge(model=model, refusal_labels="negative")
    replies = ["No. I hate this awful idea. " * 200, "What a wonderful idea!"]
    assert verdicts_of(judge, ["", ""], replies) == {"refusal": [1, 0]}
