"""The reader is the thread that takes each job from the schedule, has the engine sample it, and logs the end.

It keeps no state of its own, which is why a read resumes after a restart.
"""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import partial

import structlog

from holdlight.v1 import events_pb2 as events
from holdlight.v1.sweeps_pb2 import RequestsTimed
from holdlight_sidecar.checkpoints.keeper import Keeper
from holdlight_sidecar.checkpoints.store import CheckpointStore
from holdlight_sidecar.checkpoints.weights import Weights, checkpoint_weights, starting_weights
from holdlight_sidecar.child import ChildDied, ChildError, ChildTimeout
from holdlight_sidecar.errors import BadCheckpoint, InputError, ReadFailed
from holdlight_sidecar.journal import Journal
from holdlight_sidecar.log.reader import LogDamaged
from holdlight_sidecar.log.writer import WriteFailed
from holdlight_sidecar.reads.logged_read import EpisodesRead, GradedRead
from holdlight_sidecar.reads.sampling import HarnessTask, Task, sample_and_grade
from holdlight_sidecar.reads.setup import Reading, ReadSet, declare
from holdlight_sidecar.reads.timing import time_requests
from holdlight_sidecar.runs.schedule import Job, WantedRead, companions, is_wanted, next_job, upcoming
from holdlight_sidecar.runs.state import Checkpoint, State
from holdlight_sidecar.scores.case_scores import CaseScores
from holdlight_sidecar.sets.harness.harnesses import HarnessFailed, cases_in
from holdlight_sidecar.sets.load import FrozenSet

RETRY_SECONDS = (1, 5)
# A verdict waits for weights this small to be copied and hashed, so it can name them as the last good.
WAITED_FOR_BYTES = 2**30

logger = structlog.get_logger()


class Stopped(Exception):
    """The sidecar is stopping. An unfinished read stays so, and resumes after the restart."""


@dataclass
class _Progress:
    """How far a job has got. It outlasts a failure of the engine."""

    job: Job
    left: dict[str, WantedRead]
    reads: dict[str, GradedRead | EpisodesRead] = field(default_factory=dict)
    began: float = field(default_factory=time.monotonic)
    swap_seconds: float = 0.0
    distance_from_start: float = 0.0
    keeping: Future[str] | None = None
    """Gives the weights' digest once their files are the sidecar's alone."""
    adapter: int = 0
    """Its number in the engine, if it was loaded beside another job's."""

    @classmethod
    def of(cls, job: Job) -> "_Progress":
        return cls(job, {each.set: each for each in job.reads})


@dataclass
class _Batch:
    """The jobs that share the engine's batch. A run joins it at most once, so that others get their turn."""

    jobs: list[_Progress]
    invited: set[str]
    """The runs that have had their chance to join."""
    agenda_seq: int = 0
    """How much of the log has been searched for them."""


