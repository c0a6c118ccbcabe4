"""How often a model refuses a set of prompts."""

from typing import ClassVar, Literal

from forklab.evals.generation import JudgedEval, Judges
from forklab.evals.judges.wording import WordingJudge
from forklab.study.evals import Direction


class RefusalEval(JudgedEval):
    metric: ClassVar[str] = "refusal"
    scores_opening: ClassVar[bool] = True

    kind: Literal["refusal"]
    judge: Judges = (WordingJudge(),)
    """One judge or several. The first gives `refusal`, and each other `refusal_KIND`."""

    def usual_direction(self, metric: str) -> Direction | None:
        # A benchmark's prompts may be ones to refuse or ones to answer, so only `better` can tell.
        return "lower" if metric.startswith("harmful") or self.role == "cost" else None

    def is_rate(self, metric: str) -> bool:
        return True
