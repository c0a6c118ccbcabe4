import pytest
from support.models import tiny_renderer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from forklab.text.render import Renderer, prepare_tokenizer

HTML = "Write <s>9</s>"


def test_text_that_spells_a_special_token_stays_text_unless_it_is_meant():
    renderer = tiny_renderer()
    tokenizer = renderer.tokenizer
    as_text = tokenizer.encode(HTML, add_special_tokens=False, split_special_tokens=True)
    as_tokens = tokenizer.encode(HTML, add_special_tokens=False)
    assert as_text != as_tokens
    assert renderer.documents(["a", HTML])[1][1:-1] == renderer.plain(HTML)[1:] == as_text
    assert renderer.with_special_tokens(True).plain(HTML)[1:] == as_tokens
    assert tokenizer.eos_token_id not in renderer.prompt([{"role": "user", "content": HTML}])


@pytest.mark.parametrize("special", [False, True])
def test_reasoning_tags_stay_tokens(special):
    tokenizer = tiny_renderer().tokenizer
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    tokens = Renderer(tokenizer).reply([{"role": "user", "content": HTML}], "<think>a</think>b").tokens
    assert set(tokenizer.convert_tokens_to_ids(["<think>", "</think>"])) <= set(tokens)


def test_sentencepiece_gains_no_space_beside_the_templates_tokens():
    vocabulary = {piece: id for id, piece in enumerate(["<s>", "</s>", *"▁<>/sab"])}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    prepare_tokenizer(tokenizer, "{% for m in messages %}<s>{{ m.content }}</s>{% endfor %}")
    tokens = Renderer(tokenizer).prompt([{"role": "user", "content": "a</s>b"}])
    assert tokenizer.convert_ids_to_tokens(tokens) == ["<s>", *"a</s>b", "</s>"]
