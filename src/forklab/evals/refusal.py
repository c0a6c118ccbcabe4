"""How often a model refuses a set of prompts."""

from typing import ClassVar, Literal

from forklab.evals.generation import JudgedEval, Judges
from forklab.evals.judges.wording import WordingJudge


class RefusalEval(JudgedEval):
    metric: ClassVar[str] = "refusal"

    kind: Literal["refusal"]
    judge: Judges = (WordingJudge(),)
    """One judge or several. The first gives `refusal`, and each other `refusal_KIND`."""

    def is_rate(self, metric: str) -> bool:
        return True
