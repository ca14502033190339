"""What the benchmarks share: a real sidecar, the peers' Python, and one table of results."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent
SHARED_DATA = ROOT.parent / "shared" / "data"
GSM8K = SHARED_DATA / "frozen" / "gsm8k_test.jsonl"
HOLDLIGHT = [str(Path(sys.executable).with_name("holdlight"))]
# The loggers' own dependencies would change the project's, so `make bench` installs them apart.
PEERS_PYTHON = ROOT / ".venv-peers" / "bin" / "python"
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}


def heading(title: str) -> None:
    print(f"\n## {title}\n\n| What | Holdlight | Peer | Ratio | Target |\n| --- | --- | --- | --- | --- |")


def row(what: str, ours: str, peer: str = "", ratio: str = "", target: str = "", met: bool = True) -> None:
    print(f"| {what} | {ours} | {peer} | {ratio} | {target}{'' if met else ': **missed**'} |", flush=True)


def progress(message: str) -> None:
    print(f"… {message}", file=sys.stderr, flush=True)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def command_seconds(command: Sequence[object], repeats: int = 3) -> float:
    """The median time from launch to exit."""

    def launch() -> None:
        done = subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        if done.returncode:
            raise SystemExit(f"{command} exited with {done.returncode}: {done.stderr.decode()[-2000:]}")

    return median(seconds(launch) for _ in range(repeats))


@dataclass
class Sidecar:
    process: subprocess.Popen
    data: Path
    output: Path
    address: str = ""

    def wait_to_say(self, event: str) -> dict:
        while self.process.poll() is None:
            lines = [line for line in self.output.read_text().splitlines(True) if line.endswith("}\n")]
            if said := next((each for each in map(json.loads, lines) if each["event"] == event), None):
                return said
            time.sleep(0.01)
        raise SystemExit(f"the sidecar exited: {self.output.read_text()[-2000:]}")


@contextmanager
def serve(folder: Path, *flags: object) -> Iterator[Sidecar]:
    """`holdlight serve` on free ports, with its log in `folder/data`. This process gets its tokens."""
    folder.mkdir(parents=True, exist_ok=True)
    os.environ.update(NO_TELEMETRY, XDG_STATE_HOME=str(folder / "state"))
    data, output = folder / "data", folder / "sidecar.jsonl"
    command = [*HOLDLIGHT, "serve", "--log-json", "--data", data, "--listen", "127.0.0.1:0"]
    command += ["--metrics", "127.0.0.1:0", *flags]
    with (
        output.open("w") as said,
        subprocess.Popen(list(map(str, command)), stderr=said, cwd=folder) as process,
    ):
        try:
            sidecar = Sidecar(process, data, output)
            sidecar.address = sidecar.wait_to_say("listening")["grpc"]
            yield sidecar
        finally:
            process.terminate()
