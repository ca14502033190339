"""The loop that reads: take the next job from the log, carry it out, log how it ended."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import structlog

from holdlight.v1 import events_pb2 as events
from holdlight.v1.sweeps_pb2 import RequestsTimed
from holdlight_sidecar.child import ChildDied, ChildError, ChildTimeout
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.journal import Journal
from holdlight_sidecar.log.writer import WriteFailed
from holdlight_sidecar.reads.engines.interface import Description, ReadingEngine
from holdlight_sidecar.reads.failure import BadCheckpoint, ReadFailed
from holdlight_sidecar.reads.sampling import Order, Sampling
from holdlight_sidecar.reads.starting_model import StartingModel
from holdlight_sidecar.reads.store import CheckpointStore
from holdlight_sidecar.reads.weights import Weights, checkpoint_weights, starting_weights
from holdlight_sidecar.runs.schedule import Job, next_job
from holdlight_sidecar.runs.state import Checkpoint, ReadLog, RunState
from holdlight_sidecar.runs.winners import samples_to_reuse

RETRY_SECONDS = (1, 5)

logger = structlog.get_logger()


class Stopped(Exception):
    """The sidecar is stopping. An unfinished read stays so, and resumes after the restart."""


@dataclass
class Reader:
    journal: Journal
    start: StartingModel
    store: CheckpointStore
    engine: ReadingEngine
    sampling: Sampling
    declare: Callable[[Description], events.ProtocolDeclared]

    def __post_init__(self) -> None:
        self._stopping = threading.Event()
        self._files = ThreadPoolExecutor(1, thread_name_prefix="checkpoint-files")

    def run(self) -> None:
        """Returns once stopped. Raises InputError if the engine cannot start at all."""
        try:
            self._first_start()
            while True:
                try:
                    self._take_turn()
                except WriteFailed:
                    self._pause(1)
        except Stopped:
            return

    def stop(self) -> None:
        self._stopping.set()
        self.engine.stop()
        self.sampling.stop()
        with self.journal.changed:
            self.journal.changed.notify_all()

    def _first_start(self) -> None:
        self._files.submit(lambda: self.start.digest)
        try:
            description = self.engine.describe()
        except ChildError as error:
            self._pause(0)
            raise InputError(f"the engine did not start: {error}; see {self.engine.output}") from None
        self._protocol = self.declare(description)
        logger.info(
            "engine ready", engine=description.engine, dtype=description.dtype, protocol=self._protocol.id
        )
        if description.too_long:
            logger.warning("some cases do not fit in the model's context", unscorable=description.too_long)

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
                self.journal.changed.wait_for(lambda: state.agenda_seq > seen or self._stopping.is_set())
        self._pause(0)
        if job and job.task == "time":
            self._time(job)
        elif job:
            self._carry_out(job)
        elif not idle:
            self._baseline("")

    def _carry_out(self, job: Job) -> None:
        run, checkpoint = job.run, job.checkpoint
        try:
            self.start.require_same(run.info.model, "this run")
        except ReadFailed as error:
            finished = self._failed(events.ReadFinished(), error)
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
        finished.CopyFrom(read.finished or self._read(Order(read, self._protocol, prompt), None))
        if read.finished is None:
            self.journal.append(events.Event(read_finished=finished))
        finished.ClearField("seconds")
        return finished

    def _checkpoint(self, run: RunState, checkpoint: Checkpoint, *, aside: bool) -> events.ReadFinished:
        announced, protocol = checkpoint.announced, self._protocol
        if announced.failure:
            return self._failed(events.ReadFinished(), BadCheckpoint(announced.failure))
        read = checkpoint.reads.get(protocol.id) if aside else run.reading
        wanted = (protocol.id, checkpoint.id)
        if read is None or read.finished or (read.started.protocol, read.started.checkpoint_id) != wanted:
            started = events.ReadStarted(checkpoint_id=checkpoint.id, aside=aside)
            if aside or checkpoint.looks_back:
                started.extends = samples_to_reuse(self.journal.state, run, checkpoint, protocol.id)
            read = self._begin(events.Event(run_id=run.id, step=checkpoint.step, read_started=started))
        in_full = aside or checkpoint.nominated
        order = Order(read, protocol, run.prompt_of(checkpoint), run, checkpoint.step, in_full)
        return self._read(order, checkpoint)

    def _time(self, job: Job) -> None:
        """A failure leaves the candidates without a latency, and their scores stand."""
        info, protocol = job.run.info, self._protocol.id
        self._baseline(info.prompt)  # a sweep that has moved to this protocol may lack it
        read_seconds = self.journal.state.baselines[protocol, info.prompt].seconds
        seconds = {}
        try:
            self._load(self._weights(job.checkpoint))
            seconds = self.sampling.time(list(job.prompts.values()), read_seconds)
        except (ReadFailed, ChildError, InputError, OSError):
            self.engine.discard()
            self._pause(0)
            logger.warning("cannot time requests", sweep=info.sweep, see=str(self.engine.output))
        timings = (
            RequestsTimed(
                sweep=info.sweep, protocol=protocol, checkpoint_id=each, seconds=seconds.get(prompt)
            )
            for each, prompt in job.prompts.items()
        )
        self.journal.append(*(events.Event(requests_timed=each) for each in timings))

    def _weights(self, checkpoint: Checkpoint | None) -> Weights:
        if checkpoint is None or checkpoint.is_prompt:
            return starting_weights(self.start)
        self.store.check(checkpoint.announced)
        return checkpoint_weights(self.start, self.store.path(checkpoint.announced))

    def _begin(self, event: events.Event) -> ReadLog:
        event.read_started.protocol = self._protocol.id
        [record] = self.journal.append(event)
        return self.journal.state.reads[record.seq]

    def _read(self, order: Order, checkpoint: Checkpoint | None) -> events.ReadFinished:
        finished = events.ReadFinished(read_id=order.read.id, protocol=order.protocol.id)
        began = time.monotonic()
        for pause in (*RETRY_SECONDS, None):
            try:
                self._attempt(order, checkpoint, finished)
                break
            except ReadFailed as error:
                self._failed(finished, error)
                break
            except (ChildError, InputError) as error:
                self.engine.discard()
                self._pause(0)
                # An engine's own message may quote a prompt.
                cause = error if isinstance(error, ChildDied | ChildTimeout) else "it raised an error"
                logger.warning("the engine failed", cause=str(cause), see=str(self.engine.output))
                if pause is None:
                    self._failed(
                        finished, ReadFailed("engine_failed", f"the engine failed three times ({cause})")
                    )
                else:
                    self._pause(pause)
        finished.seconds = time.monotonic() - began
        return finished

    def _attempt(self, order: Order, checkpoint: Checkpoint | None, finished: events.ReadFinished) -> None:
        if checkpoint is None or checkpoint.is_prompt:
            self._load(starting_weights(self.start))
            finished.weights_digest = "" if checkpoint else self.start.digest
            self.sampling.complete(order)
            return
        began = time.monotonic()
        try:
            weights = self._weights(checkpoint)
            self._load(weights)
        except OSError as error:
            raise BadCheckpoint(f"its files cannot be read ({error.strerror})") from None
        finally:
            self.store.check(checkpoint.announced)
        finished.swap_seconds = time.monotonic() - began
        keeping = self._files.submit(self._keep, checkpoint, weights)
        try:
            self.sampling.complete(order)
        finally:
            digest = keeping.result()
        finished.weights_digest, finished.files_lost = digest or "", digest is None

    def _load(self, weights: Weights) -> None:
        self.engine.describe()  # starts it, so that a failure to start is not blamed on the checkpoint
        try:
            self.engine.load(weights)
        except ChildError as error:
            if isinstance(error, ChildDied | ChildTimeout):
                raise
            self.engine.discard()
            raise BadCheckpoint(f"the engine could not load it ({error})") from None
        # A template that writes today's date renders other prompts in a restarted engine.
        if (protocol := self.declare(self.engine.describe())) != self._protocol:
            self._protocol = protocol
            raise ReadFailed("engine_failed", "the restarted engine samples under another protocol")

    def _keep(self, checkpoint: Checkpoint, weights: Weights) -> str | None:
        """While the engine generates, make the files ours alone and hash them. None if they are lost."""
        try:
            self.store.detach(checkpoint.announced)
            return weights.digest()
        except (BadCheckpoint, OSError) as error:
            logger.warning("cannot keep a checkpoint", step=checkpoint.step, cause=str(error))
            return None

    def _failed(self, finished: events.ReadFinished, error: ReadFailed) -> events.ReadFinished:
        finished.protocol = self._protocol.id
        finished.failure_reason, finished.failure = error.reason, str(error)
        return finished

    def _pause(self, seconds: float) -> None:
        if self._stopping.wait(seconds):
            raise Stopped
