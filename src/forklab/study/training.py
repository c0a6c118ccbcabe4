"""The settings of the training loop, and what a stage may `carry` from its parent besides the weights."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from forklab.errors import SettingError
from forklab.study.keying import Unkeyed
from forklab.study.spec import Count, Fraction, NonNegative, Positive, Spec, Strings, Whole, as_list
from forklab.study.stages import BaseStage

Part = Literal["moments", "schedule", "order", "reference"]
PARTS: tuple[Part, ...] = get_args(Part)
# Only a stage with a schedule of its own uses these settings.
SCHEDULE_SHAPE = ("schedule", "warmup_steps", "decay_share", "final_lr_share")
# These settings decide which tensors the optimiser has.
_LAYOUT = ("train", "lora", "optim")
# A stage that carries moments may change these settings, but must then state them.
_TUNING = ("muon_momentum", "adam_betas", "adam_eps", "weight_decay", "max_grad_norm")


def _as_parts(value: Any) -> Any:
    if value is None or value is False or value == "none":
        return ()
    parts = PARTS if value is True or value == "all" else as_list(value)
    if any(part not in PARTS for part in parts):
        raise ValueError(f"write `all`, `none`, or any of {', '.join(PARTS)}, as in [moments, order]")
    return parts


Carry = Annotated[
    tuple[Part, ...],
    BeforeValidator(_as_parts, json_schema_input_type=Literal["all", "none"] | bool | Part | list[Part]),
    # One order for all, so that two ways to write a list give one key.
    AfterValidator(lambda parts: tuple(part for part in PARTS if part in parts)),
]


Beta = Annotated[float, Field(ge=0, lt=1)]


class Lora(Spec):
    """Train low-rank adapters, and merge them into the stage's output."""

    rank: Count = 8
    alpha: Positive = 16.0
    modules: Strings = ()
    """Every linear layer but the head, unless given."""


