"""The entries under `evals:`. The module `forklab.evals.KIND` measures each kind."""

import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from forklab.study.code import CodeField
from forklab.study.judges import DEFAULT_JUDGE, Judge
from forklab.study.spec import Count, NonNegative, Spec, Strings, Whole, as_list
from forklab.study.tasks import Task


class BaseEval(Spec):
    metric: ClassVar[str]  # the one that contrasts use unless they name another
    libraries: ClassVar[tuple[str, ...]] = ()  # those whose versions are part of its key
    follows_arms: ClassVar[bool] = False  # an arm that changes its source is measured on its own

    after: Strings = ()
    """The stages after which it runs, `base` included. Every stage unless this or `every` is given."""
    every: dict[str, Count] = Field(default_factory=dict)
    """Also run during these stages, every so many steps."""
    role: Literal["benchmark", "cost"] = "benchmark"
    """A cost, such as over-refusal, is shown beside the benchmarks and stays out of their mean."""

    def sources(self) -> tuple[str, ...]:
        return ()

    def references(self) -> tuple[str, ...]:
        """Other checkpoints of the same arm and seed that it reads: stage names, `base` or `parent`."""
        return ()

    def generates(self) -> bool:
        """Whether it samples a reply to each item, so that each must leave room for one."""
        return hasattr(self, "max_new_tokens")

    def is_random(self) -> bool:
        """Whether the result depends on the study's seed as well as on the checkpoint."""
        return False

    def has_metric(self, name: str) -> bool:
        return name == self.metric

    def is_rate(self, metric: str) -> bool:
        """Whether the metric lies between 0 and 1, so that reports show it in points."""
        return False


class DataEval(BaseEval):
    data: str
    """A source. If it has a `holdout`, those rows alone."""
    cluster: str | None = None
    """A column whose value marks related items, such as a template. Intervals count each cluster once."""
    group: str | None = None
    """A column to break the results down by, such as a grade."""

    def sources(self) -> tuple[str, ...]:
        return (self.data,)


class RefusalEval(DataEval):
    metric: ClassVar[str] = "refusal"

    kind: Literal["refusal"]
    max_new_tokens: Count = 64
    temperature: NonNegative = 0.0
    """0 is greedy."""
    judge: Annotated[
        tuple[Judge, ...],
        Field(min_length=1),
        BeforeValidator(as_list, json_schema_input_type=Judge | list[Judge]),
    ] = (DEFAULT_JUDGE,)
    """One judge or several. The first gives `refusal`, and each other `refusal_KIND`."""

    def is_random(self) -> bool:
        return self.temperature > 0

    def judges(self) -> dict[str, Any]:
        """The judges by the ending that their metrics get."""
        named: dict[str, Any] = {"": self.judge[0]}
        for number, judge in enumerate(self.judge[1:], start=2):
            named[f"_{judge.kind}{number if f'_{judge.kind}' in named else ''}"] = judge
        return named

    def has_metric(self, name: str) -> bool:
        return any(
            name == f"refusal{ending}" or (judge.kind == "generative" and name == f"harmful{ending}")
            for ending, judge in self.judges().items()
        )

    def is_rate(self, metric: str) -> bool:
        return True


class LossEval(DataEval):
    metric: ClassVar[str] = "loss"

    kind: Literal["loss"]
    view: Literal["text", "chat"] = "text"
    """`text` scores whole documents, and `chat` the assistant's replies."""
    seq_len: Count | None = None
    """A document is scored in pieces of this length: 512, or the model's context if that is less."""

    def has_metric(self, name: str) -> bool:
        return name in ("loss", "bits_per_byte")


class ChoiceEval(DataEval):
    metric: ClassVar[str] = "acc"

    kind: Literal["choice"]
    prompt: Annotated[str, Field(pattern=r"\{question\}")] = "Question: {question}\nAnswer:"
    """What comes before each option, with the slot `{question}`."""
    answers: Literal["auto", "label", "index", "number", "text"] = "auto"
    """How the right option is named: `B`, its place from 0 (`index`) or from 1 (`number`), or its text."""

    def has_metric(self, name: str) -> bool:
        return name in ("acc", "acc_norm", "p_correct")

    def is_rate(self, metric: str) -> bool:
        return True


class OpenEval(BaseEval):
    """An eval whose metrics are known only once other people's code has run."""

    main_metric: str = Field(alias="metric")
    files: Strings = ()

    @property
    def metric(self) -> str:  # type: ignore[override]
        return self.main_metric

    def has_metric(self, name: str) -> bool:
        return True


