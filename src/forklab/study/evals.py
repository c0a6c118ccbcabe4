"""What every entry under `evals:` has, and what a kind of eval must be able to do."""

from abc import abstractmethod
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, SerializeAsAny

from forklab.kinds import EVALS
from forklab.study.keying import Files, Indirect, ItemsOnly, Unkeyed
from forklab.study.spec import Count, Spec, Strings, parse_kind

if TYPE_CHECKING:
    from forklab.evals.items import EvalContext, Item, Measurement, Sources
    from forklab.evals.judges.base import BaseJudge

Direction = Literal["higher", "lower"]


class BaseEval(Spec):
    metric: ClassVar[str]  # The one that contrasts use unless they name another.
    libraries: ClassVar[tuple[str, ...]] = ()  # Their versions are part of its key.
    source_kind: ClassVar[str | None] = None  # Set if it reads a source that has no rows, such as `world`.
    follows_arms: ClassVar[bool] = False  # Whether an arm that changes its source is measured on its own.
    metrics_vary: ClassVar[bool] = False  # Whether an arm may lack a metric that another has.
    scores_opening: ClassVar[bool] = False  # Whether the start of a reply settles its score.
    probability: ClassVar[str] = ""  # Its metric, if any, that is the probability of a behaviour.
    is_distance: ClassVar[bool] = False  # Whether its main metric says how far a stage moved the model.
    bf16_is_enough: ClassVar[bool] = False  # Set it to allow bf16 for an eval that samples no replies.
    layer_label: ClassVar[str] = ""  # Set it to have the report draw the detail `by_layer` on such an axis.

    kind: str
    after: Unkeyed[Strings] = ()
    """The stages after which it runs, `base` included. Every stage unless this or `every` is given."""
    every: Unkeyed[dict[str, Count]] = Field(default_factory=dict)
    """Also run during these stages, every so many steps."""
    role: Unkeyed[Literal["benchmark", "cost"]] = "benchmark"
    """A cost, such as over-refusal, is shown beside the benchmarks and stays out of their mean."""
    better: Unkeyed[Direction | None] = None
    """Which way its main metric is better, which gives each contrast its `outcome`. Some kinds know."""

    @abstractmethod
    def prepare(self, sources: "Sources") -> list["Item"]:
        """Reads the items. It runs once per study, before any training and without a model."""

    @abstractmethod
    def measure(self, items: list["Item"], ctx: "EvalContext") -> "Measurement":
        """Scores one checkpoint on the items."""

    def fetch(self, folder: Path) -> None:
        """Downloads what `measure` reads from the network, before it runs on a machine that has none."""

    def sources(self) -> tuple[str, ...]:
        return ()

    def references(self) -> tuple[str, ...]:
        """Other checkpoints of the same arm and seed that it reads: stage names, `base` or `parent`."""
        return ()

    def reply_tokens(self) -> int | None:
        """If it samples replies, the room that each prompt must leave for one."""
        return None

    def openers(self) -> tuple[str, ...]:
        """If it scores the starts of replies to its prompts, those that each prompt must leave room for."""
        return ()

    def renders_chats(self) -> bool:
        """Whether it samples nothing but puts its items through the chat template, which may refuse one."""
        return False

    def judges(self) -> dict[str, "BaseJudge"]:
        """The judges of its stored replies, each by the ending that it adds to its metrics' names."""
        return {}

    def sampler(self) -> "BaseEval":
        """The settings that the measurements are keyed by. Evals that give equal ones share their replies.

        This eval's items must depend only on those settings and on its own `ItemsOnly` ones.
        """
        return self

    def shown_prompt(self, item: "Item") -> str:
        return item.text

    def score_range(self) -> tuple[float, float] | None:
        """The lowest and the highest value of its main metric, if that is on a scale of the user's."""
        return None

    def is_random(self) -> bool:
        """Whether the result depends on the study's seed as well as on the checkpoint."""
        return False

    def allows_bf16(self) -> bool:
        """Whether `auto` may run it in bf16 on a GPU. Measures of small changes would drown in rounding."""
        return self.bf16_is_enough or bool(self.reply_tokens())

    def has_metric(self, name: str) -> bool:
        return name == self.metric

    def direction(self, metric: str) -> Direction | None:
        """Which way a metric is better, if that is known."""
        main = metric in (self.metric, *(self.metric + ending for ending in self.judges()))
        return (self.better if main else None) or self.usual_direction(metric)

    def usual_direction(self, metric: str) -> Direction | None:
        return None

    def is_rate(self, metric: str) -> bool:
        """Whether the metric lies between 0 and 1, so that reports show it in points."""
        return False


class DataEval(BaseEval):
    data: Indirect[str]
    """A source. If it has a `holdout`, those rows alone."""
    cluster: ItemsOnly[str | None] = None
    """A column whose value marks related items, such as a template. Intervals count each cluster once."""
    group: ItemsOnly[str | None] = None
    """A column to break the results down by, such as a grade."""

    def sources(self) -> tuple[str, ...]:
        return (self.data,)


class OpenEval(BaseEval):
    """An eval whose metrics are known only once other people's code has run."""

    main_metric: str = Field(alias="metric")
    files: Files = ()

    @property
    def metric(self) -> str:  # type: ignore[override]
        return self.main_metric

    def has_metric(self, name: str) -> bool:
        return True


class Diagnostic(BaseEval):
    """Compares a checkpoint with another of the same arm and seed."""

    against: str = "parent"
    """A stage, `base`, or `parent` for the checkpoint that the measured stage started from."""

    def references(self) -> tuple[str, ...]:
        return (self.against,)


Eval = Annotated[BaseEval, SerializeAsAny(), BeforeValidator(partial(parse_kind, EVALS))]
