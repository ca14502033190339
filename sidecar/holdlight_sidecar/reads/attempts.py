"""Getting one policy through the engine: load its weights, sample, keep its files, and retry."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import structlog

from holdlight.v1 import events_pb2 as events
from holdlight_sidecar.checkpoints.failure import BadCheckpoint, ReadFailed
from holdlight_sidecar.checkpoints.starting_model import StartingModel
from holdlight_sidecar.checkpoints.store import CheckpointStore
from holdlight_sidecar.checkpoints.weights import Weights, checkpoint_weights, starting_weights
from holdlight_sidecar.child import ChildDied, ChildError, ChildTimeout
from holdlight_sidecar.engines.interface import Description, ReadingEngine
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.reads.sampling import Order, Sampling
from holdlight_sidecar.runs.state import Checkpoint

RETRY_SECONDS = (1, 5)

logger = structlog.get_logger()


class Stopped(Exception):
    """The sidecar is stopping. An unfinished read stays so, and resumes after the restart."""


@dataclass
class Attempts:
    start: StartingModel
    store: CheckpointStore
    engine: ReadingEngine
    sampling: Sampling
    declare: Callable[[Description], events.ProtocolDeclared]

    def __post_init__(self) -> None:
        self.protocol = events.ProtocolDeclared()
        self.stopping = threading.Event()
        self._files = ThreadPoolExecutor(1, thread_name_prefix="checkpoint-files")

    def start_engine(self) -> None:
        self._files.submit(lambda: self.start.digest)
        try:
            description = self.engine.describe()
        except ChildError as error:
            self.pause(0)
            raise InputError(f"the engine did not start: {error}; see {self.engine.output}") from None
        self.protocol = self.declare(description)
        logger.info(
            "engine ready", engine=description.engine, dtype=description.dtype, protocol=self.protocol.id
        )
        if too_long := description.workloads[0].too_long:
            logger.warning("some cases do not fit in the model's context", unscorable=too_long)

    def stop(self) -> None:
        self.stopping.set()
        self.engine.stop()
        self.sampling.stop()

    def time(
        self, checkpoint: Checkpoint | None, prompts: Sequence[str], read_seconds: float
    ) -> dict[str, list[float]]:
        try:
            self._load(self._weights(checkpoint))
            return self.sampling.time(prompts, read_seconds)
        except (ReadFailed, ChildError, InputError, OSError):
            self.engine.discard()
            self.pause(0)
            logger.warning("cannot time requests", see=str(self.engine.output))
            return {}

    def _weights(self, checkpoint: Checkpoint | None) -> Weights:
        if checkpoint is None or checkpoint.is_prompt:
            return starting_weights(self.start)
        self.store.check(checkpoint.announced)
        return checkpoint_weights(self.start, self.store.path(checkpoint.announced))

    def read(self, order: Order, checkpoint: Checkpoint | None) -> events.ReadFinished:
        finished = events.ReadFinished(read_id=order.read.id, protocol=order.protocol.id)
        began = time.monotonic()
        for pause in (*RETRY_SECONDS, None):
            try:
                self._attempt(order, checkpoint, finished)
                break
            except ReadFailed as error:
                self.failed(finished, error)
                break
            except (ChildError, InputError) as error:
                self.engine.discard()
                self.pause(0)
                # An engine's own message may quote a prompt.
                cause = error if isinstance(error, ChildDied | ChildTimeout) else "it raised an error"
                logger.warning("the engine failed", cause=str(cause), see=str(self.engine.output))
                if pause is None:
                    self.failed(
                        finished, ReadFailed("engine_failed", f"the engine failed three times ({cause})")
                    )
                else:
                    self.pause(pause)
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
        if (protocol := self.declare(self.engine.describe())) != self.protocol:
            self.protocol = protocol
            raise ReadFailed("engine_failed", "the restarted engine samples under another protocol")

    def _keep(self, checkpoint: Checkpoint, weights: Weights) -> str | None:
        """While the engine generates, make the files ours alone and hash them. None if they are lost."""
        try:
            self.store.detach(checkpoint.announced)
            return weights.digest()
        except (BadCheckpoint, OSError) as error:
            logger.warning("cannot keep a checkpoint", step=checkpoint.step, cause=str(error))
            return None

    def failed(self, finished: events.ReadFinished, error: ReadFailed) -> events.ReadFinished:
        finished.protocol = self.protocol.id
        finished.failure_reason, finished.failure = error.reason, str(error)
        return finished

    def pause(self, seconds: float) -> None:
        if self.stopping.wait(seconds):
            raise Stopped
