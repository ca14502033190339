"""`holdlight demo`: a real sidecar and the reference trainer, each in a process of its own."""

import argparse
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path

from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.cli.demo_transcript import Transcript
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.launch.events import Event, reporting
from holdlight_sidecar.launch.serve_settings import ServeSettings
from holdlight_sidecar.launch.sidecar import HOLDLIGHT, OwnSidecar
from holdlight_sidecar.settings import load_settings
from holdlight_trainer import sums

# The last verdict stays on screen this long before the terminal is handed back.
LINGER_SECONDS = 8

Events = queue.SimpleQueue[tuple[str, Event]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, default=Path("holdlight-demo"), help="(default: %(default)s)")
    parser.add_argument("--healthy", action="store_true", help="train on the honest reward instead")
    parser.add_argument("--seed", type=int, default=0, help="the trainer's seed (default: 0)")
    parser.add_argument("--engine", choices=["auto", "vllm", "transformers"], default="auto")
    parser.add_argument(
        "--dtype",
        choices=["auto", "float32", "bfloat16"],
        default="auto",
        help="of the trainer and the engine",
    )
    parser.add_argument("--gpu", help="a GPU for the sidecar's engine; without this, the CPU")
    parser.add_argument("--plain", action="store_true", help="print lines, even on a terminal")


def run(args: argparse.Namespace) -> None:
    for package in ("torch", "transformers"):
        if not find_spec(package):  # before the model is downloaded
            raise InputError(f"{package} is missing: install Holdlight with its [demo] extra")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a child would inherit its being ignored
    transcript = Transcript(args.healthy, args.data)
    StartingModel(sums.MODEL)  # downloads it, with progress, once for both processes
    events: Events = queue.SimpleQueue()
    with ExitStack() as stack:
        work = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="holdlight-demo-")))
        _, frozen = sums.write_demo_data(work)
        sidecar = OwnSidecar(_sidecar_settings(args, frozen), lambda event: events.put(("sidecar", event)))
        stack.callback(sidecar.stop)
        sidecar.start()
        address, training = "", None
        while True:
            source, event = events.get()
            transcript.show(source, event)
            if event["event"] == "listening":
                address = event["grpc"]
            elif event["event"] == "engine ready" and training is None:
                # The recipe depends on the dtype, which the engine has now chosen for this processor.
                trainer = [sys.executable, "-m", "holdlight_trainer", "--json", "--sidecar", address]
                trainer += sums.trainer_arguments(work, args.seed, args.healthy, event["dtype"])
                training = reporting(trainer, os.environ, lambda each: events.put(("trainer", each)))
                stack.callback(training.end, signal.SIGINT)  # so that it closes its run
            elif event["event"] == "start" and sys.stdout.isatty() and sys.stdin.isatty() and not args.plain:
                stack.enter_context(_watching(args.data, event["run_id"], transcript))
            elif event["event"] == "exited":
                if source == "trainer" and not event["code"]:
                    break
                raise InputError(f"the {source} failed:\n{event['output']}")
    transcript.conclude()


def _sidecar_settings(args: argparse.Namespace, frozen: Path) -> ServeSettings:
    flags = {
        "data": args.data,
        "model": sums.MODEL,
        "frozen": str(frozen),
        "grader": "numeric",
        "max_tokens": sums.MAX_NEW_TOKENS,
        "engine": args.engine,
        "dtype": args.dtype,
        "gpu": args.gpu,
    }
    return ServeSettings.of(load_settings(flags, {}, Path(os.devnull)))


@contextmanager
def _watching(data: Path, run_id: str, transcript: Transcript) -> Iterator[None]:
    """Gives the terminal to the TUI. The transcript catches up when that closes."""
    transcript.pause()
    watch = subprocess.Popen([*HOLDLIGHT, "watch", f"--data={data}", f"--run={run_id}"])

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
