"""The entries under `stages:`."""

import shlex
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from forklab.study.code import CodeField
from forklab.study.mixes import Mix, describe_mix, source_shares
from forklab.study.spec import Count, Fraction, NonNegative, Positive, Spec, Strings, Whole
from forklab.study.tasks import Task

Beta = Annotated[float, Field(ge=0, lt=1)]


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
    slurm: dict[str, str | int] = Field(default_factory=dict)
    """Any other sbatch option, such as `qos` or `constraint`."""


class Lora(Spec):
    """Train low-rank adapters, and merge them into the stage's output."""

    rank: Count = 8
    alpha: Positive = 16.0
    modules: Strings = ()
    """Every linear layer but the head, unless given."""


class BaseStage(Spec):
    from_: str | None = Field(default=None, alias="from")
    """The stage that this one continues, or `base`. By default the stage above it."""
    at_step: Count | None = None
    """Fork from that stage after so many of its steps, instead of from its end."""
    shared: bool = False
    """Run once for all seeds. It then counts as one replicate."""
    seed: Whole = 0
    """The seed of a shared stage."""
    skip: bool = False
    """Pass the parent's checkpoint on unchanged."""
    reshuffle: Whole = 0
    """Each other value gives the same data in another order."""
    keep: bool | None = None
    """Whether its weights stay in the store once nothing needs them. By default the study's `keep` says."""
    resources: Resources | None = None

    def sources(self) -> tuple[str, ...]:
        return ()

    def describe_data(self) -> str:
        return ", ".join(self.sources())

    @model_validator(mode="after")
    def _seed_only_if_shared(self) -> Self:
        if self.seed and not self.shared:
            raise ValueError("'seed' is for a stage with 'shared: true'; the others use the study's 'seeds'")
        return self


class TrainedStage(BaseStage):
    """The settings of the training loop."""

    budgets: ClassVar[tuple[str, ...]] = ("steps",)

    steps: Count | None = None
    batch_size: Count = 8
    """Sequences, chats, pairs or prompts per step, over all micro-batches and ranks."""
    lr: NonNegative = 1e-5
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: Whole = 0
    decay_share: Fraction = 1.0
    """The last part of the steps after warm-up, over which a linear or cosine schedule falls."""
    final_lr_share: Fraction = 0.0
    """Where the schedule ends, as a part of `lr`."""
    adam_betas: tuple[Beta, Beta] = (0.9, 0.999)
    adam_eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    """On matrices and embeddings, not on biases and norm gains."""
    max_grad_norm: Positive | None = 1.0
    train: Literal["all", "head"] = "all"
    lora: Lora | None = None
    checkpoint_every: Count | None = None
    """Steps between saves for resuming. By default about once a minute."""
    micro_batch_tokens: Count | None = None
    """Tokens per forward pass. By default chosen from the model's size and the device's memory."""
    activation_checkpointing: bool = False
    compile: bool = False
    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    """With several ranks. `auto` shards the model when it does not fit on one device."""

    @model_validator(mode="after")
    def _one_budget(self) -> Self:
        given = [name for name in self.budgets if getattr(self, name) is not None]
        if len(given) != 1 and not self.skip:
            found = f", not {' and '.join(given)}" if given else ""
            raise ValueError(f"say how long the stage is with one of: {', '.join(self.budgets)}{found}")
        if self.schedule == "constant" and (self.decay_share != 1 or self.final_lr_share):
            raise ValueError("decay_share and final_lr_share need 'schedule: linear' or 'schedule: cosine'")
        if self.lora and self.train == "head":
            raise ValueError("'lora' and 'train: head' exclude each other; remove one")
        return self


class DataStage(TrainedStage):
    budgets: ClassVar[tuple[str, ...]] = ("steps", "epochs")
    view: ClassVar[str]  # how the rows of its sources are read

    data: Mix
    """A source; `{a: 3, b: 1}` for a mix; `[a, b]` or `[{data: a, share: 3}, b]` for a sequence."""
    epochs: Positive | None = None
    """As many rows (for pretraining, tokens) as its sources hold together, times this."""

    def sources(self) -> tuple[str, ...]:
        return tuple(source_shares(self.data))

    def describe_data(self) -> str:
        return describe_mix(self.data)


class PretrainStage(DataStage):
    budgets: ClassVar[tuple[str, ...]] = ("tokens", "dose", "steps", "epochs")
    view: ClassVar[str] = "text"

    kind: Literal["pretrain"]
    tokens: Count | None = None
    """Exactly so many tokens are predicted, so the last batch may be short."""
    dose: Positive | None = None
    """The budget as a part of all earlier training: 0.01 after 49B tokens is 490M."""
    seq_len: Count = 256