class LoopSettings(BaseStage):
    """The settings of the training loop."""

    trained: ClassVar[bool] = True
    budgets: ClassVar[tuple[str, ...]] = ("steps",)  # The settings that can say how long it is.

    steps: Count | None = None
    batch_size: Count = 8
    """Sequences, chats, pairs or prompts per step, over all micro-batches and ranks."""
    lr: NonNegative = 1e-5
    """The peak learning rate."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate changes after warm-up."""
    warmup_steps: Whole = 0
    decay_share: Fraction = 1.0
    """The last part of the steps after warm-up, over which a linear or cosine schedule falls."""
    final_lr_share: Fraction = 0.0
    """Where the schedule ends, as a part of `lr`."""
    optim: Literal["adamw", "muon"] = "adamw"
    """`muon` trains the matrices of the blocks, and leaves embeddings, the head and vectors to AdamW."""
    muon_momentum: Beta = 0.95
    adam_betas: tuple[Beta, Beta] = (0.9, 0.999)
    adam_eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    """On matrices and embeddings, not on biases and norm gains."""
    max_grad_norm: Positive | None = 1.0
    """The gradient is clipped to this norm. `null` turns clipping off."""
    train: Literal["all", "head"] = "all"
    """`head` trains only the head, untied from the embeddings."""
    lora: Lora | None = None
    carry: Carry = ()
    """What goes on from its parent: `all`, or any of `moments`, `schedule`, `order` and `reference`."""
    checkpoint_every: Unkeyed[Count | None] = None
    """Steps between saves for resuming. By default about once a minute."""
    micro_batch_tokens: Unkeyed[Count | None] = None
    """Tokens per forward pass. By default chosen from the model's size and the device's memory."""
    activation_checkpointing: Unkeyed[bool] = False
    compile: Unkeyed[bool | Literal["auto"]] = "auto"
    """Apply `torch.compile` to the blocks and the loss. `auto` does on a GPU, if the stage is long enough.
    `false` also turns off CUDA graphs of training steps."""
    parallel: Unkeyed[Literal["auto", "ddp", "fsdp"]] = "auto"
    """With several ranks. `auto` shards the model when it does not fit on one device."""

    def num_steps(self) -> int | None:
        return self.steps

    def steps_per_batch(self) -> int:
        return 1

    def has_reference(self) -> bool:
        """Whether its loss may read a frozen model."""
        return True

    def check_log(self, log: Sequence[Mapping[str, Any]]) -> None:
        """Called after each step. Raises `NodeError` if training on would teach the wrong thing."""

    def why_not_carry_order(self) -> str:
        """Why its data order can neither go on from a parent's nor be continued, if that is so."""
        return ""

    def same_objective(self, other: BaseStage) -> bool:
        return type(self) is type(other)

    def carried(self) -> tuple[str, ...]:
        return self.carry

    def inherited(self, parent: BaseStage | None) -> dict[str, Any]:
        """The settings that come with a carried schedule. Across objectives, only the loop's settings do."""
        if "schedule" not in self.carry or not isinstance(parent, LoopSettings):
            return {}
        own = {*BaseStage.model_fields, *self.budgets, *parent.budgets, "carry", "data"}
        own.update(*self.alternatives)
        names = set((type(self) if self.same_objective(parent) else LoopSettings).model_fields)
        return {name: getattr(parent, name) for name in (parent.model_fields_set & names) - own}

    def check_parent(self, parent: BaseStage | None, name: str) -> None:
        """Raises `SettingError` if the stage cannot follow `parent`, which is None for a base."""
        if self.carry and not isinstance(parent, LoopSettings):
            origin = f"'{name}' is a {parent.kind} stage" if parent else "it starts from the base"
            raise SettingError(
                "carry",
                f"{origin}, which has weights and nothing else to carry. Remove `carry`, or continue a "
                "stage that forklab trains.",
            )
        if isinstance(parent, LoopSettings):
            _check_carry(self, parent, name)

    @classmethod
    def idle_settings(cls, given: Mapping[str, Any]) -> list[str]:
        found, muon = [], given.get("optim") == "muon"
        if muon and given.get("train") == "head":
            found.append("`optim: muon` has no effect with `train: head`, since AdamW trains the head")
        if "muon_momentum" in given and not muon:
            found.append("`muon_momentum` has no effect without `optim: muon`")
        steps, warmup = given.get("steps"), given.get("warmup_steps", 0)
        if steps and warmup > steps and "schedule" not in given.get("carry", ()):
            found.append(
                f"`lr` is never reached, since the stage ends at step {steps} of a warm-up of {warmup}. "
                "Lower `warmup_steps`"
            )
        return found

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


def _check_carry(stage: LoopSettings, parent: LoopSettings, name: str) -> None:
    def differing(*keys: str) -> list[str]:
        return [key for key in keys if getattr(stage, key) != getattr(parent, key)]

    for key in differing("lr", *SCHEDULE_SHAPE) if "schedule" in stage.carry else ():
        raise SettingError(
            key,
            f"the schedule is carried from '{name}', so this would have no effect. Remove it, or give the "
            "stage its own schedule with `carry: [moments, order]`.",
        )
    if "order" in stage.carry and (reason := stage.why_not_carry_order() or parent.why_not_carry_order()):
        raise SettingError(
            "carry",
            f"the order cannot go on from '{name}', because {reason}. Use `carry: [moments, schedule]`.",
        )
    if "moments" not in stage.carry:
        return
    for key in differing(*_LAYOUT):
        raise SettingError(
            key if key in stage.model_fields_set else "carry",
            f"the moments of '{name}' do not fit this stage, because `{key}` is {_show(parent, key)} there "
            f"and {_show(stage, key)} here. Make it the same, or carry no moments.",
        )
    for key in (key for key in differing(*_TUNING) if key not in stage.model_fields_set):
        raise SettingError(
            "carry",
            f"'{name}' gathered its moments with `{key}: {_show(parent, key)}`, and this stage would go on "
            f"with the default. Give `{key}` here too, or carry the schedule, which brings all settings.",
        )


def _show(stage: BaseStage, key: str) -> str:
    return stage.model_dump_json(include={key}).partition(":")[2][:-1].replace('"', "")
