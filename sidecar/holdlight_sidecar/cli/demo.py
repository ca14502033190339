"""`holdlight demo`: a real sidecar and the reference trainer, each in a process of its own."""

import argparse
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from holdlight_sidecar.cli.demo_transcript import Transcript
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.reads.starting_model import StartingModel
from holdlight_trainer import sums

# The last verdict stays on screen this long before the terminal is handed back.
LINGER_SECONDS = 8
SIDECAR = [sys.executable, "-m", "holdlight_sidecar"]

Events = queue.SimpleQueue[tuple[str, dict[str, Any]]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, default=Path("holdlight-demo"), help="(default: %(default)s)")
    parser.add_argument("--healthy", action="store_true", help="train on the honest reward instead")
    parser.add_argument("--seed", type=int, default=0, help="the trainer's seed (default: 0)")
    parser.add_argument("--engine", choices=["auto", "vllm", "transformers"], default="auto")
    parser.add_argument("--gpu", help="a GPU for the sidecar's engine; without this, the CPU")
    parser.add_argument("--plain", action="store_true", help="print lines, even on a terminal")


def run(args: argparse.Namespace) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    transcript = Transcript(args.healthy, args.data)
    StartingModel(sums.MODEL)  # downloads it, with progress, once for both processes
    events: Events = queue.SimpleQueue()
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="holdlight-demo-")))
        _, frozen = sums.write_data(work)
        stack.enter_context(_reporting("sidecar", _sidecar_command(args, frozen), events))
        while True:
            source, event = events.get()
            transcript.show(source, event)
            if event["event"] == "listening":
                trainer = [sys.executable, "-m", "holdlight_trainer", "--json", "--sidecar", event["grpc"]]
                trainer += sums.trainer_arguments(work, args.seed, args.healthy)
                stack.enter_context(_reporting("trainer", trainer, events))
            elif event["event"] == "start" and sys.stdout.isatty() and sys.stdin.isatty() and not args.plain:
                stack.enter_context(_watching(args.data, event["run_id"], transcript))
            elif event["event"] == "exited":
                if source == "trainer" and not event["code"]:
                    break
                raise InputError(f"the {source} failed:\n{event['output']}")
    transcript.conclude()


def _sidecar_command(args: argparse.Namespace, frozen: Path) -> list[str]:
    flags = {
        "config": os.devnull,
        "data": args.data,
        "model": sums.MODEL,
        "frozen": frozen,
        "grader": "numeric",
        "max-tokens": sums.MAX_NEW_TOKENS,
        "engine": args.engine,
        "gpu": args.gpu,
        "listen": "127.0.0.1:0",
        "metrics": "127.0.0.1:0",
    }
    return [*SIDECAR, "serve", "--log-json", *(f"--{name}={value}" for name, value in flags.items() if value)]


@contextmanager
def _reporting(source: str, command: Sequence[str], events: Events) -> Iterator[None]:
    """Runs a process whose JSON lines become events. Its last event is "exited", with its other output."""
    process = subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )

    def relay(output: IO[str]) -> None:
        other = []
        for line in output:
            try:
                # A progress bar can leave the line unfinished before the JSON starts.
                event = json.loads(line[line.index('{"') :])
            except ValueError:
                event = {}
            if "event" in event:
                events.put((source, event))
            else:
                other.append(line)
        events.put((source, {"event": "exited", "code": process.wait(), "output": "".join(other[-20:])}))

    threading.Thread(target=relay, args=[process.stdout], daemon=True).start()
    try:
        yield
    finally:
        process.terminate()
        process.wait()


@contextmanager
def _watching(data: Path, run_id: str, transcript: Transcript) -> Iterator[None]:
    """Gives the terminal to the TUI. The transcript catches up when that closes."""
    transcript.pause()
    watch = subprocess.Popen([*SIDECAR, "watch", f"--data={data}", f"--run={run_id}"])

    def resume_when_closed() -> None:
        watch.wait()
        transcript.resume()

    resuming = threading.Thread(target=resume_when_closed)
    resuming.start()
    try:
        yield
        with suppress(subprocess.TimeoutExpired):
            watch.wait(LINGER_SECONDS)
    finally:
        watch.send_signal(signal.SIGINT)
        resuming.join()