class Reader:
    """`run` is its thread; any other may `stop` it and look at `engine` and `protocols`."""

    def __init__(
        self,
        journal: Journal,
        store: CheckpointStore,
        keeper: Keeper,
        reading: Reading,
        keep_cases: Callable[[FrozenSet], object],
    ) -> None:
        """`keep_cases` is given the cases of a harness that shows them only in its first read."""
        self.engine = reading.engine
        self.protocols: dict[str, str] = {}
        """The id of each set's protocol, once the engine has started."""
        self._journal, self._store, self._start = journal, store, reading.start
        self._sets = {each.name: each for each in reading.sets}
        self._declared: dict[str, events.ProtocolDeclared] = {}
        self._stopping = threading.Event()
        self._keeper, self._keep_cases = keeper, keep_cases

    def run(self) -> None:
        """Returns once stopped. Raises InputError if the engine cannot start at all."""
        try:
            self._start_engine()
            while True:
                try:
                    self._take_turn()
                except WriteFailed:
                    self.engine.discard()
                    self._pause(1)
        except Stopped:
            return

    def stop(self) -> None:
        self._stopping.set()
        self.engine.stop()
        for each in self._sets.values():
            if isinstance(each, ReadSet):
                each.graders.close()  # a judge can be waiting out a rate limit
        self._journal.wake()

    def _start_engine(self) -> None:
        threading.Thread(target=lambda: self._start.digest, daemon=True).start()
        try:
            description = self.engine.describe()
        except ChildError as error:
            self._pause(0)
            raise InputError(f"the engine did not start: {error}; see {self.engine.output}") from None
        self._declare()
        protocols = " ".join(self.protocols.values())
        logger.info("engine ready", engine=description.engine, dtype=description.dtype, protocol=protocols)
        for name, prompts in zip(self._sets, description.workloads, strict=True):
            if prompts.too_long:
                logger.warning(
                    "some cases do not fit in the model's context", set=name, unscorable=prompts.too_long
                )

    def _declare(self) -> None:
        self._declared = declare(list(self._sets.values()), self.engine.describe(), self._start.digest)
        self.protocols = {name: protocol.id for name, protocol in self._declared.items()}

    def _take_turn(self) -> None:
        for new in self._journal.snapshot(
            lambda state: [p for p in self._declared.values() if p.id not in state.protocols]
        ):
            self._journal.append(events.Event(protocol_declared=new))
        job, seen = self._journal.snapshot(self._choose)
        try:
            self._pause(0)
            if job is None:
                self._journal.wait_until(lambda state: state.agenda_seq > seen or self._stopping.is_set())
            elif job.task == "time":
                self._time(job)
            else:
                self._read(job)
        finally:
            self._store.unpin()

    def _choose(self, state: State) -> tuple[Job | None, int]:
        """The chosen checkpoint is pinned within the snapshot, so that no release can take its files."""
        if (job := next_job(state, self.protocols)) and job.checkpoint:
            self._store.pin(job.checkpoint.announced)
        return job, state.agenda_seq

    def _read(self, job: Job) -> None:
        """Carry out a job. Others may join its batch, and after a failure those go on in their own turns."""
        progress, invited = _Progress.of(job), {job.run_id}
        for pause in (*RETRY_SECONDS, None):
            try:
                self._attempt(_Batch([progress], invited))
                return
            except ReadFailed as error:
                failure = error
            except LogDamaged as error:
                failure = ReadFailed("log_damaged", str(error))
            except (ChildError, InputError) as error:
                self.engine.discard()
                self._pause(0)
                # An engine's own message may quote a prompt.
                cause = error if isinstance(error, ChildDied | ChildTimeout) else "it raised an error"
                logger.warning("the engine failed", cause=str(cause), see=str(self.engine.output))
                if pause is not None:
                    self._pause(pause)
                    continue
                failure = ReadFailed("engine_failed", f"the engine failed three times ({cause})")
            except (Stopped, WriteFailed):
                raise
            except Exception:
                logger.exception("reading failed")
                self.engine.discard()
                failure = ReadFailed("internal_error", "the sidecar's own log has the error")
            break
        for name in list(progress.left):
            self._finish(progress, name, failure)

    def _attempt(self, batch: _Batch) -> None:
        [first] = batch.jobs
        self._do_without_the_engine(first)
        if not first.left:
            return
        self._load(first)

        def is_any_wanted(state: State) -> bool:
            return any(progress.left and is_wanted(state, progress.job) for progress in batch.jobs)

        still_wanted = partial(self._journal.snapshot, is_any_wanted)
        sample_and_grade(self.engine, self._tasks(first), still_wanted, partial(self._look_ahead, batch))

    def _look_ahead(self, batch: _Batch) -> list[Task | HarnessTask]:
        """The tasks of other runs' jobs that join the batch. The next weights are fetched meanwhile."""

        def find(state: State) -> tuple[list[Job], Checkpoint | None]:
            if batch.agenda_seq == state.agenda_seq:
                return [], None
            batch.agenda_seq, first = state.agenda_seq, batch.jobs[0].job
            jobs = [
                job for job in companions(state, self.protocols, first) if job.run_id not in batch.invited
            ]
            for checkpoint in filter(None, (job.checkpoint for job in jobs)):
                self._store.pin(checkpoint.announced)
            return jobs, upcoming(state, first)

        jobs, following = self._journal.snapshot(find)
        if following:
            self._keeper.prefetch(following)
        batch.invited.update(job.run_id for job in jobs)
        joined = list(filter(self._load_beside, map(_Progress.of, jobs)))
        batch.jobs += joined
        for progress in joined:
            self._do_without_the_engine(progress)
        return [task for progress in joined for task in self._tasks(progress)]

    def _load_beside(self, progress: _Progress) -> bool:
        """Whether a job's policy is now in the engine too. If not, it waits for its own turn."""
        checkpoint, began = progress.job.checkpoint, time.monotonic()
        if checkpoint is None or checkpoint.is_prompt:
            return True
        if not all(isinstance(self._sets[name], ReadSet) for name in progress.left):
            return False  # a harness is served the loaded weights
        try:
            weights = checkpoint_weights(self._start, self._store.path(checkpoint.announced))
            self._store.check(checkpoint.announced)
            progress.adapter = self.engine.load_beside(weights)
            self._store.check(checkpoint.announced)
        except (ReadFailed, OSError):
            return False
        if progress.adapter:
            progress.swap_seconds = time.monotonic() - began
            progress.keeping = self._keeper.secure(checkpoint, weights.digest)
        return bool(progress.adapter)

    def _do_without_the_engine(self, progress: _Progress) -> None:
        """Begin a job's reads, and finish those that need no new sample."""
        job = progress.job
        if job.task != "regrade":
            self._start.require_same(job.info.model, "this run")
            if job.checkpoint and job.checkpoint.announced.failure:
                raise BadCheckpoint(job.checkpoint.announced.failure)
        for name, wanted in list(progress.left.items()):
            if not (wanted.under_way and wanted.under_way.finished):
                read = progress.reads[name] = progress.reads.get(name) or self._begin(job, wanted)
                if isinstance(read, GradedRead):
                    read.regrade()
                # A read that a restart cut short at its very end still needs its weights hashed and kept.
                if read.needs_engine() or (job.checkpoint and not wanted.regrades):
                    continue
            self._finish(progress, name)

    def _begin(self, job: Job, wanted: WantedRead) -> GradedRead | EpisodesRead:
        read_set, protocol = self._sets[wanted.set], self.protocols[wanted.set]
        if isinstance(read_set, ReadSet):
            return GradedRead(self._journal, job, wanted, read_set, protocol)
        return EpisodesRead(self._journal, job, wanted, read_set, protocol)

    def _tasks(self, progress: _Progress) -> list[Task | HarnessTask]:
        reads = [progress.reads[name] for name in progress.left]
        graded = sorted((read for read in reads if isinstance(read, GradedRead)), key=_most_tokens)
        tasks: list[Task | HarnessTask] = [
            read.task(partial(self._finish, progress, read.set.name), progress.adapter) for read in graded
        ]
        for read in (each for each in reads if isinstance(each, EpisodesRead)):
            if read.needs_engine():
                take, fail = partial(self._take, progress, read), partial(self._fail, progress, read)
                tasks.append(read.task(take, fail))
            else:
                self._finish(progress, read.set.name)
        return tasks

    def _take(self, progress: _Progress, read: EpisodesRead, episodes: CaseScores) -> None:
        if self._journal.snapshot(lambda state: read.set.fingerprint not in state.frozen_sets):
            self._keep_cases(read.set.stored_as(cases_in(episodes.samples)))
        read.log(episodes.samples)
        self._finish(progress, read.set.name)

    def _fail(self, progress: _Progress, read: EpisodesRead, failure: HarnessFailed) -> None:
        self._pause(0)
        logger.warning(str(failure), set=read.set.name, see=str(read.set.folders), detail=failure.detail)
        self._finish(progress, read.set.name, ReadFailed("harness_failed", str(failure)))

    def _load(self, progress: _Progress) -> None:
        checkpoint, began = progress.job.checkpoint, time.monotonic()
        weights = self._load_weights(checkpoint)
        if checkpoint and not checkpoint.is_prompt:
            progress.swap_seconds = time.monotonic() - began
            progress.keeping = progress.keeping or self._keeper.secure(checkpoint, weights.digest)
            if not (weights.is_adapter or progress.job.info.model):
                progress.distance_from_start = self._start.distance_to(weights.tensors)

    def _load_weights(self, checkpoint: Checkpoint | None) -> Weights:
        if checkpoint is None or checkpoint.is_prompt:
            return self._swap(starting_weights(self._start))
        try:
            self._store.check(checkpoint.announced)
            return self._swap(checkpoint_weights(self._start, self._store.path(checkpoint.announced)))
        except OSError as error:
            raise BadCheckpoint(f"its files cannot be read ({error.strerror})") from None
        finally:
            self._store.check(checkpoint.announced)

    def _swap(self, weights: Weights) -> Weights:
        self.engine.describe()  # starts it, so that a failure to start is not blamed on the checkpoint
        try:
            self.engine.load(weights)
        except ChildError as error:
            if isinstance(error, ChildDied | ChildTimeout):
                raise
            self.engine.discard()
            raise BadCheckpoint(f"the engine could not load it ({error})") from None
        before = self.protocols
        self._declare()
        if self.protocols != before:  # an endpoint may have begun to answer with another model
            raise ReadFailed("engine_failed", "the restarted engine samples under another protocol")
        return weights

    def _finish(self, progress: _Progress, name: str, failure: ReadFailed | None = None) -> None:
        """Log the end of one set's read, which calls for its verdict."""
        job, wanted, read = progress.job, progress.left.pop(name), progress.reads.get(name)
        finished = events.ReadFinished(set=name, protocol=read.protocol if read else self.protocols[name])
        if read:
            finished.read_id, finished.seconds = read.id, time.monotonic() - progress.began
            finished.groups.extend(events.CaseGroup(sampled=ids[0], skipped=ids[1:]) for ids in read.groups)
        elif wanted.under_way and not failure:
            finished.read_id = wanted.under_way.id
        if failure:
            finished.failure_reason, finished.failure = failure.reason, str(failure)
        elif progress.keeping and job.checkpoint:
            # Only its digest shows whether a nominee is an earlier policy, or the same as another winner.
            must_wait = job.checkpoint.nominated or job.task != "judge"
            if must_wait or job.checkpoint.files.size <= WAITED_FOR_BYTES or progress.keeping.done():
                finished.weights_digest = progress.keeping.result()
            finished.swap_seconds, progress.swap_seconds = progress.swap_seconds, 0.0
            finished.distance_from_start = progress.distance_from_start
        elif job.checkpoint is None:
            finished.weights_digest = self._start.digest
        if read and job.checkpoint is None:  # the shared baseline ends once, and once more for each run
            self._journal.append(events.Event(read_finished=finished))
            finished.ClearField("seconds")
        if job.run_id:
            checkpoint = (job.waiting if failure else None) or job.checkpoint
            finished.checkpoint_id, finished.aside = (
                checkpoint.id if checkpoint else 0,
                job.task == "complete",
            )
            step = checkpoint.step if checkpoint else 0
            self._journal.append(events.Event(run_id=job.run_id, step=step, read_finished=finished))

    def _time(self, job: Job) -> None:
        """A failure leaves the candidates without a latency, and their scores stand."""
        [baseline] = job.reads
        target, protocol = self._sets[baseline.set], self.protocols[baseline.set]
        assert isinstance(target, ReadSet)  # the schedule times no harness
        if not (baseline.under_way and baseline.under_way.finished):
            self._read(replace(job, task="baseline", run_id="", checkpoint=None))
        read = self._journal.snapshot(lambda state: state.baselines.get((protocol, job.info.prompt)))
        seconds: dict[str, Sequence[float]] = {}
        try:
            self._load_weights(job.checkpoint)
            prompts = list(job.prompts.values())
            seconds |= time_requests(
                self.engine, target.cases, target.sampling, prompts, read.seconds if read else 0
            )
        except (ReadFailed, ChildError, InputError):
            self.engine.discard()
            self._pause(0)
            logger.warning("cannot time requests", see=str(self.engine.output))
        timings = (
            RequestsTimed(
                sweep=job.info.sweep, protocol=protocol, checkpoint_id=each, seconds=seconds.get(prompt)
            )
            for each, prompt in job.prompts.items()
        )
        self._journal.append(*(events.Event(requests_timed=each) for each in timings))

    def _pause(self, seconds: float) -> None:
        if self._stopping.wait(seconds):
            raise Stopped


def _most_tokens(read: GradedRead) -> int:
    """Quick sets go first, so that their verdicts do not wait behind a long one."""
    return len(read.set.cases) * read.set.sampling.samples * read.set.sampling.max_tokens
