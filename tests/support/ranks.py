"""Runs code in real processes: ranks that form a process group on loopback, and scripts."""

import atexit
import contextlib
import datetime
import multiprocessing
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = Path(__file__).parents[2]
# Processes are forked from a server that has done the slow imports. It sees only the environment.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
multiprocessing.set_forkserver_preload(["tests.support.preload"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _main(rank, size, folder, port, backend, function, args):
    os.environ.update(
        RANK=str(rank),
        LOCAL_RANK=str(rank),
        WORLD_SIZE=str(size),
        LOCAL_WORLD_SIZE=str(size),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=str(port),
    )
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    timeout = datetime.timedelta(seconds=90)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, size, rank)
    torch.save(function(rank, size, *args), f"{folder}/{rank}")
    dist.barrier()
    dist.destroy_process_group()


def on_ranks(size, function, *args, backend="gloo", timeout=150):
    """Return each rank's result of `function(rank, size, *args)`."""
    with tempfile.TemporaryDirectory() as folder:
        job = torch.multiprocessing.start_processes(
            _main,
            (size, folder, free_port(), backend, function, args),
            nprocs=size,
            join=False,
            start_method="forkserver",
        )
        deadline = time.monotonic() + timeout
        try:
            while not job.join(timeout=1):
                assert time.monotonic() < deadline, "the ranks hang"
        finally:
            for process in job.processes:
                process.kill()
        return [torch.load(f"{folder}/{rank}", weights_only=False) for rank in range(size)]


@contextlib.contextmanager
def started(*args, **env):
    """Start Python with `args`, and end it and its children when the block ends."""
    process = subprocess.Popen(
        [sys.executable, *map(str, args)],
        env={**os.environ, "PYTHONPATH": str(ROOT), **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def run_python(*args, fails=False, timeout=240, **env):
    with started(*args, **env) as process:
        output, _ = process.communicate(timeout=timeout)
    assert (process.returncode != 0) == fails, output
    return output


def _script_main(script, args, output):
    os.setsid()
    with open(output, "w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = [str(script), *map(str, args)]
    sys.path.insert(0, str(Path(script).parent))
    multiprocessing.set_start_method(None, force=True)
    try:
        runpy.run_path(str(script), run_name="__main__")
    finally:
        atexit._run_exitfuncs()


def run_script(script, *args, fails=False, timeout=240):
    """Like `run_python`, but seconds faster, because torch and Lightning are already imported."""
    with tempfile.NamedTemporaryFile("r") as file:
        context = multiprocessing.get_context("forkserver")
        process = context.Process(target=_script_main, args=(script, args, file.name))
        process.start()
        try:
            process.join(timeout)
            code = process.exitcode
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output = file.read()
    assert code is not None, f"the script hangs: {output}"
    assert (code != 0) == fails, output
    return output


class Collectives(TorchDispatchMode):
    """Counts the collectives that reach torch's dispatcher, whichever function started them."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if any(hasattr(kind, "placements") for kind in types):
            return NotImplemented  # let a DTensor unwrap, so that its own collectives show
        self.count += "c10d" in func.namespace and "wait" not in str(func)
        return func(*args, **(kwargs or {}))
