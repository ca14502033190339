"""`holdlight sweep`: run a trainer once for each seed, and end with the report."""

import argparse
import math
import os
import re
import shlex
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from holdlight.v1.operator_pb2 import MemberStatus, RunStatus, SweepStatus
from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.cli.arguments import add_preference_arguments, preferences
from holdlight_sidecar.cli.output import console, event_details
from holdlight_sidecar.cli.report import sweep_document
from holdlight_sidecar.cli.settings import add_settings_arguments, read_settings, refuse_unused_settings
from holdlight_sidecar.engines.placement import gpus_in_both, require_allotted
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.launch.sidecar import Event, Reached, reach_sidecar
from holdlight_sidecar.process import GRACE_SECONDS
from holdlight_sidecar.reports.formats import json_format, terminal
from holdlight_sidecar.runs.read_fold import NOMINATED
from holdlight_sidecar.runs.state import NO_ENGINE
from holdlight_sidecar.settings import Settings
from holdlight_sidecar.sweeps.launch.outputs import Outputs
from holdlight_sidecar.sweeps.launch.plan import Plan, default_name, parse_pairs, parse_seeds, share_gpus
from holdlight_sidecar.sweeps.launch.sweep import Launcher
from holdlight_sidecar.sweeps.shipping import record_proposal
from holdlight_sidecar.text import printable

