"""What every entry under `stages:` has, and what planning and reports ask of every kind of stage.

A stage's `data` is one source, a weighted mix, or a sequence of sources and mixes.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SerializeAsAny, field_validator, model_validator

from forklab.kinds import STAGES
from forklab.study.keying import Indirect, Unkeyed
from forklab.study.sources import SourceSettings
from forklab.study.spec import Count, NonNegative, Positive, Spec, Whole, parse_kind


def _as_weights(value: Any) -> Any:
    return {value: 1} if isinstance(value, str) else value


class Phase(Spec):
    """One part of a sequence."""

    data: Annotated[
        dict[str, NonNegative], BeforeValidator(_as_weights, json_schema_input_type=dict[str, float] | str)
    ]
    """A source, or sources and their weights."""
    share: Positive = 1.0
    """This part's length, relative to the others."""

    def model_post_init(self, _context: Any) -> None:
        if not any(self.data.values()):
            raise ValueError("a mix needs at least one source with a weight above 0")

    @property
    def weights(self) -> dict[str, float]:
        total = sum(self.data.values())
        return {name: weight / total for name, weight in self.data.items() if weight}


def _as_phases(value: Any) -> Any:
    parts = value if isinstance(value, list | tuple) else [value]
    spelt_out = [isinstance(part, Phase) or (isinstance(part, dict) and "data" in part) for part in parts]
    return [part if whole else {"data": part} for part, whole in zip(parts, spelt_out, strict=True)]


_Part = Phase | dict[str, float] | str
Mix = Annotated[
    tuple[Phase, ...],
    Field(min_length=1),
    BeforeValidator(_as_phases, json_schema_input_type=_Part | list[_Part]),
]


def source_shares(mix: tuple[Phase, ...]) -> dict[str, float]:
    """Each source's part of the whole stage, in order of first use."""
    total, shares = sum(phase.share for phase in mix), dict[str, float]()
    for phase in mix:
        for name, weight in phase.weights.items():
            shares[name] = shares.get(name, 0) + weight * phase.share / total
    return shares


def describe_mix(mix: tuple[Phase, ...]) -> str:
    total = sum(phase.share for phase in mix)
    parts = []
    for phase in mix:
        weights = phase.weights
        words = " + ".join(
            f"{100 * w:.3g}% {name}" if len(weights) > 1 else name for name, w in weights.items()
        )
        parts.append(words if len(mix) == 1 else f"{words} ({100 * phase.share / total:.3g}%)")
    return ", then ".join(parts)


def has_control_character(text: str) -> bool:
    return re.search("[\x00-\x1f\x7f-\x9f\u2028\u2029]", text) is not None


def check_sbatch_options(options: Mapping[str, object]) -> None:
    """Each option is a line of a shell script, where a newline would start a command. Raises ValueError."""
    for name, value in options.items():
        if not re.fullmatch(r"\w[\w-]*", name):
            raise ValueError(f"{name!r} is no option of sbatch. Give its long name alone, such as `qos`")
        if has_control_character(str(value)):
            raise ValueError(f"{value!r} has a newline or another control character. Remove it")


class Resources(Spec):
    """What one node asks of a Slurm cluster."""

    gpus: Whole | None = None
    """Per machine. One process runs on each."""
    machines: Count | None = None
    cpus: Count | None = None
    """Per machine."""
    memory_gb: Count | None = None
    """Per machine."""
    minutes: Count | None = None
    """240 unless given. A job that reaches the limit queues again and resumes."""
    partition: str | None = None
    account: str | None = None
    offline: bool | None = None
    """Keeps Hugging Face's libraries off the network in jobs. What they need is downloaded beforehand."""
    slurm: dict[str, str | int] = Field(default_factory=dict)
    """Any other sbatch option, such as `qos` or `constraint`."""

    @field_validator("partition", "account", "slurm")
    @classmethod
    def _fits_a_line_of_the_script(cls, value: Any) -> Any:
        check_sbatch_options(value if isinstance(value, dict) else {"option": value})
        return value


class StudyResources(Resources):
    """What each node asks of a Slurm cluster, and what the study as a whole may."""

    max_jobs: Count | None = None
    """A job is submitted only while you have fewer than this many queued or running, in all."""


@dataclass(frozen=True)
class View:
    """How a stage reads a source."""

    kind: str  # text, chat, pair, unpaired, problem (a question and its answer) or prompt
    max_len: int | None = None
    max_reply_len: int | None = None
    take_tokens: int | None = None  # stop reading a stream of text after so many
    keep_turns: bool | None = None  # store a prompt's messages too, for a judge


