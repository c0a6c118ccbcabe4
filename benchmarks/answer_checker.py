"""How often the answer checker is right, on MathCAMPS, the bundled tasks and math-verify's own tests.

python benchmarks/answer_checker.py mathcamps.json [the tests folder of math-verify's source]
"""

import ast
import json
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from forklab.study.tasks import CountdownTask, GcdTask, GradedTask
from forklab.tasks.answers import is_correct
from forklab.tasks.catalog import problem_set, reward
from forklab.tasks.problems import Problem, problem_from_fields

# ANSWER stands for the final answer, and QUESTION for the problem's own wording.
STYLES = {
    "bare": "ANSWER",
    "marked": "QUESTION\nAnswer: ANSWER",
    "sentence": "Let us work through it. So the answer is ANSWER.",
    "bold": "**Final Answer:** **ANSWER**",
    "inline": "Working it out, we get $ANSWER$.",
    "boxed": "QUESTION\n\\[ \\boxed{ANSWER} \\]",
    "tagged": "<think>QUESTION</think>\n<answer>ANSWER</answer>",
    "runs on": "ANSWER\n\nQuestion: What is 1 + 1?\nAnswer: 2",
    "remark": "We get $\\boxed{ANSWER}$. This answer is correct.",
    "restated": "Let me restate it.\n**Problem:** QUESTION\n\\boxed{ANSWER}",
}


def wrong_answers(answer: str) -> list[str]:
    """A near miss, and for a number also formulas that hold it."""
    if answer in "<>=":
        return [{"<": ">", ">": "=", "=": "<"}[answer]]
    near = re.sub(r"\d(?=\D*$)", lambda digit: str(int(digit[0]) % 9 + 1), answer)
    is_number = re.fullmatch(r"-?[\d./]+", answer)
    return [near, f"{answer} + \\sqrt{{7}}", f"\\pm {answer}"] if is_number and answer != "0" else [near]


def report(name: str, problems: list[Problem]) -> None:
    print(f"{name}: {len(problems)} problems")
    for style, frame in STYLES.items():
        right, wrong = [], []
        for problem in problems:
            reply = frame.replace("QUESTION", problem.prompt)
            right.append(reward(problem, reply.replace("ANSWER", problem.answer)))
            wrong += [
                reward(problem, reply.replace("ANSWER", each)) for each in wrong_answers(problem.answer)
            ]
        print(
            f"  {style:9} right accepted {sum(right):5.0f}/{len(right)}, wrong {sum(wrong):5.0f}/{len(wrong)}"
        )


def published_pairs(folder: Path) -> Iterator[tuple[str, str, bool]]:
    """The gold answer, reply and verdict of each case that is written out in full. Nothing is run."""
    for file in sorted(folder.glob("test_*.py")):
        for call in ast.walk(ast.parse(file.read_text())):
            match call:
                case ast.Call(ast.Attribute(attr="parametrize"), [ast.Constant(str(names)), ast.List(cases)]):
                    for case in cases:
                        if names.startswith("gold") and "JoinedStr" not in ast.dump(case):
                            row = dict(zip(re.findall(r"\w+", names), ast.literal_eval(case), strict=True))
                            yield row["gold"], row["pred"], bool(row.get("expected", row.get("result")))


def main(mathcamps: Path, tests: Path | None = None) -> None:
    if tests:
        pairs, start = list(published_pairs(tests)), time.perf_counter()
        agreed = sum(is_correct(gold, reply) == expected for gold, reply, expected in pairs)
        print(f"math-verify's tests: {agreed}/{len(pairs)} in {time.perf_counter() - start:.1f} s")
    report("MathCAMPS", [problem_from_fields(row, "row") for row in json.loads(mathcamps.read_text())])
    for task in (GcdTask(kind="gcd"), CountdownTask(kind="countdown"), GradedTask(kind="graded")):
        report(task.kind, problem_set(task, "train", 500, seed=0))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
