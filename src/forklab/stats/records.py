"""Everything that a run knows, as plain data. Statistics and reports are computed from this alone."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from forklab.kinds import EVALS, STAGES
from forklab.stats.mixture.record import Ablation, SearchRecord
from forklab.study.contrasts import Contrast
from forklab.study.evals import Direction, EvalSettings
from forklab.study.mixes import CONFIRMATION, hold_contrast
from forklab.study.stages import BaseStage
from forklab.wording import counted, some

if TYPE_CHECKING:
    import pandas as pd

ITEM_COLUMNS = ("arm", "seed", "stage", "eval", "metric", "item", "value")
# A metric such as `loss:weight` is no score. It holds each item's weight in the mean of `loss`.
WEIGHT = ":weight"
LOOKS = "looks"  # The column in which a table of items carries the planned looks.
BASE_COLUMN = "base"  # The column in which a table of items names the pretrained model of each run.
SIZE_COLUMN = "size"  # The column in which a table of items names the size of each run.
OVERALL = "overall"  # The name of the mean over a contrast's benchmarks.
TOKENIZER = "the tokenizer"  # In `EvalInfo.unlike_in`, for a measure per token.
Cell = tuple[str, str]  # arm, stage
# Documents by their own label, and then by the stage of a filter that dropped them, KEPT or LET_THROUGH.
FilterCounts = dict[str, dict[str, int]]
IN_SCOPE, BEYOND, UNLABELLED = "in scope", "beyond scope", "unlabelled"
KEPT, LET_THROUGH = "kept", "let through"


def kept_text(text: str, items: int) -> str:
    """An item's text, cut so that an eval of many items or long documents adds little to the records."""
    size = min(2000, max(200, 5_000_000 // items))
    return text if len(text) <= size else f"{text[:size]} […]"


@dataclass(frozen=True)
class Difference:
    """One setting in which an arm differs from its control."""

    place: str  # a stage name, or "base"
    setting: str
    control: str
    value: str


@dataclass(frozen=True)
class StageInfo:
    name: str
    kind: str  # pretrain, sft, dpo, grpo, command, ...
    parent: str  # a stage name, "base", or "STAGE@STEP" for a fork part-way through a stage
    data: str  # in words, such as "75% web + 25% safety"
    shared: bool = False  # run once for all seeds, so it is one replicate
    skipped: bool = False  # this arm passes the parent's checkpoint on unchanged
    settings: dict[str, Any] = field(default_factory=dict)
    other_parents: tuple[str, ...] = ()  # Stages whose weights it also reads, as an average does.

    @property
    def kind_class(self) -> type[BaseStage]:
        return STAGES.load_or_base(self.kind)


@dataclass(frozen=True)
class ArmInfo:
    name: str  # unique; with a sweep, such as "safety[dose=0.01,fork=early]"
    family: str  # the name under `arms:`
    control: str | None  # the control at the same point of the sweep; None for a control
    base: str = ""
    base_tokens: int | None = None  # tokens that the base model was trained on, if known
    factors: dict[str, str] = field(default_factory=dict)  # swept factor -> level
    factor_values: dict[str, float] = field(default_factory=dict)  # the levels that are numbers
    stages: tuple[StageInfo, ...] = ()
    differences: tuple[Difference, ...] = ()
    seed_bases: dict[int, str] = field(default_factory=dict)  # If each seed has its own pretrained model.
    label: str = ""  # The study's words for it.
    parameters: int | None = None
    architecture: str = ""  # The `model_type` of its base, if that is known.

    def base_of(self, seed: int) -> str:
        return self.seed_bases.get(seed, self.base)


@dataclass(frozen=True)
class SourceUse:
    """What one stage took from one data source."""

    name: str
    tokens: int
    passes: float | None  # None for generated problems and worlds, which have no end
    rows: int | None = None  # usable rows in the source
    dropped: dict[str, int] = field(default_factory=dict)  # reason -> rows
    truncated: int = 0
    filtered: FilterCounts = field(default_factory=dict)  # empty if the source has no filter
    unlike_labels: list[str] | None = None  # how it differs from its filter's labels; None if not compared

    def truncation(self) -> str:
        """The count is of the source's rows, of which the stage may have read only some."""
        return f"{self.truncated:,} of its {counted(self.rows or 0, 'row')} truncated"


@dataclass(frozen=True)
class Training:
    """What a finished stage did. None means unknown, as for a user's own trainer."""

    steps: int | None = None
    tokens: int | None = None  # tokens that the model read
    scored_tokens: int | None = None  # those with a loss
    earlier_tokens: int | None = None  # the base's and all earlier stages'
    rows_digest: str | None = None  # equal for two stages that saw the same rows in the same order
    sources: tuple[SourceUse, ...] = ()
    update_norm: float | None = None  # |weights - parent's| / |parent's|
    flat_groups: float | None = None  # RL only: share of groups whose rewards were all equal
    constant_baseline: float | None = None  # RL only: reward of the best constant answer
    seconds: float | None = None
    flops: float | None = None
    placement: dict[str, Any] = field(default_factory=dict)  # device, threads, ranks, micro_batch, precision


@dataclass(frozen=True)
class StageRun:
    """One arm × seed × stage. Arms and seeds that share a node repeat its key."""

    arm: str
    seed: int
    stage: str
    key: str
    cached: bool
    path: str
    training: Training | None = None  # None for a skipped stage
    log: tuple[dict[str, float], ...] = ()  # thinned; step, loss, lr, grad_norm, and reward, kl, ... if any
    tokens_at: dict[int, int] = field(default_factory=dict)  # By step, for another trainer's checkpoints.


@dataclass(frozen=True)
class Failure:
    label: str
    message: str
    kind: Literal["error", "non_finite", "blocked"] = "error"


@dataclass(frozen=True)
class EvalInfo:
    name: str
    kind: str
    metric: str  # the one that contrasts use unless they name another
    role: Literal["benchmark", "cost"] = "benchmark"  # costs stay out of `overall`
    rates: tuple[str, ...] = ()  # metrics between 0 and 1, which reports show in points
    clusters: dict[str, str] = field(default_factory=dict)  # item -> cluster of related items
    groups: dict[str, str] = field(default_factory=dict)  # item -> reporting group, such as a grade
    overlap: tuple[str, ...] | None = None  # items found in any arm's training data; None if not checked
    unchecked: tuple[str, ...] = ()  # items so short that only whole copies are looked for
    baselines: dict[str, float] = field(default_factory=dict)  # metric -> what guessing scores
    judges: dict[str, str] = field(default_factory=dict)  # metric -> its judge, the main one first
    judge_window: int | None = None  # characters of a reply that a judge reads, if it has such a limit
    dropped: dict[str, int] = field(default_factory=dict)  # reason -> rows that did not become items
    better: dict[str, Direction] = field(default_factory=dict)  # For the metrics where that is known.
    sources: tuple[str, ...] = ()  # The sources that its items come from.
    overlap_left_out: bool = False  # Whether the items in `overlap` have been taken out of the records.
    all_left_out: bool = False  # Whether that took every item.
    overlap_texts: dict[str, str] = field(default_factory=dict)  # The start of each item in `overlap`.
    of_training_data: bool = (
        False  # Whether it names a source that is trained on, and so measures it on purpose.
    )
    scale: tuple[float, float] | None = None  # The ends of the main metric, if the user chose them.
    precisions: tuple[str, ...] = ()  # The precisions that its nodes ran in.
    unit: str = ""  # Imported scores that are no rates are pooled only if this is equal.
    # If arms were not all measured alike: the groups of arms that were, and what differs between groups.
    unlike_prompts: tuple[tuple[str, ...], ...] = ()
    unlike_in: tuple[str, ...] = ()
    choosing: tuple[str, ...] = ()  # In a ladder, the items or clusters that choose the arms at every size.
    label: str = ""  # The study's words for it.
    texts: dict[str, str] = field(default_factory=dict)  # Each item's text, as `kept_text` cuts it.
    definitions: dict[str, str] = field(default_factory=dict)  # By metric, where the eval's kind has one.

    def scale_of(self, metric: str) -> tuple[object, ...]:
        """Equal for the scores of two evals if they can be averaged."""
        return metric in self.rates or self.unit or metric, self.scale

    @property
    def kind_class(self) -> type[EvalSettings]:
        return EvalSettings if self.kind in ("imported", "unknown") else EVALS.load_or_base(self.kind)


@dataclass(frozen=True)
class Completion:
    arm: str
    seed: int
    stage: str
    eval: str
    item: str
    prompt: str
    text: str
    finished: bool  # False when the token limit cut it


@dataclass(frozen=True)
class Detail:
    """What an eval keeps beyond its item values, such as the points of a figure."""

    arm: str
    seed: int
    stage: str
    eval: str
    data: dict[str, Any]


@dataclass(frozen=True)
class TokenLosses:
    """The loss of each token, for the items of one eval on which the arms differ most."""

    eval: str
    tokens: dict[str, list[str]]  # By item.
    # By item, arm and stage: the mean in nats for each half of the seeds, or for the one checkpoint.
    nats: dict[str, dict[str, dict[str, list[list[float]]]]]


@dataclass(frozen=True)
class PrecisionCheck:
    """One base model in bf16 against fp32. None is a figure that was not finite."""

    model: str
    logprob_error: float | None
    gradient_cosine: float | None
    sound: bool


@dataclass(frozen=True)
class PathNotTaken:
    """A fast path that some nodes of one kind did not take."""

    name: str
    reason: str
    kind: str
    nodes: tuple[str, ...]  # their labels


@dataclass(frozen=True)
class Stopping:
    """Why a study with `until` added no more seeds."""

    reason: Literal["decided", "max_seeds", "minutes", "items", "withheld"]
    seeds: int  # The most that any arm has.


@dataclass(frozen=True)
class StudyRecord:
    """What is needed to run a study again, and to compare it with another. It holds no secrets."""

    resolved: str  # The text of study.yaml, in which the defaults are written out.
    written: dict[str, Any]  # The study as it was given, after `--set`.
    hidden: tuple[str, ...]  # The dotted keys of the settings from which a secret was removed.
    settings: dict[str, Any]  # By dotted key, the settings that all arms share.
    arm_settings: dict[str, dict[str, Any]]  # All of the first arm's settings, and the other arms' changes.
    commits: dict[str, dict[str, str]]  # The Hub commits of models and data sets.
    inputs: dict[str, str]  # The digest of each file that was read.
    folder: str  # What the study's paths were relative to.
    relative_folder: str  # That folder, as seen from the output folder.

    def pins(self) -> dict[str, Any]:
        """The contents of pins.json, which can also serve as a study's file of pins."""
        return {"format": 1, **self.commits, "files": self.inputs}


@dataclass(frozen=True)
class Size:
    """Which size of a ladder, or of a table with sizes, some records are from."""

    name: str
    last: bool = True  # Only the last size gives verdicts.
    split_evals: tuple[str, ...] = ()  # A third of their items chooses the arms, and the rest is scored.
    value: float | None = None  # In a table, the size as a number.
    unit: str = ""  # In a table, the column that holds the sizes.

    def note(self) -> str:
        """What each verdict says of its size."""
        if not self.split_evals:
            return f"This is about size {self.name} alone."
        return (
            f"This rests on size {self.name} alone, and leaves out the seeds and the third of the items of "
            f"{some(self.split_evals)} that chose the arms."
        )


@dataclass(frozen=True)
class Design:
    """The study as it ran."""

    name: str
    arms: tuple[ArmInfo, ...]
    seeds: tuple[int, ...]
    evals: tuple[EvalInfo, ...]
    contrasts: Mapping[str, Contrast]
    description: str = ""
    runs: tuple[StageRun, ...] = ()
    failures: tuple[Failure, ...] = ()
    details: tuple[Detail, ...] = ()
    provenance: dict[str, Any] = field(default_factory=dict)  # command, versions, hardware, hashes
    precision: str | None = None  # The study's setting, if it is known.
    precision_checks: tuple[PrecisionCheck, ...] = ()
    looks: tuple[int, ...] = ()  # The number of seeds at each planned look.
    seed_counts: dict[str, int] = field(default_factory=dict)  # For arms with only the first seeds: how many.
    stopping: Stopping | None = None
    interim: bool = False  # Whether the run was still going, or was interrupted.
    unevenly_batched_evals: tuple[str, ...] = ()  # Some of their nodes ran out of memory and were retried.
    paths_not_taken: tuple[PathNotTaken, ...] = ()
    diverged: tuple[tuple[str, int, str], ...] = ()  # Each arm, seed and stage that a divergence cost.
    arm_seeds: dict[str, tuple[int, ...]] = field(default_factory=dict)  # In a study of `checkpoints`.
    checkpoint_notes: tuple[str, ...] = ()  # On checkpoints that were passed over, and unfinished runs.
    token_losses: tuple[TokenLosses, ...] = ()
    study: StudyRecord | None = None  # Imported results and interim reports have none.
    size: Size | None = None
    ablation: Ablation | None = None
    search: SearchRecord | None = None
    search_runs: tuple[StageRun, ...] = ()  # The runs that chose the mix, which no contrast reads.

    def plain_contrasts(self) -> list[str]:
        """The contrasts that are worded by arm. Those of `ablate` and `search` have their own words."""
        own = list(self.ablation.contrasts) if self.ablation else []
        if self.search:
            held = (column.eval for column in self.search.columns if column.hold is not None)
            own += [CONFIRMATION, *map(hold_contrast, held)]
        return [name for name in self.contrasts if name not in own]

    def label_of(self, eval: str, metric: str) -> str:
        """An eval's label stands for its main metric alone."""
        return next((info.label for info in self.evals if (info.name, info.metric) == (eval, metric)), "")

    def why_emptied(self, eval: str = OVERALL) -> str:
        """A clause if the eval, or for `overall` any eval, lost all its items to the training data."""
        emptied = [info.name for info in self.evals if info.all_left_out and eval in (info.name, OVERALL)]
        return f"every item of {some(emptied)} was found in training data" if emptied else ""

    def unplanned_seeds(self, *arms: str) -> tuple[int, ...]:
        """Seeds that were never run for these arms. They do not count as lost."""
        if self.arm_seeds:
            return tuple(
                seed
                for seed in self.seeds
                if any(seed not in self.arm_seeds.get(arm, self.seeds) for arm in arms)
            )
        return self.seeds[min((self.seed_counts.get(arm, len(self.seeds)) for arm in arms), default=0) :]


@dataclass(frozen=True)
class Records:
    design: Design
    # ITEM_COLUMNS. `stage` is a stage name, "base", or "STAGE@STEP" for an eval during a stage.
    # A metric that is no mean over items has the one item "all". NaN is a value that could not be scored.
    items: "pd.DataFrame"
    completions: tuple[Completion, ...] = ()
    smaller: tuple["Records", ...] = ()  # The records of each size before `design.size`, smallest first.
