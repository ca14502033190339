"""How a trainer ended reaches the sidecar, and its own handling of the end is left as it was."""

import signal
import subprocess
import sys

import pytest

from holdlight.spool import Spool
from holdlight.v1 import trainer_pb2 as wire

CONNECT = "run = holdlight.connect('127.0.0.1:0', run='ending')\nrun.checkpoint(1, prompt='last')\n"
TERMINATE = "os.kill(os.getpid(), signal.SIGTERM)\n"
HANDLE = "signal.signal(signal.SIGTERM, handler := lambda *_: print('saved', flush=True))\n"
# A call into C that no signal interrupts, like a collective whose peer has gone.
STUCK = (
    "lock, libc = ctypes.create_string_buffer(64), ctypes.CDLL(None)\n"
    "threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGTERM]).start()\n"
    "libc.pthread_mutex_lock(lock), libc.pthread_mutex_lock(lock)\n"
)
WORKER = (
    "worker = multiprocessing.get_context('fork').Process(target=time.sleep, args=[60])\n"
    "worker.start(), worker.terminate(), worker.join()\n"
    "assert worker.exitcode == -signal.SIGTERM\n"
)
ENDINGS = {
    "finishes": (CONNECT, 0, ""),
    "exits with 0": (CONNECT + "with run: sys.exit(0)", 0, ""),
    "raises in the block": (CONNECT + "with run: 1 / 0", 1, "ZeroDivisionError"),
    "raises uncaught": (CONNECT + "raise MemoryError('a secret')", 1, "MemoryError"),
    "closes in finally": (CONNECT + "try: {}[0]\nfinally: run.close()", 1, "KeyError"),
    "is terminated": (CONNECT + TERMINATE, -signal.SIGTERM, "SIGTERM"),
    "is terminated while stuck": (CONNECT + STUCK, -signal.SIGTERM, "SIGTERM"),
    "handled it before": (
        HANDLE + CONNECT + TERMINATE + "assert signal.getsignal(signal.SIGTERM) is handler",
        0,
        "SIGTERM",
    ),
    "handles it later": (CONNECT + HANDLE + TERMINATE, 0, "SIGTERM"),
    "terminates a worker": (CONNECT + WORKER, 0, ""),
    "is terminated after a fork": (CONNECT + WORKER + TERMINATE, -signal.SIGTERM, "SIGTERM"),
}


@pytest.mark.parametrize(("script", "code", "failure"), ENDINGS.values(), ids=ENDINGS)
def test_a_trainer_that(script, code, failure, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    imports = "import ctypes, multiprocessing, os, signal, sys, threading, time, holdlight\n"
    done = subprocess.run([sys.executable, "-c", imports + script], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout) == (code, b"saved\n" if HANDLE in script else b""), done.stderr
    [spool] = Spool.abandoned("127.0.0.1:0")
    checkpoint, end = (wire.Upload.FromString(spool.load(number)) for number in spool.numbers())
    spool.release()
    assert (checkpoint.checkpoint.prompt, end.HasField("end"), end.end.failure) == ("last", True, failure)
