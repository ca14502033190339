"""A real `holdlight serve` in a process of its own."""

import json
import signal
import subprocess
import sys
import time
from urllib.request import ProxyHandler, build_opener

import pytest

from holdlight_sidecar.source import open_source


def eventually(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


class Sidecar:
    def __init__(self, folder, *flags):
        folder.mkdir(parents=True, exist_ok=True)
        self.data, self.output = folder / "data", folder / "sidecar.jsonl"
        self.address = self.metrics_address = "127.0.0.1:0"
        self.flags = list(map(str, flags))
        self.process = None

    def start(self):
        """A restart keeps the addresses."""
        command = [sys.executable, "-m", "holdlight_sidecar", "serve", "--log-json", "--data", self.data]
        command += ["--listen", self.address, "--metrics", self.metrics_address, *self.flags]
        with self.output.open("w") as output:
            self.process = subprocess.Popen(command, stderr=output, cwd=self.data.parent)
        listening = self.wait_to_say("listening")
        self.address, self.metrics_address = listening["grpc"], listening["metrics"]
        return self

    def wait_to_say(self, event, timeout=240):
        def said():
            assert self.process.poll() is None, self.output.read_text()
            lines = [line for line in self.output.read_text().splitlines(True) if line.endswith("}\n")]
            return next((entry for entry in map(json.loads, lines) if entry["event"] == event), None)

        return eventually(said, timeout)

    def stop(self, how=signal.SIGTERM):
        if self.process and self.process.poll() is None:
            self.process.send_signal(how)
            self.process.wait(60)

    def sql(self, sql, *parameters):
        with open_source(self.data) as source:
            return source.query(sql, parameters).to_pylist()

    def steps(self, run_id, kind):
        sql = "SELECT step FROM events WHERE run_id = ? AND kind = ? ORDER BY seq"
        return [row["step"] for row in self.sql(sql, run_id, kind)]

    def status(self, run_id):
        with open_source(self.data) as source:
            return next(run for run in source.status().runs if run.id == run_id)

    def metrics(self):
        with build_opener(ProxyHandler({})).open(f"http://{self.metrics_address}/metrics") as reply:
            return reply.read().decode()


@pytest.fixture(scope="session", autouse=True)
def private_state(tmp_path_factory):
    """Tests get their own tokens and spool, and no client finds a developer's sidecar."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("HOLDLIGHT_ADDRESS", "127.0.0.1:0")
        yield


@pytest.fixture
def sidecar(tmp_path):
    """Call it with flags to start a sidecar. Each one is killed after the test."""
    started = []

    def start(*flags):
        started.append(Sidecar(tmp_path / f"sidecar-{len(started)}", *flags))
        return started[-1].start()

    yield start
    for each in started:
        each.stop(signal.SIGKILL)


@pytest.fixture(scope="module")
def shared_sidecar(tmp_path_factory, private_state):
    """One with no model. Each file has its own, so that no test depends on the files that ran before it."""
    running = Sidecar(tmp_path_factory.mktemp("shared-sidecar")).start()
    yield running
    running.stop(signal.SIGKILL)