HEARTBEAT_SECONDS = 60
_SAID_HERE = ("hold", "seed exited", "duplicate runs")
_DOING = {"reading": "its winner is being read", "read": "done", "waiting": "not launched"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "holdlight sweep --seeds 7,13,29 [options] -- COMMAND"
    add = parser.add_argument
    add("--seeds", required=True, help="at least three, for a report that can say whether a gain reproduces")
    add("--name", help="the sweep's name; the same one resumes it (default: after the command's script)")
    add("--jobs", type=int, metavar="N", help="seeds at a time (default: all, or as many as have GPUs)")
    add("--env", action="append", default=[], metavar="NAME=VALUE", help="set a variable; repeatable")
    add(
        "--env-from",
        action="append",
        default=[],
        metavar="NAME=VARIABLE",
        help="set one from another, for a secret: OPENAI_API_KEY=KEY_{seed}; repeatable",
    )
    add("--trainer-gpus", metavar="0,1,2", help="GPUs to share out among the seeds that are running")
    add("--gpus-per-seed", type=int, default=1, metavar="N", help="of those, for each seed (default: 1)")
    add("--cost-per-hour", type=float, metavar="PRICE", help="of one running seed, for the total")
    add("--accept-changes", action="store_true", help="keep finished seeds although the command has changed")
    add(
        "--logs", type=Path, metavar="DIR", help="for the seeds' output (default: sweeps/ in the data folder)"
    )
    add("--connect", metavar="ADDR", help="a running sidecar's address")
    add("--json", action="store_true", help="print the report as one JSON object")
    add(
        "trainer",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="run with no shell; {seed} and {job}, from 0, are filled in, here and in --env and --env-from",
    )
    add_preference_arguments(parser)
    add_settings_arguments(parser)


def run(args: argparse.Namespace) -> int:
    settings, progress = read_settings(args), SweepProgress()
    plan = _plan(args, settings)
    preferences(args)  # refused now, and not after the last seed
    _on_signals(lambda number: sys.exit(128 + number))
    with reach_sidecar(settings, args.connect, progress.hear_sidecar, as_before=True) as sidecar:
        if not sidecar.own:
            refuse_unused_settings(args, sidecar.source.address)
        where = ["--data", str(settings.data)] if sidecar.folder else ["--connect", sidecar.source.address]
        logs = args.logs or (sidecar.folder.path / "sweeps" if sidecar.folder else Path("holdlight-sweeps"))
        outputs = Outputs(logs / plan.name, plan.secrets())
        with outputs.claim(), progress.showing(outputs):
            launcher = Launcher(plan, sidecar, outputs, args.cost_per_hour)
            finished = launcher.begin(args.accept_changes)
            progress.say(f"Sweep {plan.name}. The seeds' output is in {outputs.folder}")
            progress.say(f"To look closer: {shlex.join(['holdlight', 'watch', *where])}", "dim")
            if sidecar.source.status().engine == NO_ENGINE:
                progress.say("The sidecar has no --model, so the trainer must submit scores.", "yellow")
            if finished:
                progress.say(f"Finished before, and not run again: seeds {', '.join(map(str, finished))}")
            _on_signals(launcher.interrupt)
            sweep = launcher.run(progress.show)
            _on_signals(lambda number: sys.exit(128 + number))
        progress.conclude(sweep)
        if launcher.interrupted_by:
            progress.say("Interrupted. The same command resumes the sweep.")
            return 128 + launcher.interrupted_by
        if any(each.state == "read" for each in sweep.members) or args.json:
            _report(args, settings, sidecar, sweep, where)
    return int(any(each.state != "read" for each in sweep.members if not each.entered))


def _plan(args: argparse.Namespace, settings: Settings) -> Plan:
    seeds, command = parse_seeds(args.seeds), args.trainer[args.trainer[:1] == ["--"] :]
    if not command:
        raise InputError(
            "give the trainer's command, as in: --seeds 7,13,29 -- python train.py --seed {seed}"
        )
    name = args.name or default_name(command)
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise InputError(f"--name {name}: it names a folder too, so use up to 100 letters, digits, . _ and -")
    if args.cost_per_hour is not None and not 0 <= args.cost_per_hour < math.inf:
        raise InputError(f"--cost-per-hour {args.cost_per_hour:g}: give a price from 0 up")
    gpus = share_gpus(args.trainer_gpus, args.gpus_per_seed) if args.trainer_gpus else []
    jobs = len(gpus or seeds) if args.jobs is None else args.jobs
    if jobs < 1 or (gpus and jobs > len(gpus)):
        raise InputError(f"--jobs {jobs}: give at least 1, and no more than --trainer-gpus has GPUs for")
    if gpus:
        require_allotted("--trainer-gpus", args.trainer_gpus)
    shared = gpus_in_both(args.trainer_gpus, settings.gpu) if gpus and settings.gpu else []
    if shared and not settings.gpu_memory_share:
        raise InputError(
            f"--trainer-gpus: GPU {min(shared)} is the sidecar's; leave it out, or give --gpu-memory-share"
        )
    values, copies = parse_pairs("--env", args.env), parse_pairs("--env-from", args.env_from)
    plan = Plan(name, seeds, command, min(jobs, len(seeds)), dict(os.environ), values, copies, gpus)
    plan.require_runnable()
    return plan


def _on_signals(handle: Callable[[int], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Under nohup a hang-up is to be ignored.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda caught, _: handle(caught))


def _report(
    args: argparse.Namespace, settings: Settings, sidecar: Reached, sweep: SweepStatus, where: list[str]
) -> None:
    chosen = preferences(args)
    record_proposal(settings.data, None if sidecar.folder else sidecar.source.address, sweep.name, chosen)
    with progress_console.status("Reading the log"):
        document = sweep_document(sidecar.source, sweep.name, where, chosen)
    if args.json:
        print(json_format.render(document), end="")
    else:
        terminal.show(document, console)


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
            self.say(" ".join([f"sidecar: {event['event']}", *event_details(event)]), "yellow")

    @contextmanager
    def showing(self, outputs: Outputs) -> Iterator[None]:
        self._outputs = outputs
        self._live.start()
        try:
            yield
        finally:
            with suppress(OSError):
                self._live.stop()

    def show(self, launcher: Launcher) -> None:
        if self._is_new("outage", launcher.outage and "out") and launcher.outage:
            away = f"The sidecar is away ({launcher.outage}). Running seeds go on, and keep their events."
            self.say(away, "yellow")
        if launcher.interrupted_by and launcher.running and self._is_new("stopping", "said"):
            self.say(f"Stopping. Seeds have {GRACE_SECONDS} s to save; Ctrl-C again kills them.", "yellow")
        for sentence in launcher.sweep.duplicates:
            if self._is_new(sentence, "said"):
                self.say(sentence, "bold red")
        runs = {run.id: run for run in launcher.status.runs}
        table = Table("seed", "state", "time", "step", "latest read", box=None, pad_edge=False)
        beat = not progress_console.is_terminal and time.monotonic() - self._beat_at > HEARTBEAT_SECONDS
        self._beat_at = time.monotonic() if beat else self._beat_at
        for member in (each for each in launcher.sweep.members if not each.entered):
            seed, run = member.seed, runs.get(member.run_id, RunStatus())
            doing, read = _doing(member, launcher), _latest_read(run)
            if doing != "queued" and self._is_new(seed, doing):
                self._announce(member, doing, bool(launcher.interrupted_by))
            elif beat and seed in launcher.running:
                self.say(f"seed {seed}: {doing}, at step {run.step}")
            held = STATE_NAMES[run.verdict.state] == "hold"
            if read and self._is_new((seed, "read"), read) and (held or not progress_console.is_terminal):
                headline, style = (f". {run.verdict.headline}", "bold red") if held else ("", "")
                self.say(f"seed {seed}: {read}{headline}", style)
            age = _clock(time.monotonic() - launcher.running[seed].began) if seed in launcher.running else ""
            table.add_row(*map(Text, [str(seed), doing, age, str(run.step or ""), read]))
        states = {each.state for each in launcher.sweep.members}
        timing = "read" in states and states <= {"read", "failed"} and not launcher.sweep.settled
        if timing and not (launcher.running or launcher.queued) and self._is_new("timing", "said"):
            self.say("Timing each winner's requests, one at a time.")
        if launcher.sweep.HasField("cost"):
            table.caption = f"cost so far: {launcher.sweep.cost:,.2f}"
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


def _doing(member: MemberStatus, launcher: Launcher) -> str:
    if member.seed in launcher.queued:
        return "queued"
    if member.seed in launcher.running:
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
