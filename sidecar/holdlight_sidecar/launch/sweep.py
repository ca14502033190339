"""Running a sweep's seeds, logging how each ended, and waiting for the winners to be read."""

import signal
import time
import uuid
from collections import deque
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass
from itertools import count

import grpc

from holdlight.channel import open_channel
from holdlight.connection import deliver_abandoned
from holdlight.v1.events_pb2 import Event
from holdlight.v1.operator_pb2 import StatusReply, SweepStatus
from holdlight.v1.sweeps_pb2 import SeedExited, SeedLaunched, SweepStarted
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.launch.outputs import Outputs
from holdlight_sidecar.launch.plan import Plan
from holdlight_sidecar.launch.process import GRACE_SECONDS, Process
from holdlight_sidecar.launch.sidecar import Reached

POLL_SECONDS = 0.25
# How long to wait for a lost sidecar once no seed is running.
PATIENCE_SECONDS = 600
FINISHED = ("reading", "read")


@dataclass(frozen=True)
class Launch:
    process: Process
    job: int
    began: float


@dataclass(frozen=True)
class Moment:
    status: StatusReply
    sweep: SweepStatus
    running: Mapping[int, float]
    """Seconds so far, by seed."""
    queued: Collection[int]
    outage: str
    """Why the sidecar cannot be reached, if it cannot."""


class Launcher:
    def __init__(self, plan: Plan, sidecar: Reached, outputs: Outputs, cost_per_hour: float | None) -> None:
        self._plan, self._sidecar, self._outputs, self._cost_per_hour = plan, sidecar, outputs, cost_per_hour
        self._queued: deque[int] = deque()
        self._running: dict[int, Launch] = {}
        self._unlogged: deque[Event] = deque()
        # Numbered, so that an event sent again after an outage is stored once.
        self._sender, self._numbers = f"sweep {uuid.uuid4().hex}", count(1)
        self._status = sidecar.source.status()
        self._give_up_at = time.monotonic() + PATIENCE_SECONDS
        self._kill_at = float("inf")
        self.interrupted_by = 0

    def begin(self, accept_changes: bool) -> list[int]:
        """Returns the seeds that finished before, and are not run again."""
        plan, digest, sweep = self._plan, self._plan.digest(), self._sweep()
        finished = [each.seed for each in sweep.members if not each.entered and each.state in FINISHED]
        if finished and sweep.command_digest not in ("", digest) and not accept_changes:
            raise InputError(
                f"the sweep {plan.name} has finished seeds, and its command, --env or a script that it names"
                " has changed since. Give a new --name, or --accept-changes if that cannot affect the results"
            )
        self._queued += [seed for seed in plan.seeds if seed not in finished]
        self._post(
            Event(sweep_started=SweepStarted(sweep=plan.name, seeds=plan.seeds, command_digest=digest))
        )
        return [seed for seed in plan.seeds if seed in finished]

    def interrupt(self, number: int) -> None:
        """For a signal handler. The seeds get the signal, and are killed if it comes again."""
        self._kill_at = 0 if self.interrupted_by else time.monotonic() + GRACE_SECONDS
        self.interrupted_by = self.interrupted_by or number

    def run(self, show: Callable[[Moment], None]) -> SweepStatus:
        told = False
        try:
            while True:
                if self.interrupted_by and (not told or time.monotonic() > self._kill_at):
                    self._pass_on(signal.SIGKILL if told else self.interrupted_by)
                    told = True
                self._collect_exits()
                outage = self._exchange()
                ages = {seed: time.monotonic() - each.began for seed, each in self._running.items()}
                show(Moment(self._status, self._sweep(), ages, tuple(self._queued), outage))
                if not self._running and (self.interrupted_by or (not outage and self._is_over())):
                    return self._sweep()
                if exits := [each.process.exited for each in self._running.values()]:
                    wait(exits, POLL_SECONDS, FIRST_COMPLETED)
                else:
                    time.sleep(POLL_SECONDS)
        finally:
            self._pass_on(signal.SIGTERM)
            for each in self._running.values():
                each.process.end()

    def _exchange(self) -> str:
        """Everything that needs the sidecar. Seeds that are running outlast any trouble with it."""
        try:
            self._log()
            while self._queued and len(self._running) < self._plan.jobs and not self.interrupted_by:
                self._launch(self._queued[0])
                self._queued.popleft()
                self._log()
            self._status = self._sidecar.source.status()
        except (InputError, grpc.RpcError) as error:
            lost = self._sidecar.own.revive() if self._sidecar.own else ""
            outage = lost or (str(error) if isinstance(error, InputError) else "it does not take events")
            if not self._running and (lost or time.monotonic() > self._give_up_at):
                raise InputError(
                    f"the sweep lost its sidecar: {outage}. The same command resumes it"
                ) from None
        else:
            outage = ""
        if self._running or not outage:
            self._give_up_at = time.monotonic() + PATIENCE_SECONDS
        return outage

    def _launch(self, seed: int) -> None:
        plan, source = self._plan, self._sidecar.source
        source.append([Event(seed_launched=SeedLaunched(sweep=plan.name, seed=seed))])
        job = min(set(range(plan.jobs)) - {each.job for each in self._running.values()})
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
            self._running[seed] = Launch(process, job, time.monotonic())

    def _collect_exits(self) -> None:
        for seed, launch in list(self._running.items()):
            if launch.process.exited.done():
                del self._running[seed]
                # A trainer may take Ctrl-C as a request to stop early, and exit 0.
                reason = "it was interrupted" if launch.process.was_signalled else ""
                self._post_exit(seed, launch.process.exited.result(), time.monotonic() - launch.began, reason)

    def _pass_on(self, number: int) -> None:
        for each in self._running.values():
            each.process.signal(signal.SIGINT if number == signal.SIGHUP else number)

    def _post_exit(self, seed: int, code: int, seconds: float, reason: str) -> None:
        cost = None if self._cost_per_hour is None else self._cost_per_hour * seconds / 3600
        exited = SeedExited(
            sweep=self._plan.name, seed=seed, code=code, seconds=seconds, cost=cost, reason=reason
        )
        self._post(Event(seed_exited=exited))

    def _post(self, event: Event) -> None:
        event.sender, event.number = self._sender, next(self._numbers)
        self._unlogged.append(event)

    def _log(self) -> None:
        if not self._unlogged:
            return
        # What a trainer left in its spool comes before its exit.
        address = self._sidecar.source.address
        with open_channel(address, local=bool(self._sidecar.folder)) as channel:
            deliver_abandoned(address, channel)
        while self._unlogged:
            self._sidecar.source.append([self._unlogged[0]])
            self._unlogged.popleft()

    def _is_over(self) -> bool:
        sweep = self._sweep()
        states = {each.state for each in sweep.members}
        # Seeds of an earlier command that this one leaves out would never settle.
        stuck = "reading" not in states and bool(states & {"waiting", "running"})
        return not self._queued and (sweep.settled or stuck)

    def _sweep(self) -> SweepStatus:
        return next((each for each in self._status.sweeps if each.name == self._plan.name), SweepStatus())
