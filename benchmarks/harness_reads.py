"""A harness read against the same Inspect task on a bare, warm vLLM server, and on one started for the read.

    python benchmarks/harness_reads.py

The model is the tiny agent of examples/inspect_agent.py. Generating costs it almost nothing, so whatever the
sidecar adds to each read and each request counts in full. Holdlight's time runs from `run.checkpoint` to the
verdict. The bare server's is that of `inspect eval` alone, with the checkpoint already loaded.
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from urllib.request import ProxyHandler, build_opener

import holdlight
from harness import NO_TELEMETRY, ROOT, heading, progress, row, seconds, serve
from holdlight_sidecar.engines.placement import engine_environment
from holdlight_sidecar.engines.settings import EngineSettings
from holdlight_sidecar.scores.files import read_output
from holdlight_sidecar.scores.harness_logs import HarnessOptions

TARGET = 1.10
PYTHON = ROOT / ".venv-harness/bin/python"
TASK = ROOT / "examples/inspect_tasks/calculator.py"
MAX_TOKENS, CACHE_BYTES = 32, 100_000_000


def save_agent(folder: Path, checkpoints: int) -> list[Path]:
    """The starting model, then checkpoints a step apart, so that each read really swaps weights."""
    sys.path.append(str(ROOT / "examples"))
    from tiny_agent import TinyAgent
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    agent, saved = TinyAgent(), []
    agent.learn_the_tool()
    for step in range(checkpoints + 1):
        saved.append(agent.save(folder / f"step-{step}"))
        agent.train_step(uses_tool=True)
    return saved


@contextmanager
def vllm_server(model: Path) -> Iterator[str]:
    """`vllm serve` with the sidecar's own options, once it answers. Gives its URL."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = (
        f"--host 127.0.0.1 --port {port} --served-model-name checkpoint --dtype float32 --enforce-eager"
        f" --no-enable-chunked-prefill --kv-cache-memory-bytes {CACHE_BYTES} --enable-auto-tool-choice"
        " --tool-call-parser hermes --disable-uvicorn-access-log --disable-log-stats"
    )
    command = [Path(sys.executable).with_name("vllm"), "serve", model, *flags.split()]
    environment = os.environ | engine_environment(EngineSettings())
    del environment["VLLM_ENABLE_V1_MULTIPROCESSING"]  # a server always has its engine in another process
    output = model.with_name("vllm.log")
    with (
        output.open("w") as said,
        subprocess.Popen(command, env=environment, stdout=said, stderr=said, process_group=0) as server,
    ):
        try:
            while True:
                if server.poll() is not None:
                    raise SystemExit(f"vllm serve exited: {output.read_text()[-2000:]}")
                with suppress(OSError):
                    build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/health").close()
                    break
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)


def inspect_eval(url: str, cases: int, logs: Path) -> tuple[float, float]:
    """The seconds and the score of Inspect's own command, with the options that the sidecar gives it."""
    flags = (
        f"--model openai-api/bare/checkpoint -T cases={cases} --temperature 0 --max-tokens {MAX_TOKENS}"
        " --max-connections 64 --display plain --no-log-realtime --ctl-server false"
    )
    command = [PYTHON, "-m", "inspect_ai", "eval", TASK.name, "--log-dir", logs, *flags.split()]
    environment = os.environ | {"BARE_BASE_URL": url, "BARE_API_KEY": "none", "no_proxy": "127.0.0.1"}
    took = seconds(
        lambda: subprocess.run(
            command, cwd=TASK.parent, env=environment, check=True, stdout=subprocess.DEVNULL
        )
    )
    means = read_output(logs, HarnessOptions()).means
    return took, sum(means.values()) / len(means)


def measure(folder: Path, cases: int, repeats: int) -> None:
    progress("training the agent")
    start, *checkpoints = save_agent(folder, repeats + 1)
    task = {"inspect": str(TASK), "python": str(PYTHON), "task_args": {"cases": cases}}
    flags = [f"--model={start}", f"--max-tokens={MAX_TOKENS}", "--dtype=float32"]
    flags += [f"--vllm-option=kv_cache_memory_bytes={CACHE_BYTES}", "--sets", json.dumps({"agent": task})]
    progress("starting the sidecar")
    with serve(folder / "sidecar", *flags) as sidecar, holdlight.connect(sidecar.address, run="timed") as run:

        def read(step: int) -> tuple[float, float]:
            began = time.perf_counter()
            run.checkpoint(step, checkpoints[step - 1])
            score = run.wait(step).score
            return time.perf_counter() - began, score

        run.wait(0)
        read(1)  # The first swap includes the trial that shows swaps to be exact.
        progress("starting a server for one checkpoint")
        began = time.perf_counter()
        with vllm_server(checkpoints[0]) as url:
            cold = time.perf_counter() - began + inspect_eval(url, cases, folder / "logs-0")[0]
            ours, bare = [], []
            for step in range(1, repeats + 1):  # in turns, so that both meet the same load
                progress(f"read {step} of {repeats}")
                ours.append(read(step + 1))
                bare.append(inspect_eval(url, cases, folder / f"logs-{step}"))
    (our_time, our_score), (warm, bare_score) = (
        map(median, zip(*each, strict=True)) for each in (ours, bare)
    )
    heading(f"A harness read: {cases} episodes of four requests, median of {repeats}")
    ratio = our_time / warm
    row(
        "A bare, warm server",
        f"{our_time:.1f} s",
        f"{warm:.1f} s",
        f"{ratio:.2f}",
        f"{TARGET:.2f}",
        ratio <= TARGET,
    )
    row(
        "A server started for the checkpoint, once",
        f"{our_time:.1f} s",
        f"{cold:.1f} s",
        f"{our_time / cold:.2f}",
    )
    row("Score", f"{our_score:.3f}", f"{bare_score:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=80)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    os.environ.update(NO_TELEMETRY)
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), args.cases, args.repeats)