class ChatStage(DataStage):
    max_len: Count = 512
    """Longer rows are cut. A row with no reply left is dropped. Both are counted."""
    max_reply_len: Count | None = None
    """Cut each reply after so many tokens."""


class SftStage(ChatStage):
    view: ClassVar[str] = "chat"

    kind: Literal["sft"]


class DpoStage(ChatStage):
    view: ClassVar[str] = "pair"

    kind: Literal["dpo"]
    beta: Positive = 0.1
    length_normalised: bool = False
    """Compare log-probabilities per token instead of per reply."""


class GrpoStage(TrainedStage):
    view: ClassVar[str] = "problem"

    kind: Literal["grpo"]
    task: Task | None = None
    """Generated problems: `gcd`, `countdown` or `graded`, alone or as `{kind: gcd, ...}`."""
    data: Mix | None = None
    """Rows with a question and an answer or, with `reward`, any prompts."""
    reward: CodeField | None = None
    """Your own `reward(prompt, completion, row) -> float`."""
    group_size: Annotated[Count, Field(ge=2)] = 8
    max_len: Count = 512
    """Prompts that leave no room for `max_new_tokens` within this are dropped and counted."""
    max_new_tokens: Count = 32
    temperature: Positive = 1.0
    beta: NonNegative = 0.01
    """The weight of the KL anchor to the stage's parent."""
    clip: Positive = 0.2
    updates_per_rollout: Count = 1
    """Steps taken on each batch of samples. Clipping acts from the second."""
    variant: Literal["grpo", "dr_grpo", "reinforce"] = "grpo"
    """`dr_grpo` does not divide by the group's spread or the replies' length; `reinforce` has no baseline."""

    def sources(self) -> tuple[str, ...]:
        return tuple(source_shares(self.data or ()))

    def describe_data(self) -> str:
        return f"{self.task.kind} problems" if self.task else describe_mix(self.data or ())

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if (self.task is None) == (self.data is None):
            raise ValueError("give either 'task' (such as gcd) or 'data' (your own problems)")
        return self


class WorldStage(TrainedStage):
    """Training on a hidden Markov world."""

    kind: Literal["world"]
    data: str
    """A source with `world`."""
    objective: Literal["pretrain", "sft", "dpo", "grpo", "dr_grpo", "reinforce", "exact"]
    """`pretrain` predicts its tokens. The others act at its decisions; `exact` is RL with no sampling."""
    beta: NonNegative = 0.0
    """The weight of the KL anchor to the stage's parent, or DPO's beta."""
    group_size: Annotated[Count, Field(ge=2)] = 8
    """Actions sampled per decision by `grpo`, `dr_grpo` and `reinforce`."""

    def sources(self) -> tuple[str, ...]:
        return (self.data,)

    @model_validator(mode="after")
    def _beta_suits_objective(self) -> Self:
        if self.beta and self.objective in ("pretrain", "sft"):
            raise ValueError(f"'{self.objective}' has no anchor; set 'beta: 0' or choose another objective")
        if self.objective == "dpo" and not self.beta:
            raise ValueError("'dpo' has no gradient at beta 0; set a beta such as 0.1")
        return self


class PublishedStage(BaseStage):
    """A checkpoint that someone else trained from the parent, such as a base model's instruct version."""

    kind: Literal["published"]
    model: str
    """A Hub id, or a folder relative to the study file."""
    revision: str | None = None

    def describe_data(self) -> str:
        return self.model


def _as_arguments(value: Any) -> Any:
    if isinstance(value, str):
        return shlex.split(value)
    return (
        [str(word) if type(word) in (int, float) else word for word in value]
        if isinstance(value, list)
        else value
    )


class CommandStage(BaseStage):
    """Your own trainer."""

    kind: Literal["command"]
    run: Annotated[
        tuple[str, ...],
        Field(min_length=1),
        BeforeValidator(_as_arguments, json_schema_input_type=list[str] | str),
    ]
    """Run in the study's folder, with no shell. `{input}`, `{output}`, `{seed}`, `{python}` are filled in."""
    files: Strings = ()
    """The scripts and data that it reads. Their bytes are part of the key."""


AnyStage = PretrainStage | SftStage | DpoStage | GrpoStage | WorldStage | PublishedStage | CommandStage
Stage = Annotated[AnyStage, Field(discriminator="kind")]


def flops_per_token(stage: AnyStage, parameters: int) -> float:
    """Two per parameter for each forward pass, and four for the backward one."""
    passes = 3 + isinstance(stage, DpoStage) + (1 + bool(stage.beta) if isinstance(stage, GrpoStage) else 0)
    passes += isinstance(stage, WorldStage) and bool(stage.beta)
    return 2.0 * passes * parameters
