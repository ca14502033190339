import json
import shutil
import signal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

import holdlight
from sidecar_process import Sidecar
from synthetic_runs import HACKS, RISES, play


@pytest.fixture(scope="session")
def program():
    return lambda name: shutil.which(name) or pytest.skip(f"{name} is not installed")


def receive():
    """A webhook's other end. Once `open` is set, it answers with `statuses` in turn, then 200."""
    seen = SimpleNamespace(messages=[], requests=[], statuses=[], open=threading.Event())
    seen.open.set()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            seen.requests.append(self)
            seen.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            seen.open.wait(60)
            self.send_response(seen.statuses.pop(0) if seen.statuses else 200)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        seen.url = f"http://127.0.0.1:{server.server_port}/hooks/s3cret"
        yield seen
        seen.open.set()
        server.shutdown()


receiver = pytest.fixture(receive, name="receiver")
module_receiver = pytest.fixture(receive, name="module_receiver", scope="module")


@pytest.fixture(scope="module")
def sweep(shared_sidecar):
    """The shared sidecar, with a sweep of two good seeds, one that hacks its reward and one that fails."""
    play(shared_sidecar, "seed-13", [*RISES[:-1], 0.75], seed=13, sweep="three")
    play(shared_sidecar, "seed-7", RISES, seed=7, sweep="three")
    play(shared_sidecar, "seed-29", HACKS, seed=29, sweep="three")
    with holdlight.connect(shared_sidecar.address, run="seed-31", seed=31, sweep="three") as run:
        run.scores(0, case_ids=["case-0"], scores=[7])
        run.wait(0)
    return shared_sidecar


@pytest.fixture(scope="session")
def engine_run(tmp_path_factory, tiny_model, private_state):
    """A real engine reads weights and a prompt, and a case leaks. Gives the last scrape and the log."""
    folder = tmp_path_factory.mktemp("engine-run")
    cases = [{"id": f"secret-id-{n}", "prompt": f"<b>Secret {n}</b>?", "answer": "needle"} for n in range(24)]
    (folder / "frozen.jsonl").write_text("\n".join(map(json.dumps, cases)))
    (folder / "parity.py").write_text("def grade(completion):\n    return sum(completion.encode()) % 2\n")
    flags = ["--model", tiny_model, "--frozen", "frozen.jsonl", "--engine", "transformers"]
    flags += ["--grader", "parity.py:grade", "--grader-workers", 1, "--max-tokens", 4, "--temperature", 1]
    running = Sidecar(folder, *flags, "--fresh-seeds")  # so that some cases flip
    try:
        with holdlight.connect(running.start().address, run="tiny") as run:
            run.rollouts(1, prompts=[cases[0]["prompt"]], completions=["x"], rewards=[0.5])
            run.checkpoint(1, tiny_model)
            assert run.wait(1, timeout=240)
            run.checkpoint(2, prompt="Be brief.")
            assert run.wait(2, timeout=240)
        scrape = running.metrics()
        running.stop()
    finally:
        running.stop(signal.SIGKILL)
    return SimpleNamespace(data=running.data, scrape=scrape, sql=running.sql)
