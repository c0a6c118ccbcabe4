"""A stage that someone else trained. Its checkpoint is copied into the store."""

from typing import ClassVar, Literal

from forklab.nodes.node import Workspace
from forklab.nodes.stage import StageResult, StageSpec
from forklab.study.spec import ModelSpec
from forklab.study.stages import BaseStage
from forklab.text.tokenizer import load_renderer


class PublishedStage(BaseStage, ModelSpec):
    """A checkpoint that someone else trained from the parent, such as a base model's instruct version."""

    own_tokenizer: ClassVar[bool] = True

    kind: Literal["published"]

    def describe_data(self) -> str:
        return self.model

    def compute(self, spec: StageSpec, space: Workspace) -> StageResult:
        from forklab.model.load import load_model, save_model
        from forklab.model.weights import relative_norm, squared_changes

        if not space.ranks.is_main:
            return {}
        where = spec.location, spec.revision, spec.trust_remote_code
        save_model(load_model(*where), load_renderer(*where), space.out)
        return {"update_norm": relative_norm(squared_changes(space.input("parent"), space.out).values())}
