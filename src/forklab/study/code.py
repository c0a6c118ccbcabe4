"""A user's own Python function or command, named in a study."""

import re
import shlex
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, field_validator

from forklab.study.keying import Files, Unkeyed
from forklab.study.spec import Spec, Strings


class Code(Spec):
    function: str
    """`file.py:name`, relative to the study file, or `package.module:name`."""
    files: Files = ()
    """Other files that it depends on. They are hashed, like its module and the local ones that it imports."""

    @field_validator("function")
    @classmethod
    def _has_both_parts(cls, function: str) -> str:
        if not re.fullmatch(r"(.+\.py|\w+(\.\w+)*):\w+", function):
            raise ValueError(
                f"'{function}' does not name a function; write file.py:name or package.module:name"
            )
        return function


def _as_code(value: Any) -> Any:
    return {"function": value} if isinstance(value, str) else value


CodeField = Annotated[Code, BeforeValidator(_as_code, json_schema_input_type=Code | str)]


def _as_arguments(value: Any) -> Any:
    if isinstance(value, str):
        return shlex.split(value)
    return (
        [str(word) if type(word) in (int, float) else word for word in value]
        if isinstance(value, list)
        else value
    )


class Command(Spec):
    run: Annotated[
        tuple[str, ...],
        Field(min_length=1),
        BeforeValidator(_as_arguments, json_schema_input_type=list[str] | str),
    ]
    """Run in the study's folder, with no shell. `{input}`, `{output}`, `{seed}`, `{python}` are filled in."""
    files: Files = ()
    """What it reads besides the files that `run` names. The bytes of both are part of the key."""
    ignore_files: Unkeyed[Strings] = ()
    """Files, folders or globs that stay out of the key although `run` names them, such as those it writes."""
