"""A callback for GEPA's prompt search, run directly or through DSPy. It imports neither."""

import traceback
from collections.abc import Callable, Mapping
from typing import Any

import holdlight
from holdlight.sweep import place_in_sweep

Candidate = Mapping[str, str]
Scores = Mapping[Any, float | None]


class SetupError(BaseException):
    """Not an `Exception`: GEPA would log that and spend its whole budget unwatched."""


class HoldlightCallback:
    """The callback that reports a search: `gepa.optimize(..., seed=watch.seed, callbacks=[watch])`.

    By default the sidecar reads the candidate's one component as the system prompt. `render` makes that
    prompt from a candidate instead. With `evaluate`, which gives a candidate's score on each held-out case by
    id, the sidecar samples nothing. `cost` gives the total spent so far. Other keywords go to `connect`.
    """

    run: holdlight.Run
    """There once the first round has begun."""

    def __init__(
        self,
        address: str | None = None,
        *,
        run: str,
        seed: int | None = None,
        render: Callable[[Candidate], str] | None = None,
        evaluate: Callable[[Candidate], Scores] | None = None,
        cost: Callable[[], float] = lambda: 0.0,
        **options: Any,
    ) -> None:
        seed, sweep = place_in_sweep(seed, options.get("sweep"))
        self._place: dict[str, Any] = {"seed": seed, "sweep": sweep}
        self.seed = seed or 0
        """For the search: the sweep's seed, else the one given, else 0."""
        self._address = address
        self._options: dict[str, Any] = {"group": "gepa"} | options | {"run": run}
        self._render, self._evaluate, self._cost = render, evaluate, cost
        self._began = False
        self._sampled: list[str] = []
        self._proposed: list[str] = []
        self._best: tuple[int, Candidate] | None = None

    def should_stop(self, _state: object = None) -> bool:
        """True once the verdict advises a stop. Give it as `stop_callbacks`, beside a budget."""
        return self._began and self.run.should_stop()

    def on_optimization_start(self, event: Mapping[str, Any]) -> None:
        candidate, seed = event["seed_candidate"], event["config"]["seed"]
        if place_in_sweep(None, None)[0] not in (None, seed):
            raise SetupError(
                f"holdlight: GEPA's seed is {seed} and the sweep's is {self.seed}; give GEPA seed=watch.seed"
            )
        if not (self._render or self._evaluate):
            if _called_by_dspy():
                raise SetupError(
                    "holdlight: DSPy wraps the instruction in a template that the sidecar does not know;"
                    " give evaluate= or render=, which holdlight.integrations.dspy can make"
                )
            if len(candidate) > 1:
                raise SetupError(
                    f"holdlight: the sidecar reads one system prompt, and a candidate has {len(candidate)}"
                    " components; give render= to make the prompt, or evaluate= to submit scores"
                )
        self._began, self._best, self._seed_candidate = False, None, dict(candidate)
        self._place["seed"] = seed
        self._options.setdefault("config", {name: event[name] for name in ("trainset_size", "valset_size")})
        try:
            self._options["prompt"], self._spent = self._text(candidate), self._cost()
        except Exception as error:
            raise SetupError("holdlight: render= or cost= failed") from error

    def on_iteration_start(self, event: Mapping[str, Any]) -> None:
        if not self._began:
            self._begin(event["state"], event["iteration"] - 1)
        # GEPA saves its trace in `run_dir`, so a resumed search finds its run.
        event["state"].full_program_trace[-1]["holdlight"] = self._place | {"id": self.run.id}

    def on_minibatch_sampled(self, event: Mapping[str, Any]) -> None:
        self._sampled += map(str, event["minibatch_ids"])

    def on_proposal_end(self, event: Mapping[str, Any]) -> None:
        self._proposed += event["new_instructions"].values()

    def on_merge_attempted(self, event: Mapping[str, Any]) -> None:
        self._proposed += event["merged_candidate"].values()

    def on_iteration_end(self, event: Mapping[str, Any]) -> None:
        sampled, proposed, self._sampled, self._proposed = self._sampled, self._proposed, [], []
        self.run.round(event["iteration"], sampled=sampled, proposed=proposed, cost=self._newly_spent())
        self._follow_best(event["state"])

    def on_optimization_end(self, event: Mapping[str, Any]) -> None:
        state = event["final_state"]
        if not self._began:
            self._begin(state, state.i + 1)
        with self.run:
            step, candidate = self._follow_best(state)
            self.run.checkpoint(step, prompt=self._text(candidate), winner=True)
            if cost := self._newly_spent():
                self.run.round(state.i + 1, cost=cost)

    def _begin(self, state: Any, rounds_done: int) -> None:
        saved = next(
            (each["holdlight"] for each in state.full_program_trace[::-1] if "holdlight" in each), None
        )
        if saved and saved["seed"] != self._place["seed"]:
            raise SetupError(
                f"holdlight: GEPA has resumed the search of seed {saved['seed']}; give each seed its own"
                " run_dir (log_dir in DSPy)"
            )
        resuming = {}
        if saved and saved["sweep"] == self._place["sweep"]:
            resuming = {"resume": saved["id"], "resume_step": rounds_done}
        try:
            self.run = holdlight.connect(self._address, **self._options | self._place | resuming)
            if not resuming:
                self._submit(0, self._evaluate(self._seed_candidate) if self._evaluate else None)
                self._best = 0, self._seed_candidate
        except Exception as error:
            raise SetupError(f"holdlight: {error}") from error
        self._began = True

    def _follow_best(self, state: Any) -> tuple[int, Candidate]:
        """The candidate that GEPA would return now, and the step at which it was announced."""
        scores = state.program_full_scores_val_set
        candidate = dict(state.program_candidates[scores.index(max(scores))])
        if self._best is None or self._best[1] != candidate:
            # Scored first, so that a failure announces nothing and the next round tries again.
            held_out = self._evaluate(candidate) if self._evaluate else None
            self.run.checkpoint(state.i + 1, prompt=self._text(candidate))
            self._submit(state.i + 1, held_out)
            self._best = state.i + 1, candidate
        return self._best

    def _submit(self, step: int, scores: Scores | None) -> None:
        if scores is not None:
            self.run.scores(step, case_ids=list(scores), scores=list(scores.values()))

    def _text(self, candidate: Candidate) -> str:
        if self._render:
            return self._render(candidate)
        if len(candidate) == 1:
            return next(iter(candidate.values()))
        return "\n\n".join(f"# {name}\n\n{text}" for name, text in candidate.items())

    def _newly_spent(self) -> float:
        before, self._spent = self._spent, self._cost()
        return max(self._spent - before, 0.0)


def _called_by_dspy() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module.startswith("dspy.") for module in modules)