@dataclass(frozen=True)
class SourceSize:
    """What a plan knows of one source. None is unknown."""

    source: SourceSettings
    rows: int | None
    tokens: int | None
    tokens_per_row: float | None
    context: int | None = None  # Of the model, which no row is longer than.


@dataclass(frozen=True)
class TokenEstimate:
    tokens: int | None
    exact: bool = False  # Otherwise it rests on the rows' mean length, on their limit or on a guess.
    passes: dict[str, float] = field(default_factory=dict)  # Over each source whose size is known.


class BaseStage(Spec):
    # A kind extends `train.stage.TrainedStage` if forklab's loop trains it, and else `UntrainedStage`.
    trained: ClassVar[bool] = False
    pretrains: ClassVar[bool] = False  # Whether it continues pretraining on text.
    seeded: ClassVar[bool] = True  # Whether the seed matters to it, other than through what it reads.
    own_tokenizer: ClassVar[bool] = False  # Whether its tokenizer may differ from its parent's.
    own_snapshots: ClassVar[bool] = False  # Whether its snapshots are those that another trainer saved.
    source_kind: ClassVar[str | None] = None  # Set if it reads a source that has no rows, such as `world`.
    dose_unit: ClassVar[Literal["tokens", "steps"]] = "tokens"  # What arms must have equally much of.
    progress_log: ClassVar[str] = ""  # The entry of its training log that says how far it has come.
    progress_label: ClassVar[str] = ""  # What a sentence calls that entry.
    # Pairs or larger sets of settings of which one is given, so that an arm which sets one unsets the rest.
    alternatives: ClassVar[tuple[set[str], ...]] = ()

    kind: str
    from_: Indirect[str | None] = Field(default=None, alias="from")
    """The stage that this one continues, or `base`. By default the stage above it."""
    at_step: Indirect[Count | None] = None
    """Fork from that stage after so many of its steps, instead of from its end."""
    shared: Indirect[bool | Count] = False
    """Train it so many times, and deal the seeds over those runs. `true` is once, and so one replicate."""
    seed: Indirect[Whole] = 0
    """The seed of a shared stage's first run. Its other runs count on from it."""
    skip: Indirect[bool] = False
    """Pass the parent's checkpoint on unchanged."""
    reshuffle: Whole = 0
    """Each other value gives the same data in another order."""
    keep: Unkeyed[bool | None] = None
    """Whether its weights stay in the store once nothing needs them. By default the study's `keep` says."""
    resources: Unkeyed[Resources | None] = None
    """What it asks of a Slurm cluster, over the study's `resources`."""

    def own_seed(self, seed: int, seat: tuple[int, int]) -> int:
        """The seed that it trains with, for a seed of the study. `seat` is from `Study.seat`."""
        if not self.shared:
            return seed
        runs = int(self.shared)
        return self.seed + (seat[0] * runs + seat[1] % runs if runs > 1 else 0)

    def mix(self) -> tuple[Phase, ...]:
        """The sources whose rows it trains on."""
        return ()

    def sources(self) -> tuple[str, ...]:
        return tuple(source_shares(self.mix()))

    def describe_data(self) -> str:
        return describe_mix(self.mix())

    def named_stages(self) -> tuple[str, ...]:
        """The stages, or `base`, whose weights it reads by name."""
        return ()

    def checkpoints(self, parent: str, steps: Mapping[str, int | None]) -> list[tuple[str, int | None]]:
        """The stage and step (None for the end) of each of its inputs `checkpoint:0`, `checkpoint:1`, ..."""
        return []

    def carried(self) -> tuple[str, ...]:
        """What it takes over from its parent besides the weights."""
        return ()

    def num_steps(self) -> int | None:
        """None if the length depends on the size of the data."""
        return None

    def exact_tokens(self, steps: int | None = None) -> int | None:
        """The tokens that it reads in all, or in its first steps, if they are known without the data."""
        return None

    def estimate(self, sizes: Mapping[str, SourceSize]) -> TokenEstimate:
        return TokenEstimate(None)

    def check_tools(self, folder: Path, config: dict[str, Any]) -> None:
        """Raises `InputError` if something that it calls is missing, so that no run fails for it late."""

    @classmethod
    def idle_settings(cls, given: Mapping[str, Any]) -> list[str]:
        """Says which of the given settings can have no effect, and why. An arm's changes may leave some."""
        return []

    @model_validator(mode="after")
    def _seed_only_if_shared(self) -> Self:
        if self.seed and not self.shared:
            raise ValueError("'seed' is for a stage with 'shared'; the others use the study's 'seeds'")
        return self


Stage = Annotated[BaseStage, SerializeAsAny(), BeforeValidator(partial(parse_kind, STAGES))]
