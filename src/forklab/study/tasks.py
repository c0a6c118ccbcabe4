"""The names that programs import from here. Each is defined beside what it does, in `forklab.tasks`."""

from forklab.tasks.base import PLAIN_PROMPT, Task
from forklab.tasks.countdown import CountdownTask
from forklab.tasks.gcd import GcdTask
from forklab.tasks.graded.task import STANDARDS, GradedTask
from forklab.tasks.grades import GRADES, Grades, grade_of, grade_order

AnyTask = GcdTask | CountdownTask | GradedTask
__all__ = ["GRADES", "PLAIN_PROMPT", "STANDARDS", "Grades", "Task", "grade_of", "grade_order"]
