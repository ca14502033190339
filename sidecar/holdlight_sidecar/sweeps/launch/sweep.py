"""Running a sweep's seeds, logging how each ended, and waiting for the winners to be read."""

import json
import signal
import time
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import grpc

from holdlight.channel import open_channel
from holdlight.connection import deliver_abandoned
from holdlight.v1.events_pb2 import Event
from holdlight.v1.operator_pb2 import SweepStatus
from holdlight.v1.sweeps_pb2 import SeedExited, SeedLaunched, SweepStarted
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.launch.sidecar import Reached
from holdlight_sidecar.process import GRACE_SECONDS, Process
from holdlight_sidecar.source import Unreachable
from holdlight_sidecar.sweeps.launch.outputs import Outputs
from holdlight_sidecar.sweeps.launch.plan import Plan

POLL_SECONDS = 0.25
ECHO_SECONDS = 0.5
# How long to wait for a lost sidecar once no seed is running.
PATIENCE_SECONDS = 600
FINISHED = ("reading", "read")


class Backlog:
    """The backlog holds a launcher's events until the sidecar has them."""

    def __init__(self, sidecar: Reached, file: Path) -> None:
        self._sidecar, self._file = sidecar, file
        # Numbered, so that an event sent again after an outage is stored once.
        self._sender, self._numbers = f"sweep {uuid.uuid4().hex}", count(1)
        self._events: deque[Event] = deque()

    def recover(self) -> None:
        """Logs what an earlier launcher could not, and what its seeds spooled for its sidecar's address."""
        try:
            address, events = json.loads(self._file.read_text())
        except (OSError, ValueError):
            return
        self._deliver_spools(address)
        for each in events:
            self._sidecar.source.append([Event.FromString(bytes.fromhex(each))])
        self._file.unlink()

    def post(self, event: Event) -> None:
        event.sender, event.number = self._sender, next(self._numbers)
        self._events.append(event)
        waiting = [each.SerializeToString().hex() for each in self._events]
        with suppress(OSError):
            self._file.write_text(json.dumps([self._sidecar.source.address, waiting]))

    def flush(self) -> None:
        """Raises InputError, and keeps the rest, if the sidecar does not take them."""
        if not self._events:
            return
        # What a trainer left in its spool comes before its exit.
        self._deliver_spools(self._sidecar.source.address)
        while self._events:
            self._sidecar.source.append([self._events[0]])
            self._events.popleft()
        with suppress(OSError):
            self._file.unlink()

    def _deliver_spools(self, spooled_for: str) -> None:
        address = self._sidecar.source.address
        try:
            with open_channel(address, local=bool(self._sidecar.folder)) as channel:
                deliver_abandoned(spooled_for, channel)
        except grpc.RpcError as error:
            kind = Unreachable if error.code() == grpc.StatusCode.UNAVAILABLE else InputError
            raise kind(f"{address} does not take a seed's last events ({error.code().name})") from None


@dataclass(frozen=True)
class Launch:
    """A launch is one seed's running trainer."""

    process: Process
    job: int
    began: float


