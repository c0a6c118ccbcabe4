"""A user's own Python function, named in a study."""

import re
from typing import Annotated, Any

from pydantic import BeforeValidator, field_validator

from forklab.study.keying import Files
from forklab.study.spec import Spec


class Code(Spec):
    function: str
    """`file.py:name`, relative to the study file, or `package.module:name`."""
    files: Files = ()
    """Other files that it depends on. Their bytes, like the module's, are part of the key."""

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
