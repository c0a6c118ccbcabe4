"""A plugin with one small kind of each family but stages, which the example plugin has."""

from typing import ClassVar, Literal

from forklab.data.rows import Row
from forklab.data.sources.base import BaseSource, Pin
from forklab.data.sources.generated import BaseGenerator
from forklab.evals.generation import JudgedEval
from forklab.evals.judges.base import BaseJudge
from forklab.stats.alarms.alarm import Alarm
from forklab.stats.contrasts.base import AtStage
from forklab.stats.terms import Term
from forklab.study.keying import Unkeyed
from forklab.study.tasks import BaseTask
from forklab.tasks.problems import Draft


class WordSource(BaseSource):
    words: list[str]
    note: Unkeyed[str] = ""

    def pin(self, folder, store, fetch):
        return Pin(self, {})

    def read(self, files, on_bad_row):
        return (Row({"prompt": word}, word) for word in self.words)


class EchoGenerator(BaseGenerator):
    def generate(self, count, seed):
        return ({"prompt": f"Say {n}", "completion": str(n)} for n in range(count))


class AnythingTask(BaseTask):
    kind: Literal["anything"]

    def draft(self, stratum, rng):
        number = str(rng.integers(1000))
        return Draft(number, number, (number,), "unreachable", "")

    @staticmethod
    def is_correct(answer, completion):
        return True


class PromptJudge(BaseJudge):
    metrics: ClassVar = ("size",)

    kind: Literal["prompt_size"]
    every: int = 1
    timeout: int = 1

    def judge(self, prompts, replies):
        return {"size": [len(prompt) * self.every for prompt in prompts]}


class SizeEval(JudgedEval):
    metric: ClassVar[str] = "size"

    kind: Literal["size"]


class DoubleContrast(AtStage):
    kind: Literal["double"]

    def terms(self, design):
        return [Term(arm.name, None, {(arm.name, self.at): 2.0}) for arm, _ in self.pairs(design)]


def named_badly(evidence):
    if evidence.design.name == "tiny":
        yield Alarm("named_badly", "The study is called tiny.", "Rename it.")


def crashes(evidence):
    raise RuntimeError("no such column")
