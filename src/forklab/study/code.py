"""A user's own Python function or command, named in a study."""

import difflib
import os
import re
import shlex
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from forklab.errors import InputError, suggest
from forklab.redaction import redact_value, redact_words
from forklab.study.keying import Files, Unkeyed
from forklab.study.spec import Name, Positive, Spec, Strings, as_list

SLOTS = ("input", "output", "seed", "python")
# It passes over `${HOME}`, `{{name}}`, curl's `%{size}`, git's `@{u}`, `\p{L}` and xargs's `-I{x}`.
_SLOT = re.compile(r"(?<![$%@^{])(?<!\\[a-zA-Z])(?<!-I)\{([A-Za-z_]\w*)\}")
_PARAM = re.compile(r"(?<!\$)\{([\w+-]+)\}")
_Param = str | bool | int | float
_SHELL = re.compile(r"(^|/)(ba|z|da|k)?sh$")
_TAKES_BRACES = re.compile(r"template|format|prompt|pattern|regex|^-[ceI] ", re.I)
_CODE_TOOL = re.compile(r"(^|/)([gm]?awk|jq|yq|sed|perl|xargs|parallel)$")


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
    own_slots: Unkeyed[Strings] = ()
    """Names in braces that the program fills in itself, such as `step` for `--name ckpt-{step}`."""

    params: dict[Name, _Param | tuple[_Param, ...] | None] = Field(default_factory=dict)
    """Values for other names in braces, such as `lr` for `--lr {lr}`. Arms and sweeps can set them."""

    def words(self) -> list[str]:
        """`run` with its `params` filled in. A list that stands as a word of its own gives several words."""
        values = {
            name: [str(part).lower() if isinstance(part, bool) else str(part) for part in as_list(value)]
            for name, value in self.params.items()
            if value is not None
        }
        words = []
        for word in self.run:
            if (whole := _PARAM.fullmatch(word)) and whole[1] in values:
                words += values[whole[1]]
            else:
                words.append(_PARAM.sub(lambda slot: " ".join(values.get(slot[1], [slot[0]])), word))
        return words

    @model_validator(mode="after")
    def _knows_its_slots(self) -> Self:
        used = {name for word in self.run for name in _PARAM.findall(word)}
        for name in (name for name, value in self.params.items() if value is not None):
            if name in SLOTS:
                raise ValueError(
                    f"forklab fills in {{{name}}} itself. Give the entry of `params` another name"
                )
            if name not in used:
                raise ValueError(
                    f"`params` has '{name}', which would change nothing, because `run` has no {{{name}}}. "
                    f"{suggest(name, sorted(used - set(SLOTS)))}"
                )
        shown = " ".join(redact_words(self.words()))
        for name, value in self.params.items():
            hidden = any(isinstance(part, str) and part not in shown for part in as_list(value))
            if hidden or redact_value({name: value}) != {name: value}:
                raise ValueError(
                    f"'{name}' looks like a secret, and `params` are shown in reports and in arms' names. "
                    "Pass it in the environment, or write it into `run`"
                )
        if not self.words():
            raise ValueError("`params` leaves nothing of `run`. Name a program")
        for name in _unknown_slots(self.words()):
            if name not in self.own_slots:
                known = suggest(f"{{{name}}}", [f"{{{slot}}}" for slot in (*SLOTS, *self.params)])
                raise ValueError(
                    f"`run` has {{{name}}}, which forklab does not fill in. {known} "
                    "Give it a value under `params`. "
                    f"If the program itself reads it, add `own_slots: [{name}]`"
                )
        return self


def _unknown_slots(words: Sequence[str]) -> Iterator[str]:
    """Names in braces, except where a shell, a template or a line of code gives them a meaning."""
    for at, word in enumerate(words):
        program, flag = words[max(at - 2, 0)], word.partition("=")[0] if "=" in word else ""
        if _SHELL.search(program) and re.fullmatch(r"-[a-z]*c", words[at - 1]):
            with suppress(ValueError):  # The shell will report a line that cannot be split.
                yield from _unknown_slots(shlex.split(word))
            continue
        is_text = bool(re.search(r"[\s\"]", word) or _TAKES_BRACES.search(f"{words[at - 1]} {flag}"))
        is_text |= any(map(_CODE_TOOL.search, words[max(at - 3, 0) : at]))
        for name in _SLOT.findall(word):
            is_variable = re.search(rf"(?<![\w{{-]){name}(?![\w}}])", word) and is_text
            misspelt = difflib.get_close_matches(name.lower(), SLOTS, cutoff=0.75)
            if name not in SLOTS and not is_variable and (misspelt or not is_text):
                yield name


_Arguments = Annotated[
    tuple[str, ...], BeforeValidator(_as_arguments, json_schema_input_type=list[str] | str)
]
_OUR_VLLM_FLAGS = ("--host", "--port", "--uds", "--model", "--served-model-name", "--api-key", "--config")


class Vllm(Spec):
    """vLLM as the sampler of evals."""

    command: Unkeyed[Annotated[_Arguments, Field(min_length=1)]] = ("vllm",)
    """The program, such as `~/envs/vllm/bin/vllm`. `serve` and the checkpoint's folder are added to it."""
    args: _Arguments = ()
    """More flags for `vllm serve`. They are part of the replies' keys."""
    timeout: Unkeyed[Positive] = 900
    """Seconds to wait for the server to start, and for each reply."""

    @field_validator("command")
    @classmethod
    def _only_the_program(cls, command: tuple[str, ...]) -> tuple[str, ...]:
        if "serve" in command:
            raise ValueError("forklab adds `serve` itself; give only the program, and any flags under `args`")
        return command

    @field_validator("args")
    @classmethod
    def _none_of_ours(cls, args: tuple[str, ...]) -> tuple[str, ...]:
        for flag in (word.partition("=")[0].replace("_", "-") for word in args):
            if flag in _OUR_VLLM_FLAGS:
                raise ValueError(f"{flag} could change which model is served, or where; remove it")
        return args

    def program(self) -> list[str]:
        first = sys.executable if self.command[0] == "{python}" else os.path.expanduser(self.command[0])  # noqa: PTH111
        return [first, *self.command[1:]]

    def check_tools(self, folder: Path) -> None:
        program = self.program()[0]
        if not shutil.which(folder / program if "/" in program else program):
            raise InputError(f"there is no program '{program}'. Install vLLM, or give its path as `command`.")


def _as_vllm(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


VllmField = Annotated[Vllm | None, BeforeValidator(_as_vllm, json_schema_input_type=Vllm | bool | None)]
