"""One place in the pool: a thread that keeps a worker there, loaded and busy, and replaces it when lost."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from holdlight_sidecar.child import ChildDied, ChildError, ChildTimeout
from holdlight_sidecar.engines.interface import Description, Draw, EngineSpec
from holdlight_sidecar.engines.pool.link import Cluster, Link
from holdlight_sidecar.engines.pool.pool_state import Board, Job, Load
from holdlight_sidecar.engines.pool.weight_transfer import Parcel
from holdlight_sidecar.engines.process import START_SECONDS
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets.case import Prompt

LONGEST_PAUSE = 300
# An idle worker is checked, so that its replacement is warm before the next read.
CHECK_SECONDS = 10
# How often an idle worker looks whether a shard has become late.
LOOK_SECONDS = 0.25
_PARTS = {"engine": "engine", "dtype": "dtype", "prompts_digest": "prompts", "too_long": "cases too long"}


@dataclass(eq=False)
class Seat:
    board: Board
    cluster: Cluster
    spec: EngineSpec
    prompts: Sequence[Prompt]
    start: Load
    pause: float = 0

    @property
    def model(self) -> Parcel:
        return self.start.parcel

    def keep_filled(self) -> None:
        while True:
            link = Link(self.cluster)
            try:
                self._start(link)
                while True:
                    self._take_turn(link)
            except Exception as error:
                self._lose(link, error)
            link.kill()
            time.sleep(self.pause)
            self.pause = min(LONGEST_PAUSE, max(2, 2 * self.pause))

    def _start(self, link: Link) -> None:
        board = self.board
        link.wait_for_room()
        with board.changed:
            board.starting.add(link)
        description = link.start(self.spec, self.prompts, self.model)
        if not self.model.is_here():
            raise InputError(f"the files of --model {self.spec.settings.model} have changed")
        with board.changed:
            self._require_same(description, link)
            board.starting.remove(link)
            board.ready[link] = self.start
            board.tell(f"a worker is ready on {link.where}", warning=False)

    def _require_same(self, description: Description, link: Link) -> None:
        self.board.description = self.board.description or description
        ours, theirs = asdict(self.board.description), asdict(description)
        if parts := [f"{_PARTS[k]} {theirs[k]}, not {ours[k]}" for k in _PARTS if theirs[k] != ours[k]]:
            problem = f"it would sample under another protocol ({'; '.join(parts)})"
            self.board.disagreement = f"the worker on {link.where} differs from the first: {problem}"
            raise InputError(problem)

    def _take_turn(self, link: Link) -> None:
        board, draws = self.board, []
        due = time.monotonic() + CHECK_SECONDS
        with board.changed:
            while True:
                load, job, held = board.load, board.job, board.ready[link]
                if job and job.load is held:
                    draws = job.shards.take(link, time.monotonic())
                must_load = held is not load and not load.spoiled
                if draws or must_load or time.monotonic() > due:
                    break
                board.changed.wait(LOOK_SECONDS if job else CHECK_SECONDS)
        if job and draws:
            self._sample(link, job, draws)
        elif must_load:
            self._load(link, load)
        else:
            link.call("require_engine")

    def _load(self, link: Link, load: Load) -> None:
        board = self.board
        with board.changed:
            board.ready[link] = None
        try:
            link.deliver(load.parcel, self.model)
            description = link.call("load", load.weights, at_least=START_SECONDS * bool(load.weights.adapter))
        except (ChildError, InputError, OSError) as error:
            with board.changed:
                load.spoiled, load.losses = not load.parcel.is_here(), load.losses + 1
                load.refusal = str(error) if type(error) is ChildError else load.refusal
                board.changed.notify_all()
            if isinstance(error, OSError) and load.spoiled:  # Its engine was not touched.
                return
            raise
        # The reader has checked the files only up to the first worker's load, and this may be long after.
        intact = load.parcel.is_here()
        with board.changed:
            self._require_same(description, link)
            board.ready[link], load.spoiled = load if intact else None, not intact
            board.changed.notify_all()

    def _sample(self, link: Link, job: Job, draws: Sequence[Draw]) -> None:
        samples = link.call("begin", draws, job.policy_prompt)
        while samples is not None:
            with self.board.changed:
                job.samples += job.shards.accept(samples)
                self.board.changed.notify_all()
            samples = link.call("advance")
        with self.board.changed:
            job.shards.finish(link, time.monotonic())
        self.pause = 0

    def _lose(self, link: Link, error: Exception) -> None:
        board = self.board
        with board.changed:
            if link in board.ready:
                # An engine's own message may quote a prompt.
                plain = isinstance(error, ChildDied | ChildTimeout | InputError)
                news = f"lost the worker on {link.where}: {error if plain else 'it raised an error'}"
                del board.ready[link]
                if not board.ready:
                    board.empty_since, board.start_failure = time.monotonic(), ""
            else:
                news = board.start_failure = f"refused a worker on {link.where}: {error}"
                board.starting.discard(link)
            if board.job:
                board.job.shards.lose(link)
            board.tell(news, warning=True)
