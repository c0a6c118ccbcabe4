"""The entries under `evals:`. The module `forklab.evals.KIND` measures each kind."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from forklab.study.judges import DEFAULT_JUDGE, Judge
from forklab.study.spec import Count, NonNegative, Spec, Strings, as_list


class BaseEval(Spec):
    metric: ClassVar[str]  # the one that contrasts use unless they name another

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


AnyEval = RefusalEval | LossEval
Eval = Annotated[AnyEval, Field(discriminator="kind")]
