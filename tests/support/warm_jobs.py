"""A process that has the libraries imported, and forks for each Slurm job that hands itself over.

A rehearsal has hundreds of jobs, and importing would be nine tenths of their cost.
"""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager


@contextmanager
def warm_jobs(environment, with_lm_eval):
    """Gives the environment in which jobs use it. With REHEARSAL_COLD set, each starts on its own."""
    if os.environ.get("REHEARSAL_COLD"):
        yield environment
        return
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "SLURM_JOB_NAME": "warm"}
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as server:
        server.bind(address := f"{folder}/socket")
        server.listen()
        words = [sys.executable, "-u", "-m", __name__, str(server.fileno()), *["lm_eval"] * with_lm_eval]
        with subprocess.Popen(words, env=environment | offline, pass_fds=[server.fileno()]) as process:
            server.close()  # If the process dies, jobs then fail and do not wait for it.
            try:
                yield environment | {"REHEARSAL_WARM": address}
            finally:
                process.kill()


def import_libraries(with_lm_eval):
    import sklearn.linear_model  # noqa: F401
    import torch._dynamo  # noqa: F401
    from transformers import AutoTokenizer, LlamaForCausalLM, Olmo2ForCausalLM  # noqa: F401

    import forklab.executors.slurm  # noqa: F401

    if with_lm_eval:
        import lm_eval.evaluator
        import lm_eval.models.huggingface
        import lm_eval.tasks

        from forklab.evals.lm_eval import _built_in

        _built_in(lm_eval.tasks.TaskManager)
    gc.freeze()


def do_job(connection):
    from submitit.core.submission import process_job

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, stream in enumerate(socket.recv_fds(connection, 1, 2)[1], start=1):
        os.dup2(stream, number)
    folder, environment = json.loads(connection.makefile().readline())
    os.environ.clear()
    os.environ.update(environment)
    try:
        process_job(folder)
        connection.sendall(b"0")
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


if __name__ == "__main__":
    import_libraries("lm_eval" in sys.argv)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(fileno=int(sys.argv[1]))
    while True:
        with listener.accept()[0] as connection:
            if not os.fork():
                do_job(connection)