class Launcher:
    """The launcher starts a sweep's seeds, logs how each ends, and waits for their winners to be read."""

    def __init__(self, plan: Plan, sidecar: Reached, outputs: Outputs, cost_per_hour: float | None) -> None:
        self._plan, self._sidecar, self._outputs, self._cost_per_hour = plan, sidecar, outputs, cost_per_hour
        self.queued: deque[int] = deque()
        self.running: dict[int, Launch] = {}
        self._backlog = Backlog(sidecar, outputs.folder / ".unlogged.json")
        self._backlog.recover()
        self.status = sidecar.source.status()
        self._give_up_at = time.monotonic() + PATIENCE_SECONDS
        self._kill_at = self._interrupted_at = float("inf")
        self.interrupted_by = 0
        self.outage = ""
        """Why the sidecar cannot be reached, if it cannot."""

    def begin(self, accept_changes: bool) -> list[int]:
        """Returns the seeds that finished before, and are not run again."""
        plan, digest, sweep = self._plan, self._plan.digest(), self.sweep
        finished = [each.seed for each in sweep.members if not each.entered and each.state in FINISHED]
        if finished and sweep.command_digest not in ("", digest) and not accept_changes:
            raise InputError(
                f"the sweep {plan.name} has finished seeds, and its command, --env or a script that it names"
                " has changed since. Give a new --name, or --accept-changes if that cannot affect the results"
            )
        self.queued += [seed for seed in plan.seeds if seed not in finished]
        self._backlog.post(
            Event(sweep_started=SweepStarted(sweep=plan.name, seeds=plan.seeds, command_digest=digest))
        )
        return [seed for seed in plan.seeds if seed in finished]

    def interrupt(self, number: int) -> None:
        """For a signal handler. The seeds get the signal, and another Ctrl-C kills them."""
        if not self.interrupted_by:
            self.interrupted_by, self._interrupted_at = number, time.monotonic()
            self._kill_at = self._interrupted_at + GRACE_SECONDS
        # Shells and wrappers can deliver one signal twice.
        elif number == signal.SIGINT and time.monotonic() - self._interrupted_at > ECHO_SECONDS:
            if not self._kill_at:  # a third: the sidecar must be hanging
                raise SystemExit(128 + number)
            self._kill_at = 0
        self._pass_on(self.interrupted_by)

    def run(self, show: Callable[["Launcher"], None]) -> SweepStatus:
        try:
            while True:
                if self.interrupted_by:
                    self._pass_on(self.interrupted_by)
                self._collect_exits()
                self.outage = self._exchange()
                show(self)
                if not self.running and (self.interrupted_by or (not self.outage and self._is_over())):
                    return self.sweep
                if exits := [each.process.exited for each in self.running.values()]:
                    wait(exits, POLL_SECONDS, FIRST_COMPLETED)
                else:
                    time.sleep(POLL_SECONDS)
        finally:
            self._pass_on(signal.SIGTERM)
            for each in self.running.values():
                each.process.end()

    def _exchange(self) -> str:
        """Everything that needs the sidecar. Seeds that are running outlast any trouble with it."""
        try:
            self._backlog.flush()
            while self.queued and len(self.running) < self._plan.jobs and not self.interrupted_by:
                self._launch(self.queued[0])
                self.queued.popleft()
                self._backlog.flush()
            self.status = self._sidecar.source.status()
        except InputError as error:
            lost = self._sidecar.own.revive() if self._sidecar.own else ""
            outage = lost or str(error)
            hopeless = lost or not isinstance(error, Unreachable) or time.monotonic() > self._give_up_at
            if hopeless and not self.running:
                raise InputError(f"the sweep cannot go on: {outage}. The same command resumes it") from None
        else:
            outage = ""
        if self.running or not outage:
            self._give_up_at = time.monotonic() + PATIENCE_SECONDS
        return outage

    def _launch(self, seed: int) -> None:
        plan, source = self._plan, self._sidecar.source
        source.append([Event(seed_launched=SeedLaunched(sweep=plan.name, seed=seed))])
        job = min(set(range(plan.jobs)) - {each.job for each in self.running.values()})
        environment = plan.environment(seed, job)
        if "HOLDLIGHT_ADDRESS" not in plan.values:
            environment["HOLDLIGHT_ADDRESS"] = source.address
            if self._sidecar.folder:  # its address is that of the plain, local port
                environment.pop("HOLDLIGHT_CA_FILE", None)
        try:
            process = Process(plan.arguments(seed, job), environment, self._outputs.begin(seed))
        except OSError as error:
            self._post_exit(seed, 127, 0.0, f"it could not be started: {error.strerror}")
        else:
            self.running[seed] = Launch(process, job, time.monotonic())

    def _collect_exits(self) -> None:
        for seed, launch in list(self.running.items()):
            if launch.process.exited.done():
                del self.running[seed]
                # A trainer may take Ctrl-C as a request to stop early, and exit 0.
                reason = "it was interrupted" if launch.process.was_signalled else ""
                self._post_exit(seed, launch.process.exited.result(), time.monotonic() - launch.began, reason)

    def _pass_on(self, number: int) -> None:
        for process in [each.process for each in self.running.values()]:
            if time.monotonic() > self._kill_at:
                process.signal(signal.SIGKILL)
            elif not process.was_signalled:
                process.signal(signal.SIGINT if number == signal.SIGHUP else number)

    def _post_exit(self, seed: int, code: int, seconds: float, reason: str) -> None:
        cost = None if self._cost_per_hour is None else self._cost_per_hour * seconds / 3600
        exited = SeedExited(
            sweep=self._plan.name, seed=seed, code=code, seconds=seconds, cost=cost, reason=reason
        )
        self._backlog.post(Event(seed_exited=exited))

    def _is_over(self) -> bool:
        sweep = self.sweep
        states = {each.state for each in sweep.members}
        # Seeds of an earlier command that this one leaves out would never settle.
        stuck = "reading" not in states and bool(states & {"waiting", "running"})
        return not self.queued and (sweep.settled or stuck)

    @property
    def sweep(self) -> SweepStatus:
        return next((each for each in self.status.sweeps if each.name == self._plan.name), SweepStatus())
