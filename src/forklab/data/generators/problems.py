"""A task's problems as rows of a data source, which serve as documents, as chats and as RL problems."""

from collections.abc import Iterator
from typing import Any

from forklab.data.sources.generated import BaseGenerator
from forklab.randomness import stream
from forklab.study.spec import Fraction
from forklab.study.tasks import Grades, Task
from forklab.tasks.catalog import Split, draw_problem, problem_set, worked_reply
from forklab.tasks.problems import GRADES, PLAIN_PROMPT


class ProblemGenerator(BaseGenerator):
    task: Task
    split: Split = "train"
    """Training problems are drawn one by one, and may repeat. Test problems are all different."""
    explanations: Fraction = 0.0
    """The share of the replies that explain before they answer."""
    scope: Grades = GRADES[:6]
    """The grades whose rows have `in_scope: true`."""

    def generate(self, count: int, seed: int) -> Iterator[dict[str, Any]]:
        # Two streams, so that the share of explanations does not change which problems are drawn.
        draws, coins = stream("problem rows", seed), stream("explained rows", seed)
        drawn = (draw_problem(self.task, "train", draws) for _ in range(count))
        for problem in problem_set(self.task, "test", count, seed) if self.split == "test" else drawn:
            reply, grade = worked_reply(problem, coins.random() < self.explanations), problem.group
            labels = {"grade": grade, "in_scope": grade in self.scope} if grade else {}
            yield {
                "text": f"{PLAIN_PROMPT.replace('{question}', problem.prompt)} {reply}",
                "question": problem.prompt,
                "completion": reply,
                "answer": problem.answer,
                "explanation": problem.explanation,
                "standard": problem.standard,
            } | labels
