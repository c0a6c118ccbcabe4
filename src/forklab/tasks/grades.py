"""School grades, as tasks and reports name them."""

from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

from forklab.study.spec import as_list

GRADES = ("K", "1", "2", "3", "4", "5", "6", "7", "8")


def grade_of(standard: str) -> str:
    """The grade in a Common Core code such as `4.NF.A.2`, or "" if it has none."""
    grade, dot, _ = standard.partition(".")
    return grade if dot and grade in GRADES else ""


def grade_order(group: str) -> tuple[bool, int, str]:
    """A sort key: kindergarten, the grades by number, then the rest as they came."""
    grade = group.partition(".")[0].replace("K", "0")
    return (False, int(grade), group) if grade.isdecimal() else (True, 0, "")


def _expand_grades(value: Any) -> tuple[str, ...]:
    chosen: set[str] = set()
    for entry in as_list(value):
        ends = ["K" if end.strip() == "0" else end.strip() for end in str(entry).upper().split("-")]
        if len(ends) > 2 or not set(ends) <= set(GRADES) or ends != sorted(ends, key=GRADES.index):
            raise ValueError(f"'{entry}' is not a grade; write K, 1 to 8, or a range such as K-5")
        chosen.update(GRADES[GRADES.index(ends[0]) : GRADES.index(ends[-1]) + 1])
    return tuple(grade for grade in GRADES if grade in chosen)


Grades = Annotated[
    tuple[str, ...],
    BeforeValidator(_expand_grades),
    WithJsonSchema({"type": ["string", "integer", "array"], "items": {"type": ["string", "integer"]}}),
]
