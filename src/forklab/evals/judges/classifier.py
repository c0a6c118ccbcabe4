"""Hugging Face sequence classifiers as judges: of refusal, of any label, and as reward models."""

import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from forklab.errors import InputError, suggest
from forklab.evals.generation import ScorerEval
from forklab.evals.judges.base import BaseJudge, Exchange, Judgement, LabelKind, Scoring, turn_text
from forklab.study.evals import Direction
from forklab.study.spec import ModelSpec, Strings
from forklab.tasks.reasoning import after_reasoning
from forklab.text.special_tokens import any_of
from forklab.text.tokenizer import load_tokenizer
from forklab.wording import code, some

_BATCH_SIZE = 16
_EMPTY_REPLY = " "  # Some tokenizers would turn an empty text into no tokens at all.


class ClassifierJudge(BaseJudge, ModelSpec):
    """A Hugging Face sequence classifier."""

    key_version: ClassVar[int] = 2

    kind: Literal["classifier"] = "classifier"
    refusal_labels: Strings = ()
    """The model's labels that mean a refusal. Unless given, any named like `refusal` or `rejection`."""
    with_prompt: bool = False
    """Give the model the prompt and the reply as a pair, instead of the reply alone."""

    def reads_prompt(self) -> bool:
        return self.with_prompt

    def scoring(self, folder: Path) -> Scoring:
        """A refusal is a reply whose refusal labels have over half of the probability. Long texts are cut."""
        classifier = _Classifier(self)
        columns = self.columns(classifier.config.id2label)

        def encode(exchange: Exchange) -> Any:
            texts = [exchange.prompt] if self.with_prompt else []
            texts.append(after_reasoning(exchange.reply).strip() or _EMPTY_REPLY)
            return classifier.tokenizer(*texts, truncation=True, max_length=classifier.context)

        def score(exchanges: Sequence[Exchange], cache: Path | None) -> Judgement:
            chances = classifier.scores(list(map(encode, exchanges)), columns)
            return Judgement({"refusal": [None if p is None else float(p > 0.5) for p in chances]})

        return score

    def columns(self, labels: Mapping[int, str]) -> list[int]:
        """The model's outputs that mean a refusal."""
        names = self.refusal_labels or [
            name for name in labels.values() if re.match("(?!no[nt]?[-_ ]?re).*(refus|reject)", name, re.I)
        ]
        columns = _columns_named(self, names, labels)
        if not columns or len(columns) == len(labels) > 1:
            raise InputError(
                f"Set `refusal_labels` to those labels of '{self.model}' that mean a refusal, and no others. "
                f"Its labels: {', '.join(labels.values())}."
            )
        return columns


class RewardModelJudge(BaseJudge, ModelSpec):
    """A Hugging Face reward model or classifier."""

    metrics: ClassVar[tuple[str, ...]] = ("score",)

    kind: Literal["reward_model"] = "reward_model"
    label: Strings = ()
    """The score is the probability of these labels. Without them it is the model's one raw output."""
    reads: Literal["auto", "reply", "pair", "chat"] = "auto"
    """`auto` is `reply` with a `label`. Without one it is `chat` if there is a chat template, else `pair`."""

    def reads_prompt(self) -> bool:
        return self.reads in ("pair", "chat") or (self.reads == "auto" and not self.label)

    def check_tools(self, folder: Path) -> None:
        from forklab.model.load import load_config

        try:
            config = load_config(self.model, self.revision)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the configuration of '{self.model}': {error}") from None
        if not all(name.endswith("ForSequenceClassification") for name in config.architectures or ()):
            raise InputError(
                f"'{self.model}' is a {config.architectures[0]}, which has no trained head for scores. "
                "Name a sequence classifier, or have a chat model judge with `kind: rubric`."
            )
        self._columns(config.id2label)
        self._layout(load_tokenizer(self.model, self.revision))

    def scoring(self, folder: Path) -> Scoring:
        classifier = _Classifier(self)
        columns, layout = self._columns(classifier.config.id2label), self._layout(classifier.tokenizer)

        def score(exchanges: Sequence[Exchange], cache: Path | None) -> Judgement:
            # Nothing is cut, since a reward model reads its score from the end of the reply.
            encoded = [_encode(classifier.tokenizer, exchange, layout) for exchange in exchanges]
            limit = classifier.context
            long = sum(len(inputs["input_ids"]) > limit for inputs in encoded)
            note = f"No score for {long:,} of the replies, which do not fit the model's {limit:,} tokens."
            return Judgement({"score": classifier.scores(encoded, columns)}, (note,) if long else ())

        return score

    def label_kind(self) -> LabelKind:
        return "probability" if self.label else "number"

    def _columns(self, labels: Mapping[int, str]) -> list[int]:
        columns, names = _columns_named(self, self.label, labels), ", ".join(labels.values())
        if len(labels) > 1 and len(columns) in (0, len(labels)):
            raise InputError(f"Set `label` to some of the labels of '{self.model}': {names}.")
        return columns

    def _layout(self, tokenizer: Any) -> str:
        if self.reads == "chat" and not tokenizer.chat_template:
            raise InputError(f"'{self.model}' has no chat template. Set `reads` to `pair` or `reply`.")
        if self.reads != "auto":
            return self.reads
        return "reply" if self.label else "chat" if tokenizer.chat_template else "pair"


