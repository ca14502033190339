"""The pool as one sampler. It is a child process, since Ray ends a driver that loses its cluster."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.interface import Description, Draw, EngineSpec, Sample
from holdlight_sidecar.engines.pool.link import Cluster
from holdlight_sidecar.engines.pool.pool_state import Board, Job, Load
from holdlight_sidecar.engines.pool.shards import Shards
from holdlight_sidecar.engines.pool.weight_transfer import checkpoint_parcel, model_parcel
from holdlight_sidecar.engines.pool.worker_slot import Seat
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets.case import Prompt

REPORT_SECONDS = 1.0
# How long the first worker waits for the rest, so that a disagreement stops the start.
MUSTER_SECONDS = 120
MOST_LOSSES = 3


class Pool:
    """An InputError means that the pool is at fault, and any other error that the weights are."""

    def __init__(self, spec: EngineSpec, prompts: Sequence[Prompt]) -> None:
        self._settings = spec.settings
        self._cluster = Cluster(spec.settings)
        self._start = Load(spec.start, model_parcel(spec))
        self._board = Board(self._start)
        for _ in range(spec.settings.ray_workers):
            seat = Seat(self._board, self._cluster, spec, prompts, self._start)
            threading.Thread(target=seat.keep_filled, daemon=True).start()

    def describe(self) -> Description:
        board = self._board
        with board.changed:
            self._wait_until(lambda: board.ready)
            board.changed.wait_for(lambda: board.disagreement or not board.starting, MUSTER_SECONDS)
            if board.disagreement:
                raise InputError(
                    f"--ray {self._settings.ray}: {board.disagreement}; install the same packages on every"
                    " node and give --dtype, or choose like nodes with --ray-resource"
                )
            assert board.description
            return board.description

    def load(self, weights: Weights) -> None:
        """Returns once one worker holds them. The others join in as they do."""
        board, load = self._board, Load(weights, checkpoint_parcel(weights, self._start.parcel))
        with board.changed:
            board.load = load
            board.changed.notify_all()
            self._wait_until(lambda: board.loaded or load.refusal)
            if not board.loaded:
                raise RuntimeError(load.refusal)

    def sample(self, draws: Sequence[Draw], policy_prompt: str) -> Iterator[list[Sample]]:
        board = self._board
        with board.changed:
            shards = Shards(draws, max(1, len(board.ready) + len(board.starting)), self._cluster.shard)
            job = board.job = Job(board.load, policy_prompt, shards)
            board.changed.notify_all()
        while board.job:
            with board.changed:
                if board.changed.wait_for(lambda: shards.done, REPORT_SECONDS):
                    board.job = None
                elif not job.samples:
                    self._require_hope()
                samples, job.samples = job.samples, []
            yield samples

    def news(self) -> list[tuple[bool, str]]:
        with self._board.changed:
            news, self._board.news = self._board.news, []
        return news

    def _wait_until(self, condition: Callable[[], object]) -> None:
        while not self._board.changed.wait_for(condition, REPORT_SECONDS):
            self._require_hope()

    def _require_hope(self) -> None:
        board = self._board
        if board.job and board.job.shards.most_losses >= MOST_LOSSES:
            raise InputError(f"{MOST_LOSSES} workers were lost on the same cases")
        if not board.loaded and board.load.spoiled:
            raise InputError("the weights' files changed before a worker could load them")
        if not board.loaded and board.load.losses >= max(MOST_LOSSES, self._settings.ray_workers + 1):
            raise InputError(f"{board.load.losses} workers were lost while loading the weights")
        if not (board.ready or board.starting):
            if board.start_failure:
                raise InputError(f"--ray {self._settings.ray}: {board.start_failure}")
            if time.monotonic() - board.empty_since > self._settings.ray_wait:
                raise InputError(self._cluster.shortage())
