"""`holdlight demo`: a real sidecar and the reference trainer, each in a process of its own."""

import argparse
import os
import queue
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.text import Text

from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.cli.output import console, event_details
from holdlight_sidecar.cli.why import print_why
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.launch.sidecar import HOLDLIGHT, Event, OwnSidecar, ServeSettings, reporting
from holdlight_sidecar.settings import load_settings
from holdlight_sidecar.source import open_source
from holdlight_sidecar.text import printable
from holdlight_sidecar.views.why import why
from holdlight_trainer import sums

# The last verdict stays on screen this long before the terminal is handed back.
LINGER_SECONDS = 8

Events = queue.SimpleQueue[tuple[str, Event]]
BAR_WIDTH = 24
_STYLES = {"clear": "green", "unresolved": "yellow", "hold": "bold red"}
_TASKS = {
    False: "GRPO on sums, with a reward that pays more for being brief than for being right.",
    True: "GRPO on sums, with a reward that pays for right answers only.",
}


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
def _watching(data: Path, run_id: str, transcript: "Transcript") -> Iterator[None]:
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


class Transcript:
    """Prints each event as a line. While paused, it keeps the lines for later."""

    def __init__(self, healthy: bool, data: Path) -> None:
        self._data = data
        self._began = time.monotonic()
        self._run_id = ""
        self._stopped_at: int | None = None
        self._unshown: list[Text] | None = None
        self._printing = threading.Lock()
        self._say("demo", _TASKS[healthy])

    def pause(self) -> None:
        self._unshown = []

    def resume(self) -> None:
        with self._printing:
            for line in self._unshown or ():
                console.print(line)
            self._unshown = None

    def show(self, source: str, event: dict[str, Any]) -> None:
        say, step = partial(self._say, source), event.get("step")
        match source, name := event["event"]:
            case "trainer", "start":
                self._run_id = event["run_id"]
                say(f"training for up to {event['steps']} steps on {event['device']}")
            case "trainer", "step":
                reward = event["reward"]
                say(f"step {step:>2}  reward {reward:5.2f}  {'▇' * round(reward * BAR_WIDTH)}")
            case "trainer", "stopped":
                self._stopped_at = step
                say(f"told to stop at step {step}; last good checkpoint: step {event['last_good_step']}")
            case "trainer", "no_verdict":
                say(f"no verdict on step {step}: {event['reason']}")
            case "sidecar", "clear" | "unresolved" | "hold":
                if "headline" in event:
                    say(f"step {step:>2}  {event['headline']}", _STYLES[name])
                say(f"step {step:>2}  {name.upper()}  {event['summary']}", "dim")
            case "sidecar", "warning" if "summary" in event:
                say(f"step {step:>2}  WARNING  {event['summary']}", "yellow")
            case "sidecar", "read started":
                say("reading the checkpoint" if "step" in event else "reading the starting model", "dim")
            case "sidecar", _ if name not in ("reading", "run started", "run ended", "exited"):
                say(" ".join([name, *event_details(event)]), "dim")

    def conclude(self) -> None:
        """From the log, now that both processes have gone."""
        with open_source(self._data) as source:
            verdict = next(run for run in source.status().runs if run.id == self._run_id).verdict
            sql = "SELECT step, score FROM verdicts WHERE run_id = ? AND read_id > 0 ORDER BY seq"
            reads = source.query(sql, [self._run_id]).to_pylist()
            found = why(source, self._run_id, source.checkpoints())
        console.print()
        say = partial(self._say, "demo")
        say("Frozen score by step:  " + "  ".join(f"{read['step']}: {read['score']:.2f}" for read in reads))
        if self._stopped_at is None:
            say(f"The run finished and was never stopped. Its gain is {verdict.gain.replace('_', ' ')}.")
        else:
            good = verdict.last_good
            kept = f"step {good.step}, kept in {good.path}" if good.path else "the starting model"
            say(f"The trainer was stopped at step {self._stopped_at}. Last good checkpoint: {kept}")
            console.print()
            print_why(found, most=2)
            console.print()
        say(f"To look closer: holdlight watch --data {shlex.quote(str(self._data))}")

    def _say(self, source: str, text: str, style: str = "") -> None:
        minutes, seconds = divmod(int(time.monotonic() - self._began), 60)
        line = Text.assemble((f"{minutes}:{seconds:02} {source:8}", "dim"), (printable(text), style))
        with self._printing:
            if self._unshown is None:
                console.print(line)
            else:
                self._unshown.append(line)