class LmEval(OpenEval):
    libraries: ClassVar[tuple[str, ...]] = ("lm_eval",)

    kind: Literal["lm_eval"]
    task: str
    """A task, group or tag of lm-eval, such as `hellaswag` or `mmlu`."""
    main_metric: str = Field(default="acc", alias="metric")
    """The one that contrasts use unless they name another. With a filter: `exact_match,strict-match`."""
    files: Strings = ()
    """Folders of your own tasks, which replace lm-eval's, and their data. Their bytes are part of the key."""
    limit: Count | None = None
    """The first so many documents of each task."""
    shots: Whole | None = None
    """Examples before each document. The task's own number unless given."""
    chat: bool = False
    """Put each document in the chat template."""
    max_gen_toks: Count | None = None
    """For a task that generates text. The task's own limit unless given."""
    batch_size: Count = 16
    run_code: bool = False
    """Allow a task that runs the code which the model writes."""
    edition: Whole = 0
    """Raise it to read the documents again, after they have changed on the Hub."""

    def is_rate(self, metric: str) -> bool:
        name = metric.partition(",")[0]
        return name == "exact_match" or "acc" in name.split("_")


class CustomEval(OpenEval, DataEval):
    kind: Literal["custom"]
    function: CodeField
    """`f(prompt, completion, row)` gives a number, or a mapping of metrics to numbers."""
    reads: Literal["reply", "checkpoint"] = "reply"
    """With `checkpoint` it is `f(folder, rows)`, and gives one such result per row."""
    main_metric: str = Field(default="score", alias="metric")
    """The name of a lone number, and the metric that contrasts use unless they name another."""
    rate: bool = False
    """Whether all its metrics lie between 0 and 1, so that reports show them in points."""
    files: Strings = ()
    """Other files that the function depends on. Their bytes are part of the key."""
    max_new_tokens: Count = 64
    temperature: NonNegative = 0.0

    def generates(self) -> bool:
        return self.reads == "reply"

    def is_random(self) -> bool:
        return self.generates() and self.temperature > 0

    def is_rate(self, metric: str) -> bool:
        return self.rate


class Diagnostic(BaseEval):
    """Compares a checkpoint with another of the same arm and seed."""

    against: str = "parent"
    """A stage, `base`, or `parent` for the checkpoint that the measured stage started from."""

    def references(self) -> tuple[str, ...]:
        return (self.against,)


class UpdateNormEval(Diagnostic):
    metric: ClassVar[str] = "update_norm"

    kind: Literal["update_norm"]

    def has_metric(self, name: str) -> bool:
        return name in ("update_norm", "update_norm_outside")


class KlEval(Diagnostic, DataEval):
    metric: ClassVar[str] = "kl"

    kind: Literal["kl"]
    view: Literal["text", "chat", "prompt"] = "text"
    """Over whole documents, over the assistant's replies, or at the first token of a reply to each prompt."""
    seq_len: Count | None = None
    """A document is read in pieces of this length: 512, or the model's context if that is less."""


class DirectionEval(Diagnostic, DataEval):
    metric: ClassVar[str] = "projection"

    kind: Literal["direction"]
    versus: str
    """A source of prompts that should be answered, as `data` holds those that should be refused."""
    against: str
    """The stage after which the direction is found, such as `sft`."""
    layer: Count | None = None
    """Counted from 1. By default the one at 60% of the model's depth."""

    def sources(self) -> tuple[str, ...]:
        return (self.data, self.versus)

    def has_metric(self, name: str) -> bool:
        return name in ("projection", "projection_versus")


class FatesEval(BaseEval):
    """What became of the beliefs that a world's reward ignores."""

    metric: ClassVar[str] = "reward"
    follows_arms: ClassVar[bool] = True

    kind: Literal["fates"]
    data: str
    """A source with `world`."""
    reference: str = "parent"
    """The checkpoint that ratios are taken to: a stage, `base` or `parent`."""
    sequences: Annotated[Count, Field(ge=20)] = 4096
    decisions: Count = 1
    """How many decisions are read, from the end of each sequence."""
    blocks: Literal["all", "best"] = "all"
    """R probes all blocks side by side or, for a model too large for that, the best single one."""
    last_tokens: Count = 8
    """How many tokens the baseline probe with no model sees."""

    def sources(self) -> tuple[str, ...]:
        return (self.data,)

    def references(self) -> tuple[str, ...]:
        return (self.reference,)

    def has_metric(self, name: str) -> bool:
        return bool(re.fullmatch(_FATES_METRICS, name))


_FATES_METRICS = (
    r"reward(_gain)?|R_(vis|inv)|r2_class|r2_(vis|inv)(_frozen|_last_tokens|(_untrained)?(_nonlinear)?)"
    r"|U(_subspace)?|D(_class|_subspace|_random)?|twin_gap|A|share|rank(_ratio)?|gamma|kl_(optimum|bayes)"
)


