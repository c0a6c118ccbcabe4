"""Stages that forklab's loop does not train: an average, and a published checkpoint."""

import math
import shutil
import time
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from forklab.errors import SettingError
from forklab.nodes.node import Workspace
from forklab.nodes.stage import END, StageResult, StageSpec, UntrainedStage
from forklab.study.contrasts import parse_point
from forklab.study.keying import Indirect
from forklab.study.spec import Count, ModelSpec, Positive, Strings, as_list
from forklab.study.stages import SourceSize, TokenEstimate
from forklab.text.tokenizer import load_renderer


class AverageStage(UntrainedStage):
    """The mean of the weights of several checkpoints."""

    seeded: ClassVar[bool] = False
    alternatives: ClassVar[tuple[set[str], ...]] = ({"of", "last"}, {"of", "every"})

    kind: Literal["average"]
    of: Indirect[Strings] = ()
    """Stages of the arm, `base`, or snapshots such as `sft@20`. The last one counts as its parent."""
    last: Indirect[Annotated[Count, Field(ge=2)] | None] = None
    """So many checkpoints of its parent, `every` steps apart, up to the end or `at_step`."""
    every: Indirect[Count | None] = None
    weights: Annotated[tuple[Positive, ...], BeforeValidator(as_list)] = ()
    """One for each checkpoint, in the order of `of` or earliest first. They are scaled to add up to 1."""

    def named_stages(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(parse_point(name).stage for name in self.of))

    def checkpoints(self, parent: str, steps: Mapping[str, int | None]) -> list[tuple[str, int | None]]:
        if self.of:
            points = [(point.stage, point.step) for point in map(parse_point, self.of)]
            for name, step in points:
                if step and steps.get(name) != END and step > (steps.get(name) or 0):
                    raise SettingError("of", f"there is no {name}@{step}: {_length(name, steps)}.")
            return points
        assert self.last and self.every
        end, span = self.at_step or steps.get(parent) or 0, (self.last - 1) * self.every
        if end <= span:
            reach = f"the average ends at step {end}" if self.at_step else _length(parent, steps)
            problem = f"{self.last} checkpoints, {self.every} steps apart, need more than {span} steps"
            raise SettingError("last", f"{problem}, and {reach}.")
        return [(parent, step) for step in range(end - span, end + 1, self.every)]

    def describe_data(self) -> str:
        what = ", ".join(self.of) or f"the last {self.last} checkpoints, {self.every} steps apart"
        return what + (f", weighted {':'.join(f'{w:g}' for w in self.weights)}" if self.weights else "")

    def exact_tokens(self, steps: int | None = None) -> int:
        return 0

    def estimate(self, sizes: Mapping[str, SourceSize]) -> TokenEstimate:
        return TokenEstimate(0, exact=True)

    def compute(self, spec: StageSpec, space: Workspace) -> StageResult:
        from forklab.model.average import average_weights

        started, count = time.monotonic(), len(self.of) or self.last or 0
        folders = [space.input(f"checkpoint:{number}") for number in range(count)]
        weights = self.weights or (1.0,) * count
        shutil.rmtree(space.out)
        average_weights(folders, [weight / math.fsum(weights) for weight in weights], space.out)
        return {
            "steps": 0,
            "tokens": 0,
            "update_norm": update_norm(space),
            "seconds": time.monotonic() - started,
        }

    @model_validator(mode="before")
    @classmethod
    def _last_is_parent(cls, given: Any) -> Any:
        names = as_list(given.get("of") or ()) if isinstance(given, dict) else ()
        if not (names and isinstance(names[-1], str)) or given.get("from") or given.get("from_"):
            return given
        point = parse_point(names[-1])
        return given | {"from": point.stage, "at_step": given.get("at_step") or point.step or None}

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if self.skip:
            return self
        if (len(self.of) < 2 or self.last or self.every) and not (self.last and self.every and not self.of):
            raise ValueError("give either two or more checkpoints under `of`, or `last` and `every`")
        points = [parse_point(name) for name in self.of]
        for name, point in zip(self.of, points, strict=True):
            if "@" in name and not point.step:
                raise ValueError(f"'{name}' is no snapshot. Write one like sft@20, or use `last` and `every`")
        if len(set(points)) < len(points):
            raise ValueError("`of` lists a checkpoint twice. List it once, and give `weights`")
        if points and (self.from_, self.at_step) not in [(point.stage, point.step) for point in points]:
            raise ValueError("`from` and `at_step` must name a checkpoint under `of`. Remove them")
        if self.weights and len(self.weights) != (count := len(self.of) or self.last):
            raise ValueError(f"there are {count} checkpoints and {len(self.weights)} weights. Give one each")
        return self


class PublishedStage(UntrainedStage, ModelSpec):
    """A checkpoint that someone else trained from the parent, such as a base model's instruct version."""

    own_tokenizer: ClassVar[bool] = True

    kind: Literal["published"]

    def describe_data(self) -> str:
        return self.model

    def compute(self, spec: StageSpec, space: Workspace) -> StageResult:
        from forklab.model.load import load_model, save_model

        where = spec.location, spec.revision, spec.trust_remote_code
        save_model(load_model(*where), load_renderer(*where), space.out)
        return {"update_norm": update_norm(space)}


def _length(name: str, steps: Mapping[str, int | None]) -> str:
    if steps.get(name) not in (None, 0, END):
        return f"'{name}' has {steps[name]} steps"
    return f"'{name}' is no stage that forklab trains for a length in steps or tokens"


def update_norm(space: Workspace) -> float | None:
    from forklab.model.weights import relative_norm, squared_changes

    return relative_norm(squared_changes(space.input("parent"), space.out).values())
