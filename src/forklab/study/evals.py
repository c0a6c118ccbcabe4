"""What every entry under `evals:` has, and what checking a study and reporting on it ask of an eval.

`evals.base` adds how an eval measures.
"""

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field

from forklab.study.keying import Mark, Unkeyed, marked
from forklab.study.spec import Count, Label, Spec, Strings

Direction = Literal["higher", "lower"]


class EvalSettings(Spec):
    metric: ClassVar[str]  # The metric that contrasts use unless they name another.
    libraries: ClassVar[tuple[str, ...]] = ()  # Their versions are part of its key.
    source_kind: ClassVar[str | None] = None  # Set if it reads a source that has no rows, such as `world`.
    follows_arms: ClassVar[bool] = False  # Whether an arm that changes its source is measured on its own.
    metrics_vary: ClassVar[bool] = False  # Whether an arm may lack a metric that another has.
    scores_opening: ClassVar[bool] = False  # Whether the start of a reply settles its score.
    probability: ClassVar[str] = ""  # The metric, if any, that is the probability of a behaviour.
    is_distance: ClassVar[bool] = False  # Whether its main metric says how far a stage moved the model.
    per_token: ClassVar[tuple[str, ...]] = ()  # The metrics that depend on how text is split into tokens.
    per_byte: ClassVar[str] = ""  # The metric, if any, that is the main one when tokenizers differ.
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
    label: Unkeyed[Label] = ""
    """A few words that the report shows with its name."""

    def shown_label(self) -> str:
        """Empty for a kind, such as `probe`, whose own `label` setting means something else."""
        return self.label if "label" in marked(self, Mark.UNKEYED) else ""

    def sources(self) -> tuple[str, ...]:
        return ()

    def references(self) -> tuple[str, ...]:
        """Other checkpoints of the same arm and seed that it reads: stage names, `base` or `parent`."""
        return ()

    def judges(self) -> Mapping[str, Spec]:
        """The judges of its stored replies, each by the ending that it adds to its metrics' names."""
        return {}

    def score_range(self) -> tuple[float, float] | None:
        """The lowest and the highest value of its main metric, if that is on a scale of the user's."""
        return None

    def has_metric(self, name: str) -> bool:
        return name == self.metric

    def definition(self, metric: str) -> str:
        """What a metric is, for a reader who has not seen the study file: "the share of replies that..."."""
        return ""

    def direction(self, metric: str) -> Direction | None:
        """Which way a metric is better, if that is known."""
        main = metric in (self.metric, *(self.metric + ending for ending in self.judges()))
        return (self.better if main else None) or self.usual_direction(metric)

    def usual_direction(self, metric: str) -> Direction | None:
        return None

    def is_rate(self, metric: str) -> bool:
        """Whether the metric lies between 0 and 1, so that reports show it in points."""
        return False