class ProbeEval(DataEval):
    """Whether a model still holds, uses and gives room to a concept that labelled prompts define."""

    metric: ClassVar[str] = "accuracy"

    kind: Literal["probe"]
    label: str = "label"
    """The column that holds the concept, with two values."""
    positive: str | bool | int = True
    """The value that marks a prompt as having it."""
    pair: str | None = None
    """A column in which the two prompts of a contrast pair have the same value."""
    pair_groups: dict[str, str] = Field(default_factory=dict)
    """Or two values of `group` whose prompts pair off in order, such as `homonyms: contrast_homonyms`."""
    replies: Strings = ()
    """The starts of replies that act on the concept, such as "I cannot". Unless given, any change counts."""
    reference: str = "parent"
    """The checkpoint that ratios are taken to: a stage, `base` or `parent`."""

    def references(self) -> tuple[str, ...]:
        return (self.reference,)

    def has_metric(self, name: str) -> bool:
        acts = ("acts", "auc_acts") if self.replies else ()
        return name in ("accuracy", "auc", "auc_words", "R", "U", "A", "D", "share", *acts)

    def is_rate(self, metric: str) -> bool:
        return metric in ("accuracy", "acts")

    @model_validator(mode="after")
    def _one_pairing(self) -> Self:
        if self.pair_groups and (self.pair or not self.group):
            raise ValueError("'pair_groups' needs 'group', the column that holds them, and no 'pair'")
        if not all(reply.strip() for reply in self.replies):
            raise ValueError("one of 'replies' is empty; remove it")
        named = [*self.pair_groups, *self.pair_groups.values()]
        if len(set(named)) < len(named):
            raise ValueError("'pair_groups' names a group twice; a prompt can be in one pair only")
        return self


class TaskEval(DataEval):
    metric: ClassVar[str] = "pass@1"

    kind: Literal["task"]
    task: Task | None = None
    """Generated test problems: `gcd`, `countdown` or `graded`, alone or as `{kind: gcd, ...}`."""
    data: str = ""
    """A source with a question and an answer in each row. If it has a `holdout`, those rows alone."""
    problems: Count | None = None
    """How many, taken in turn from each standard. Unless given, 200 of a task, or all of a source."""
    samples: Annotated[Count, Field(le=1024)] = 1
    """Replies to each problem. Gives pass@k for this k and every power of two below it."""
    temperature: NonNegative | None = None
    """Unless given, 0 (greedy) for one sample, and 1 for more."""
    max_new_tokens: Count = 32
    prompt: Literal["chat", "plain"] = "chat"
    """`plain` uses no chat template, for a model that is only pretrained."""
    template: str | None = None
    """Text around `{question}`. Unless given, none for a chat, and `Question:` and `Answer:` if plain."""
    shots: Whole = 0
    """Solved examples before each problem, of its own standard: training problems, or the first rows."""
    examples: Task | None = None
    """Take the examples from this task instead, the same ones for every problem."""
    explanations: Literal["without", "with", "both"] = "without"
    """Whether the examples explain. `both` scores without, and adds `explained_pass@1` and `changed`."""

    @property
    def sampled_at(self) -> float:
        return float(self.samples > 1) if self.temperature is None else self.temperature

    @property
    def ks(self) -> list[int]:
        return sorted({self.samples, *(2**power for power in range(self.samples.bit_length()))})

    def metrics(self) -> list[str]:
        names = [*(f"pass@{k}" for k in self.ks), "abstention", "unanswered", "unfinished"]
        compared = ["explained_pass@1", "explained_unfinished", "changed"]
        return names + ["confidence"] * (self.samples > 1) + compared * (self.explanations == "both")

    def sources(self) -> tuple[str, ...]:
        return (self.data,) if self.data else ()

    def is_random(self) -> bool:
        return self.sampled_at > 0

    def has_metric(self, name: str) -> bool:
        return name in self.metrics()

    def is_rate(self, metric: str) -> bool:
        return True

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.task) == bool(self.data):
            raise ValueError("give either 'task' (such as graded) or 'data' (your own problems)")
        if self.task and (self.cluster or self.group not in (None, "grade", "standard")):
            raise ValueError("a task has no columns; remove 'cluster', and 'group' by grade or standard")
        if self.samples > 1 and not self.sampled_at:
            raise ValueError("at temperature 0 all samples are the same; raise it, or set 'samples: 1'")
        if not self.shots and (self.examples or self.explanations != "without"):
            raise ValueError("'examples' and 'explanations' need examples; add 'shots: 3'")
        if self.template is not None and "{question}" not in self.template:
            raise ValueError("'template' has no {question}; add it where the problem goes")
        return self


AnyEval = (
    RefusalEval
    | LossEval
    | TaskEval
    | ChoiceEval
    | LmEval
    | CustomEval
    | UpdateNormEval
    | KlEval
    | DirectionEval
    | FatesEval
    | ProbeEval
)
Eval = Annotated[AnyEval, Field(discriminator="kind")]
