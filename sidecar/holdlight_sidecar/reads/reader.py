"""The loop that reads: take the next job from the log, carry it out, log how it ended."""

from dataclasses import dataclass

from holdlight.v1 import events_pb2 as events
from holdlight.v1.sweeps_pb2 import RequestsTimed
from holdlight_sidecar.checkpoints.failure import BadCheckpoint, ReadFailed
from holdlight_sidecar.journal import Journal
from holdlight_sidecar.log.writer import WriteFailed
from holdlight_sidecar.reads.attempts import Attempts, Stopped
from holdlight_sidecar.reads.sampling import Order
from holdlight_sidecar.runs.schedule import Job, next_job
from holdlight_sidecar.runs.state import Checkpoint, ReadLog, RunState
from holdlight_sidecar.runs.winners import samples_to_reuse


@dataclass
class Reader:
    journal: Journal
    attempts: Attempts

    def run(self) -> None:
        """Returns once stopped. Raises InputError if the engine cannot start at all."""
        try:
            self.attempts.start_engine()
            while True:
                try:
                    self._take_turn()
                except WriteFailed:
                    self.attempts.pause(1)
        except Stopped:
            return

    def stop(self) -> None:
        self.attempts.stop()
        with self.journal.changed:
            self.journal.changed.notify_all()

    @property
    def _protocol(self) -> events.ProtocolDeclared:
        return self.attempts.protocol

    def _take_turn(self) -> None:
        state = self.journal.state
        if self._protocol.id not in state.protocols:
            self.journal.append(events.Event(protocol_declared=self._protocol))
        with self.journal.changed:
            job = next_job(state, self._protocol.id)
            # Spare time goes to the baseline that the first run will most likely want.
            baseline = state.baselines.get((self._protocol.id, ""))
            idle = job is None and baseline is not None and baseline.finished is not None
            seen = state.agenda_seq
            if idle:
                self.journal.changed.wait_for(
                    lambda: state.agenda_seq > seen or self.attempts.stopping.is_set()
                )
        self.attempts.pause(0)
        if job and job.task == "time":
            self._time(job)
        elif job:
            self._carry_out(job)
        elif not idle:
            self._baseline("")

    def _carry_out(self, job: Job) -> None:
        run, checkpoint = job.run, job.checkpoint
        try:
            self.attempts.start.require_same(run.info.model, "this run")
        except ReadFailed as error:
            finished = self.attempts.failed(events.ReadFinished(), error)
        else:
            if checkpoint and not job.needs_baseline:
                finished = self._checkpoint(run, checkpoint, aside=job.task == "complete")
            elif not (finished := self._baseline(run.info.prompt)).failure:
                checkpoint = None
        # Without a baseline it is the checkpoint that fails, so that a trainer waiting for it hears why.
        if checkpoint:
            finished.checkpoint_id, finished.aside = checkpoint.id, job.task == "complete"
        self.journal.append(
            events.Event(run_id=run.id, step=checkpoint.step if checkpoint else 0, read_finished=finished)
        )

    def _baseline(self, prompt: str) -> events.ReadFinished:
        """Read once for all the runs that start from the same prompt."""
        read = self.journal.state.baselines.get((self._protocol.id, prompt))
        if read is None or (read.finished and read.finished.failure):
            read = self._begin(events.Event(read_started=events.ReadStarted(prompt=prompt)))
        finished = events.ReadFinished()
        finished.CopyFrom(read.finished or self.attempts.read(Order(read, self._protocol, prompt), None))
        if read.finished is None:
            self.journal.append(events.Event(read_finished=finished))
        finished.ClearField("seconds")
        return finished

    def _checkpoint(self, run: RunState, checkpoint: Checkpoint, *, aside: bool) -> events.ReadFinished:
        announced, protocol = checkpoint.announced, self._protocol
        if announced.failure:
            return self.attempts.failed(events.ReadFinished(), BadCheckpoint(announced.failure))
        read = checkpoint.reads.get(protocol.id) if aside else run.reading
        wanted = (protocol.id, checkpoint.id)
        if read is None or read.finished or (read.started.protocol, read.started.checkpoint_id) != wanted:
            started = events.ReadStarted(checkpoint_id=checkpoint.id, aside=aside)
            if aside or checkpoint.looks_back:
                started.extends = samples_to_reuse(self.journal.state, run, checkpoint, protocol.id)
            read = self._begin(events.Event(run_id=run.id, step=checkpoint.step, read_started=started))
        in_full = aside or checkpoint.nominated
        order = Order(read, protocol, run.prompt_of(checkpoint), run, checkpoint.step, in_full)
        return self.attempts.read(order, checkpoint)

    def _time(self, job: Job) -> None:
        """A failure leaves the candidates without a latency, and their scores stand."""
        info, protocol = job.run.info, self._protocol.id
        self._baseline(info.prompt)  # a sweep that has moved to this protocol may lack it
        read_seconds = self.journal.state.baselines[protocol, info.prompt].seconds
        seconds = self.attempts.time(job.checkpoint, list(job.prompts.values()), read_seconds)
        timings = (
            RequestsTimed(
                sweep=info.sweep, protocol=protocol, checkpoint_id=each, seconds=seconds.get(prompt)
            )
            for each, prompt in job.prompts.items()
        )
        self.journal.append(*(events.Event(requests_timed=each) for each in timings))

    def _begin(self, event: events.Event) -> ReadLog:
        event.read_started.protocol = self._protocol.id
        [record] = self.journal.append(event)
        return self.journal.state.reads[record.seq]
