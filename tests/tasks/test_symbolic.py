import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from forklab.tasks import symbolic
from forklab.tasks.answers import given_answer, is_correct

TOWER = "9^{9^{9^{9}}}"


@pytest.fixture
def short_limit(monkeypatch):
    symbolic.stop_server()
    monkeypatch.setattr(symbolic, "CPU_SECONDS", 1.0)
    yield
    symbolic.stop_server()


def script(text):
    return [sys.executable, "-c", f"from forklab.tasks.answers import is_correct\n{text}"]


def test_an_endless_sum_in_a_thread_is_wrong_and_logged_and_the_others_are_unharmed(short_limit, caplog):
    replies = [TOWER, *(f"{n} + z" for n in range(8))]
    with ThreadPoolExecutor(4) as pool:
        verdicts = list(pool.map(lambda reply: is_correct("z + 3", f"\\boxed{{{reply}}}"), replies))
    assert verdicts == [reply == "3 + z" for reply in replies]
    assert given_answer("z + 3", f"\\boxed{{{TOWER}}}") is None
    assert is_correct(TOWER, f"\\boxed{{{TOWER}}}")
    assert [TOWER in message for message in caplog.messages] == [True]


def test_forked_daemons_each_get_their_own_answers():
    code = """
import multiprocessing
assert is_correct("z + 1", "1 + z")
with multiprocessing.get_context("fork").Pool(2) as pool:
    verdicts = pool.starmap(is_correct, [("z + 7", f"{n} + z") for n in range(20)])
print([n for n, right in enumerate(verdicts) if right])
assert is_correct("z + 2", "2 + z")
"""
    done = subprocess.run(script(code), capture_output=True, text=True, check=True)
    assert (done.stdout, done.stderr) == ("[7]\n", "")


@pytest.mark.parametrize("then", ["input()", f"is_correct('z + 1', '{TOWER}')"], ids=["idle", "busy"])
def test_the_server_ends_when_its_parent_is_killed(then):
    code = f"""
from forklab.tasks import symbolic
symbolic.CPU_SECONDS = 2.0
print(is_correct("z + 1", "1 + z"), flush=True)
{then}
"""
    with subprocess.Popen(script(code), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"True\n"
        (server,) = psutil.Process(parent.pid).children()
        while then != "input()" and server.cpu_percent(0.05) == 0:
            pass
        parent.kill()
    for _ in range(600):
        with contextlib.suppress(psutil.TimeoutExpired):
            server.wait(0.1)
        with contextlib.suppress(psutil.NoSuchProcess):
            if server.status() != psutil.STATUS_ZOMBIE:
                continue
        return
    server.kill()
    pytest.fail("The server outlived its parent.")


def test_plain_answers_and_reading_rows_start_nothing():
    code = r"""
import sys, psutil
from forklab.tasks.problems import problem_from_fields
problem_from_fields({"question": "q", "answer": r"So \boxed{\sqrt{2}}"}, "1")
assert is_correct("1/2", r"\boxed{\frac{1}{2}\text{ cm}}") and not is_correct("4", r"\boxed{5}")
print(psutil.Process().children(), "sympy" in sys.modules)
"""
    assert subprocess.check_output(script(code), text=True) == "[] False\n"
