import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest

from holdlight_sidecar.child import Child, ChildDied, ChildError, ChildTimeout
from holdlight_sidecar.errors import InputError

SERVED = """
import os, re, subprocess, time
from holdlight_sidecar.errors import InputError

class Served:
    def __init__(self, name):
        if not name:
            raise InputError("give a name")
        print("built", name, os.environ.get("COLOUR"))
    def echo(self, value): return value
    def divide(self, a, b): return a / b
    def leave(self):
        if os.fork() == 0:
            time.sleep(60)
        os._exit(3)
    def pauses(self, seconds):
        for pause in seconds:
            time.sleep(pause)
            yield pause
    def grandchild(self): return subprocess.Popen(["sleep", "60"]).pid
    def hold_the_gil(self): re.match("(a+)+b", "a" * 64)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "served.py").write_text(SERVED)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.fixture
def child(folder):
    with Child("served:Served", "one", env={"COLOUR": "red"}, output=folder / "out") as child:
        child.ready(30)
        yield child


def ends(pid):
    for _ in range(500):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.01)
    return False


def test_calls_survive_errors_and_ctrl_c(child, folder):
    with pytest.raises(ChildError, match="ZeroDivisionError"):
        child.call("divide", 1, 0, timeout=10)
    os.kill(child.pid, signal.SIGINT)
    assert child.call("echo", b"x" * 5_000_000, timeout=10) == b"x" * 5_000_000
    assert list(child.stream("pauses", [0, 0.01], timeout=10)) == [0, 0.01]
    child.send("echo", 1)
    child.send("echo", 2)
    assert [child.receive(10), child.receive(10)] == [1, 2]
    assert "built one red" in (folder / "out").read_text()


def test_the_factorys_error_reaches_the_first_call(folder):
    child = Child("served:Served", "")
    with pytest.raises(InputError, match="give a name"):
        child.call("echo", 1, timeout=30)
    assert not child.alive


def test_death_is_seen_although_a_fork_lives_on(child):
    with pytest.raises(ChildDied, match="code 3"):
        child.call("leave", timeout=10)
    with pytest.raises(ChildDied):
        child.call("echo", 1, timeout=10)


def test_a_time_out_kills_the_group(child):
    grandchild = child.call("grandchild", timeout=10)
    with pytest.raises(ChildTimeout):
        list(child.stream("pauses", [0, 60], timeout=0.1))
    assert not child.alive
    assert ends(grandchild)


def test_another_thread_can_kill(child):
    threading.Timer(0.05, child.kill).start()
    with pytest.raises(ChildDied):
        child.call("hold_the_gil")


def test_a_busy_child_does_not_outlive_a_killed_parent(folder):
    script = (
        "import time; from holdlight_sidecar.child import Child\n"
        "child = Child('served:Served', 'one'); child.ready(); child.send('hold_the_gil')\n"
        "print(child.pid, flush=True); time.sleep(60)"
    )
    with subprocess.Popen([sys.executable, "-c", script], cwd=folder, stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        parent.kill()
    assert ends(pid)
