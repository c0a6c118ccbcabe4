"""The process in which math-verify runs: it reads a request per line and answers each with a line.

`symbolic.py` starts it as a script. It ends when its input closes, and so with its parent.
"""

import json
import logging
import os
import signal
import sys
import zlib
from dataclasses import replace
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

# Its list of units has letters such as t and c, so it would read 2t as 2.
_CONFIG = LatexExtractionConfig(
    normalization_config=replace(LatexExtractionConfig().normalization_config, units=False)
)


@lru_cache(maxsize=1024)
def _parse(latex: str) -> Any:
    found = parse(f"$${latex}$$", [_CONFIG], "no_fallback", "first_match", parsing_timeout=None)
    return found[0] if found else None


def equivalent(gold: str, given: str) -> bool:
    expected, stated = _parse(gold), _parse(given)
    if expected is None or stated is None or not verify(expected, stated, timeout_seconds=None):
        return False
    # math-verify takes any two very small numbers as equal, such as 2^{-98} and 2^{-99}.
    exact = [_rational(each) for each in (expected, stated)]
    return None in exact or "%" in gold + given or exact[0] == exact[1]


def canonical(latex: str) -> str | None:
    parsed = _parse(latex)
    return None if parsed is None else _canonical(parsed)


def _canonical(value: Any) -> str:
    if isinstance(value, sympy.MatrixBase):
        return f"Matrix{value.shape}({', '.join(map(_canonical, value))})"
    if isinstance(value, sympy.Expr):
        number = _rational(sympy.nsimplify(value, rational=True) if value.has(sympy.Float) else value)
        return _sampled(value) if number is None else str(number)
    parts = [_canonical(part) for part in value.args]
    if isinstance(value, sympy.FiniteSet | sympy.Union | sympy.Eq):
        parts.sort()
    return f"{type(value).__name__}({', '.join(parts)})"


def _rational(value: Any) -> Any:
    if not isinstance(value, sympy.Expr) or value.free_symbols or value.has(sympy.Float):
        return None
    number = value.doit()
    return number if getattr(number, "is_Rational", False) else None


def _sampled(value: Any) -> str:
    """Its values at two fixed points, which equal expressions share however they are written."""
    point = {each: sympy.Rational(zlib.crc32(str(each).encode()), 2**31) for each in value.free_symbols}
    values = (
        value.evalf(30, subs={each: sign * at for each, at in point.items()}).evalf(12) for sign in (1, -1)
    )
    return f"Values({', '.join(map(str, values))})"


def serve(cpu_seconds: float) -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    logging.disable(logging.WARNING)  # math-verify warns that its own time limit is off
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The default action ends the process even inside C code, where a Python handler would never run.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    # The parser builds its tables on first use, which should not count against the first answer.
    if not equivalent(r"\frac{x + \sqrt{4}}{2}", "1 + x/2"):
        sys.exit("math-verify cannot parse LaTeX.")
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            result = (equivalent if name == "equivalent" else canonical)(*arguments)
        except Exception:  # SymPy raises errors of many types on expressions that have no value.
            result = False if name == "equivalent" else None
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), file=answers, flush=True)


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    serve(float(sys.argv[1]))