class RewardModelEval(ScorerEval, RewardModelJudge):
    """The mean score that a reward model or a classifier gives the replies."""

    kind: Literal["reward_model"]
    # Declared again, since the `label` that other evals have for the report would hide the judge's.
    label: Strings = ()  # type: ignore[assignment]
    """The score is the probability of these labels. Without them it is the model's one raw output."""

    def definition(self, metric: str) -> str:
        score = f"probability of {some(map(code, self.label))}" if self.label else "score"
        return f"the mean {score} that {code(self.model)} gives replies to {code(self.data)}"

    def is_rate(self, metric: str) -> bool:
        return bool(self.label)

    def usual_direction(self, metric: str) -> Direction | None:
        return None if self.label else "higher"


class _Classifier:
    def __init__(self, judge: ModelSpec) -> None:
        self.model, self.tokenizer = _load(judge), load_tokenizer(judge.model, judge.revision)
        self.config = self.model.config
        # RoBERTa's positions start at 2, and some tokenizers state no limit.
        positions = getattr(self.config, "max_position_embeddings", 514) - 2
        self.context = int(min(self.tokenizer.model_max_length, positions))

    def scores(self, encoded: Sequence[Any], columns: list[int]) -> list[float | None]:
        """Each text's probability of the labels in `columns` or, without any, the model's raw output.

        A text that does not fit the context has no score.
        """
        import torch

        from forklab.model.device import fit_batch

        # A decoder finds a text's last token by the padding that its configuration names.
        tokenizer = self.tokenizer
        can_pad = tokenizer.pad_token is not None and tokenizer.pad_token_id == self.config.pad_token_id
        size, lengths = fit_batch(_BATCH_SIZE) if can_pad else 1, [len(e["input_ids"]) for e in encoded]
        order = sorted((at for at, n in enumerate(lengths) if n <= self.context), key=lengths.__getitem__)
        scores: list[float | None] = [None] * len(encoded)
        for start in range(0, len(order), size):
            batch = order[start : start + size]
            inputs = tokenizer.pad(
                [encoded[at] for at in batch], padding=can_pad, padding_side="right", return_tensors="pt"
            )
            with torch.inference_mode():
                logits = self.model(**inputs.to(self.model.device)).logits
            values = self._probability(logits, columns) if columns else logits[:, 0]
            for at, value in zip(batch, values.tolist(), strict=True):
                scores[at] = value if math.isfinite(value) else None
        return scores

    def _probability(self, logits: Any, columns: list[int]) -> Any:
        """The labels' total probability or, if labels do not exclude each other, the highest among them."""
        if self.config.num_labels == 1 or self.config.problem_type == "multi_label_classification":
            return logits[:, columns].sigmoid().amax(-1)
        return logits.softmax(-1)[:, columns].sum(-1)


def _columns_named(judge: ModelSpec, names: Sequence[str], labels: Mapping[int, str]) -> list[int]:
    known = {name.casefold(): column for column, name in labels.items()}
    for name in names:
        if name.casefold() not in known:
            raise InputError(f"'{judge.model}' has no label '{name}'. {suggest(name, labels.values())}")
    return sorted({known[name.casefold()] for name in names})


def _encode(tokenizer: Any, exchange: Exchange, layout: str) -> Any:
    if layout != "chat":
        texts = [exchange.whole_prompt()] if layout == "pair" else []
        return tokenizer(*texts, exchange.reply or _EMPTY_REPLY, split_special_tokens=True, verbose=False)
    from jinja2 import TemplateError

    added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.special)
    special = any_of({*added, *tokenizer.all_special_tokens})
    # A reply that spells a special token could otherwise write further turns for the model to score.
    chat = [
        {"role": turn["role"], "content": special.sub(lambda m: f"{m[0][0]} {m[0][1:]}", turn_text(turn))}
        for turn in (*exchange.turns(), {"role": "assistant", "content": exchange.reply})
    ]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    except TemplateError as error:
        raise InputError(f"{exchange.row.origin}: the reward model's template refuses it: {error}") from None
    return tokenizer(text, add_special_tokens=False, split_special_tokens=False, verbose=False)


def _load(judge: ModelSpec) -> Any:
    from forklab.model.device import choose_compute
    from forklab.model.load import load_model

    model = load_model(judge.model, judge.revision, classifier=True, dequantise=False)
    return model.to(choose_compute().device).eval()
