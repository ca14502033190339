"""A sweep's progress on stderr: a live table on a terminal, and elsewhere a line for each change."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from holdlight.v1.operator_pb2 import MemberStatus, RunStatus, SweepStatus
from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.launch.events import Event
from holdlight_sidecar.process import GRACE_SECONDS
from holdlight_sidecar.runs.read_fold import NOMINATED
from holdlight_sidecar.sweeps.launch.outputs import Outputs
from holdlight_sidecar.sweeps.launch.sweep import Snapshot
from holdlight_sidecar.text import printable

HEARTBEAT_SECONDS = 60
_SAID_HERE = ("hold", "seed exited", "duplicate runs")
_DOING = {"reading": "its winner is being read", "read": "done", "waiting": "not launched"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Ctrl-C ends a `tee` before the seeds have saved. Rich would exit here."""
        self.quiet = True


progress_console = _Console(stderr=True, markup=False, highlight=False, emoji=False)


class SweepProgress:
    """This shows how a running sweep is getting on."""

    def __init__(self) -> None:
        self._began = self._beat_at = time.monotonic()
        self._said: dict[object, str] = {}
        self._live = Live(console=progress_console, transient=True, auto_refresh=False)

    def say(self, text: str, style: str = "") -> None:
        line = Text.assemble((f"{_clock(time.monotonic() - self._began)}  ", "dim"), (printable(text), style))
        # A terminal that has gone must not end the seeds.
        with suppress(OSError):
            progress_console.print(line, soft_wrap=True)

    def hear_sidecar(self, event: Event) -> None:
        if event["event"].startswith("starting the") or event["event"] == "engine ready":
            self.say(f"sidecar: {event['event']}", "dim")
        elif event.get("level") in ("warning", "error") and event["event"] not in _SAID_HERE:
            details = (f"{k}={v}" for k, v in event.items() if k not in ("event", "level", "timestamp"))
            self.say(" ".join([f"sidecar: {event['event']}", *details]), "yellow")

    @contextmanager
    def showing(self, outputs: Outputs) -> Iterator[None]:
        self._outputs = outputs
        self._live.start()
        try:
            yield
        finally:
            with suppress(OSError):
                self._live.stop()

    def show(self, snapshot: Snapshot) -> None:
        if self._is_new("outage", snapshot.outage and "out") and snapshot.outage:
            self.say(
                f"The sidecar is away ({snapshot.outage}). Running seeds go on, and keep their events.",
                "yellow",
            )
        if snapshot.stopping and snapshot.running and self._is_new("stopping", "said"):
            self.say(f"Stopping. Seeds have {GRACE_SECONDS} s to save; Ctrl-C again kills them.", "yellow")
        for sentence in snapshot.sweep.duplicates:
            if self._is_new(sentence, "said"):
                self.say(sentence, "bold red")
        runs = {run.id: run for run in snapshot.status.runs}
        table = Table("seed", "state", "time", "step", "latest read", box=None, pad_edge=False)
        beat = not progress_console.is_terminal and time.monotonic() - self._beat_at > HEARTBEAT_SECONDS
        self._beat_at = time.monotonic() if beat else self._beat_at
        for member in (each for each in snapshot.sweep.members if not each.entered):
            seed, run = member.seed, runs.get(member.run_id, RunStatus())
            doing, read = _doing(member, snapshot), _latest_read(run)
            if doing != "queued" and self._is_new(seed, doing):
                self._announce(member, doing, snapshot.stopping)
            elif beat and seed in snapshot.running:
                self.say(f"seed {seed}: {doing}, at step {run.step}")
            held = STATE_NAMES[run.verdict.state] == "hold"
            if read and self._is_new((seed, "read"), read) and (held or not progress_console.is_terminal):
                self.say(
                    f"seed {seed}: {read}" + (f". {run.verdict.summary}" if held else ""),
                    "bold red" if held else "",
                )
            age = _clock(snapshot.running[seed]) if seed in snapshot.running else ""
            table.add_row(*map(Text, [str(seed), doing, age, str(run.step or ""), read]))
        states = {each.state for each in snapshot.sweep.members}
        timing = "read" in states and states <= {"read", "failed"} and not snapshot.sweep.settled
        if timing and not (snapshot.running or snapshot.queued) and self._is_new("timing", "said"):
            self.say("Timing each winner's requests, one at a time.")
        if snapshot.sweep.HasField("cost"):
            table.caption = f"cost so far: {snapshot.sweep.cost:,.2f}"
        with suppress(OSError):
            self._live.update(table, refresh=True)

    def conclude(self, sweep: SweepStatus) -> None:
        seeds = [each for each in sweep.members if not each.entered]
        cost = f", cost {sweep.cost:,.2f}" if sweep.HasField("cost") else ""
        self.say(
            f"{sum(each.state == 'read' for each in seeds)} of {len(seeds)} seeds done."
            f" Trainer time {_clock(sweep.run_seconds)}{cost}."
        )

    def _announce(self, member: MemberStatus, doing: str, stopping: bool) -> None:
        if doing != "failed" or stopping:
            self.say(f"seed {member.seed}: {member.reason if doing == 'failed' else doing}")
            return
        tail = "".join(f"\n    {line}" for line in self._outputs.tail(member.seed))
        self.say(f"seed {member.seed} failed: {member.reason}", "bold red")
        self.say(f"{self._outputs.file(member.seed)} " + (f"ends:{tail}" if tail else "is empty"))

    def _is_new(self, key: object, value: str) -> bool:
        before, self._said[key] = self._said.get(key), value
        return before != value


def _doing(member: MemberStatus, snapshot: Snapshot) -> str:
    if member.seed in snapshot.queued:
        return "queued"
    if member.seed in snapshot.running:
        return "running" if member.run_id else "started"
    return _DOING.get(member.state, member.state)


def _latest_read(run: RunStatus) -> str:
    if not (run.reads or run.failed_reads):
        return ""
    if run.verdict.reason == NOMINATED and STATE_NAMES[run.verdict.state] != "hold":
        return "nominated an earlier policy"
    score = f"{run.verdict.score.value:.3f}" if run.verdict.HasField("score") else "no score"
    return f"{score} at step {run.verdict.step}, {STATE_NAMES[run.verdict.state]}"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
