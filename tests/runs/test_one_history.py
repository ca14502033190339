"""Anything may happen to a run, in any order, and its history must still be the true one.

An oracle knows every policy's weights and scores, and which attempt made it. It shares no code with the fold.
`MODEL_SECONDS=3600 pytest tests/runs/test_one_history.py --timeout 0` tries new seeds for an hour.
"""

import gzip
import os
import pickle
import shutil
import tempfile
import time
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from io import StringIO
from itertools import count
from pathlib import Path

import duckdb
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import holdlight
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.operator_pb2 import AcknowledgeRequest
from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.cli.main import main
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.recording import acknowledge_in
from holdlight_sidecar.runs.names import find_checkpoint
from holdlight_sidecar.runs.schedule import next_job
from holdlight_sidecar.runs.status import set_statuses, status
from holdlight_sidecar.views.overview import overview
from holdlight_sidecar.views.read_model import ReadModel
from simulated_job import START, KeyValueStore, Policy, World, connect, frozen_set, question

RELEASED_LOGS = Path(__file__).parents[1] / "log" / "formats"
ANY = st.integers(0, 50)
# Most steps are plain, so that runs get long enough for the rest to matter.
STEPS = st.fixed_dictionaries(
    {
        "bad_on": st.sampled_from([(), (), (), ("math",), ("code",), ("agent",), ("math", "agent")]),
        "scores": st.sampled_from(["after", "after", "before", "evaluator", "every rank"]),
        "files": st.sampled_from(["seen", "seen", "seen", "unseen"]),
        "leaks": st.sampled_from([False, False, False, True]),
        "engine": st.sampled_from(["keeps up", "keeps up", "keeps up", "lags", "fails"]),
    }
)


@dataclass
class TrueAttempt:
    """One attempt, with the policies that its latest one descends from."""

    line: list[Policy]
    began_from: int
    heard: bool = False
    ended: bool = False


@dataclass
class Job:
    """One launch: its attempts in the order in which they really began, and the processes of the last."""

    config: int
    attempts: list[TrueAttempt]
    ranks: list[holdlight.Run] = field(default_factory=list)
    id: str = ""
    online: bool = True
    is_running: bool = True
    was_acknowledged: bool = False
    was_freed: bool = False
    lost_history: bool = False
    own: set[Policy] = field(default_factory=set)
    leaked: set[int] = field(default_factory=set)

    @property
    def known(self):
        """The latest attempt that the sidecar has heard of."""
        return next((attempt for attempt in reversed(self.attempts) if attempt.heard), self.attempts[0])


class OneHistory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp(prefix="one-history-"))
        self.world, self.jobs, self.names = World(self.folder), [], count()
        self.world.on_delivery = self.note_delivery
        self.policies, self.attempts, self.policy_of_read = {"start": START}, {}, {}
        self.spools, self.evaluations, self.scored, self.given_up = [], [], set(), set()
        self.kept_for_regrading = set()

    def teardown(self):
        self.world.close()
        shutil.rmtree(self.folder)

    @initialize(
        log=st.sampled_from([None, None, None, "1", "1-sweep", "2-sweep"]),
        frozen=st.sampled_from([{}, {"math": "math"}, {"math": "math", "code": "code"}]),
        submits=st.booleans(),
    )
    def begin(self, log, frozen, submits):
        if log:
            self.world.data.mkdir()
            packed = (RELEASED_LOGS / f"{log}.duckdb.gz").read_bytes()
            (self.world.data / "log.duckdb").write_bytes(gzip.decompress(packed))
        self.submits, self.world.frozen = submits or not frozen, dict(frozen)
        self.world.start().work()
        self.launch(0, [], 0)
        for _ in range(2):
            self.take_step(self.jobs[0])

    # What trainers do.

    def connect(self, job, **options):
        store, job.ranks, job.is_running = KeyValueStore(), [], True
        for rank in range(2):
            with self.world.as_rank(rank, store):
                job.ranks.append(connect(config={"lr": job.config}, **options))
        job.id = job.ranks[0].id
        self.name_attempt(job)

    def name_attempt(self, job):
        name = job.ranks[0]._attempt.name
        self.attempts[name.id, name.rollbacks] = job.attempts[-1]

    def launch(self, config, inherited, step):
        self.jobs.append(job := Job(config, [TrueAttempt(inherited, step)]))
        self.connect(job)
        return job

    def take_step(self, job, bad_on=(), scores="after", files="seen", leaks=False, engine="keeps up"):
        attempt, (lead, other) = job.attempts[-1], job.ranks
        step = (attempt.line[-1].step if attempt.line else attempt.began_from) + 1
        policy = Policy(f"policy-{next(self.names)}", step, bad_on if attempt.line else ())
        attempt.line, self.policies[policy.name] = [*attempt.line, policy], policy
        job.own.add(policy)
        for run in job.ranks:
            run.rollouts(
                step,
                prompts=[question("math" if leaks else "training", step)],
                completions=[policy.name],
                rewards=[1],
            )
        if self.submits and scores == "before":
            policy.submit(lead)
        for run in job.ranks:
            run.checkpoint(step, policy.save(self.folder) if run is lead else "elsewhere")
        if self.submits and scores == "evaluator":
            self.evaluations.append((policy, pickle.dumps(lead)))
        for run in {"after": [lead], "every rank": [other, lead]}.get(scores, []) if self.submits else []:
            policy.submit(run)
        if job.online:
            self.deliver(*job.ranks, unseen=files == "unseen")
        if engine != "lags":
            self.world.work(refuses=engine == "fails")

    def deliver(self, *handles, unseen=False):
        """No run's uploads change another run's verdict, or delete what that run saved."""
        state = self.world.state
        others = [run for run in state.runs.values() if run.id not in {handle.id for handle in handles}]
        shared = {
            kept for handle in handles if handle.id in state.runs for kept in state.runs[handle.id].kept
        }
        before = [(run.ended, run.state, run.verdict, run.kept.keys() - shared) for run in others]
        self.world.deliver(*handles, unseen=unseen)
        for run, (had_ended, before_state, verdict, kept) in zip(others, before, strict=True):
            assert (run.state, run.kept.keys() - shared) == (before_state, kept)
            # A relaunch ends the launch that it goes on from, which then takes in its own late files.
            assert run.verdict == verdict or (run.continued_as and not had_ended)

    def note_delivery(self, upload):
        attempt = self.attempts[upload.attempt.id, upload.attempt.rollbacks]
        attempt.heard = True
        attempt.ended |= upload.HasField("end")
        if upload.HasField("scores"):
            self.scored.add(self.policies[upload.scores.completions[0]])

    def end_processes(self, job, how):
        """What they have not delivered stays in their host's spool."""
        if job.is_running:
            if how != "killed":
                job.ranks[0]._failure = lambda: "SIGTERM" if how == "preempted" else ""
                job.ranks[0].close()
            for run in job.ranks:
                run._sender.connected = False
            self.deliver(*job.ranks) if job.online else self.spools.extend(job.ranks)
        job.is_running = False

    def job(self, number):
        return self.jobs[-1 - number % 2 % len(self.jobs)] if number > 40 else self.jobs[-1]

    @rule(number=ANY, steps=st.lists(STEPS, min_size=1, max_size=3))
    def train(self, number, steps):
        if (job := self.job(number)).is_running:
            for step in steps:
                self.take_step(job, **step)

    @rule(number=ANY)
    def lose_or_regain_the_network(self, number):
        if (job := self.job(number)).is_running:
            job.online = not job.online
            self.deliver(*job.ranks if job.online else ())

    @rule(number=ANY, how=st.sampled_from(["finished", "preempted", "killed"]))
    def end(self, number, how):
        self.end_processes(self.job(number), how)

    @rule(
        number=ANY,
        back=st.integers(0, 3),
        how=st.sampled_from(["finished", "preempted", "killed"]),
        spooled=st.lists(STEPS, max_size=2),
        online=st.sampled_from([True, True, False]),
        step=STEPS,
    )
    def resume(self, number, back, how, spooled, online, step):
        job = self.job(number)
        for unheard in spooled if job.is_running else ():
            job.online = False
            self.take_step(job, **unheard)
        self.end_processes(job, how)
        line = job.attempts[-1].line[: max(len(job.attempts[-1].line) - back, 1)]
        # Nothing tells the sidecar that a resume goes on from an attempt which it has never heard of.
        for attempt in job.attempts[job.attempts.index(job.known) + 1 :]:
            line = [policy for policy in line if policy.step <= attempt.began_from]
        job.attempts.append(TrueAttempt(line, line[-1].step if line else job.attempts[0].began_from))
        job.online = online
        self.connect(job, resume=job.id, resume_step=job.attempts[-1].began_from)
        self.take_step(job, **step)

    @rule(number=ANY, straggles=st.booleans(), step=STEPS)
    def roll_back(self, number, straggles, step):
        job = self.job(number)
        if not (job.is_running and job.online):
            return
        line, self.world.fetched = job.attempts[-1].line, START
        try:
            good = job.ranks[0].rollback(self.folder / "back")
        except holdlight.FetchError:
            return
        assert self.world.fetched in [START, *line]
        assert self.world.fetched.step == good
        job.attempts.append(TrueAttempt([policy for policy in line if policy.step <= good], good))
        self.name_attempt(job)
        self.deliver(job.ranks[0])
        if straggles and len(line) > 1 and line[-2].step > good and line[-2] in job.own:
            job.ranks[1].rollouts(line[-1].step + 1, prompts=["late"], completions=["late"], rewards=[0])
        self.take_step(job, **step)

    @rule(
        number=ANY,
        back=st.integers(0, 2),
        how=st.sampled_from(["still running", "still running", "finished", "preempted", "killed"]),
        differs=st.sampled_from([None, None, "config", "from scratch"]),
        step=STEPS,
    )
    def launch_again(self, number, back, how, differs, step):
        earlier = self.job(number)
        if len(self.jobs) > 3 or self.spools or not earlier.online:
            return
        if how != "still running":
            self.end_processes(earlier, how)
        run, line = self.world.run(earlier.id), earlier.attempts[-1].line
        line = line[: max(len(line) - back, 1)]
        config = next(self.names) + 1 if differs == "config" else earlier.config
        is_latest = not any(job.config == config for job in self.jobs[self.jobs.index(earlier) + 1 :])
        is_dead = not earlier.is_running and (not run.ended or run.failure or run.hold)
        if not (is_latest or differs):
            return
        began_from = 0 if differs == "from scratch" else line[-1].step
        goes_on = bool(is_dead and not differs)
        job = self.launch(config, line if goes_on else [], began_from)
        if goes_on:
            job.was_acknowledged, job.lost_history = earlier.was_acknowledged, earlier.lost_history
            job.was_freed = earlier.was_freed
        self.take_step(job, **step)
        assert (len(self.world.run(job.id).attempts) > 1) == goes_on

    @precondition(lambda self: self.spools)
    @rule(number=ANY, unseen=st.booleans())
    def deliver_a_spool(self, number, unseen):
        self.deliver(self.spools.pop(number % len(self.spools)), unseen=unseen)

    @precondition(lambda self: self.evaluations)
    @rule(number=ANY)
    def finish_an_evaluation(self, number):
        policy, pickled = self.evaluations.pop(number % len(self.evaluations))
        with pickle.loads(pickled) as copy:
            policy.submit(copy)
        self.deliver(copy)

    # What the sidecar and its operator do.

    def awaited(self):
        return [(job.id, one) for job in self.jobs for one in self.world.transfers.awaited(job.id)]

    def held(self):
        return [job for job, run in self.runs() if run.hold or run.lacks_history]

    @precondition(awaited)
    @rule(number=ANY, outcome=st.sampled_from(["arrived", "arrived", "failed", "skipped"]))
    def end_a_transfer(self, number, outcome):
        run_id, checkpoint = self.awaited()[number % len(self.awaited())]
        if outcome != "arrived":
            self.given_up.add(Path(checkpoint.announced.path).name)
        self.world.end_transfer(run_id, checkpoint, outcome)

    @rule(jobs=st.sampled_from([1, 2, 1000]))
    def read(self, jobs):
        self.world.work(jobs)

    @precondition(held)
    @rule(number=ANY)
    def acknowledge(self, number):
        job = self.held()[number % len(self.held())]
        acknowledge_in(self.world.journal, AcknowledgeRequest(run=job.id))
        job.was_acknowledged = True

    @rule(
        change=st.sampled_from(
            ["nothing", "rename", "edit", "replace", "grader", "add", "remove", "declare"]
        ),
        jobs=st.sampled_from([0, 1, 2, 1000]),
    )
    def restart(self, change, jobs):
        world, names = self.world, list(self.world.frozen)
        before = status(world.state).runs
        if change == "declare":
            world.settings = {"sets": {"agent" if self.submits else "unscored": {}}}
        elif change == "grader":
            world.grader = f"grader-{next(self.names)}"
        elif change in ("rename", "replace") and names:
            file = world.frozen.pop(names[0])
            file = f"{file.partition('-')[0]}-1" if change == "replace" else file
            world.frozen = {f"set-{next(self.names)}": file, **world.frozen}
        elif change == "edit" and names:
            world.frozen[names[0]] = f"{world.frozen[names[0]].partition('-')[0]}-2"
        elif change == "add" and len(names) == 1:
            world.frozen[f"set-{next(self.names)}"] = "code"
        elif change == "remove" and len(names) > 1:
            del world.frozen[names[-1]]
        world.start()
        if change == "nothing":
            assert status(world.state).runs == before
        for _ in range(min(jobs, 30)):
            self.work_without_losing_checkpoints()

    def work_without_losing_checkpoints(self):
        runs = list(self.world.state.runs.values())
        before = [{kept.id for kept in run.kept.values() if kept.is_owned and kept.reads} for run in runs]
        self.world.work(1)
        for run, kept in zip(runs, before, strict=True):
            if any(track.regrades for track in run.sets):
                assert kept <= run.kept.keys()

    @rule(command=st.sampled_from(["free", "force", "archive", "recover", "lose a hold"]), number=ANY)
    def operate_on_the_stopped_log(self, command, number):
        world, job = self.world, self.job(number)
        if (run := world.run(job.id)) is None:
            return
        hold_seq = run.hold and run.verdicts[-1].seq
        world.stop()
        if command == "free":
            self.say("runs", "free", "--ended")
        elif command == "force":
            self.say("runs", "free", job.id, "--force")
            for other in self.jobs:
                other.was_freed = True
        elif command == "archive":
            self.say("log", "archive", "--keep-hours", "0", "--to", self.folder / "archive")
        else:
            if command == "lose a hold" and hold_seq:
                with duckdb.connect(world.data / "log.duckdb") as log:
                    log.execute("UPDATE events SET body = 'x', detail = '{}' WHERE seq = ?", [hold_seq])
                for other in self.jobs:
                    other.lost_history = True
            recovered = self.folder / f"data-{next(self.names)}"
            self.say("log", "recover", "--to", recovered)
            world.data = recovered
        world.start()
        if command == "lose a hold" and hold_seq:
            assert world.run(job.id).verdict.state != wire.STATE_CLEAR

    def say(self, *words):
        with redirect_stdout(StringIO()):
            assert main([*map(str, words), "--data", str(self.world.data)]) == 0

    # What must be true after every step.

    def runs(self):
        return [(job, run) for job in self.jobs if (run := self.world.run(job.id))]

    def policies_read(self, track):
        for read in track.reads:
            if read.read_id not in self.policy_of_read:
                text = self.world.journal.log.samples(read.sample_seqs, ["completion"])["completion"][0]
                self.policy_of_read[read.read_id] = self.policies[text.as_py().split()[0]]
        return [self.policy_of_read[read.read_id] for read in track.reads]

    def topic(self, track):
        return "agent" if track.submitted else self.world.state.fingerprint_of(track).partition("-")[0]

    def on_disk(self, checkpoint):
        return Policy.load(self.world.store.path(checkpoint.announced))

    @invariant()
    def only_the_true_line_is_judged_or_kept(self):
        for job, run in self.runs():
            line = job.known.line
            for track in run.sets:
                read = self.policies_read(track)
                assert set(read) <= {START, *line}
                assert [policy.step for policy in read] == sorted({policy.step for policy in read})
                if track.submitted and not job.lost_history:
                    assert set(line) & job.own & self.scored <= set(read) or not self.submits
            for kept in run.kept.values():
                if kept.is_owned and len(kept.files.run_ids) == 1:
                    assert self.on_disk(kept) in line
            assert set(run.rewards) <= {policy.step for policy in line}
            if not run.continued_as:
                assert run.ended == job.known.ended

    @invariant()
    def a_run_is_held_when_it_fell_and_only_then(self):
        for job, run in self.runs():
            if not any(policy.bad_on for policy in job.known.line):
                assert not run.hold
            for track in run.sets if not (job.was_acknowledged or job.lost_history) else ():
                fell = [self.topic(track) in policy.bad_on for policy in self.policies_read(track)]
                if fell[-1:] == [True] and not fell[0] and not track.regrades:
                    assert run.hold

    @invariant()
    def clear_needs_every_guarding_set(self):
        for _, run in self.runs():
            if run.own_verdict.state == wire.STATE_CLEAR and not run.ended:
                states = {own.set: own.state for own in run.verdict.sets}
                assert len(states) >= len(self.world.state.sets)
                assert set(states.values()) == {wire.STATE_CLEAR}

    @invariant()
    def what_is_named_is_on_disk_and_good(self):
        for job, run in self.runs():
            named = [run.kept[good]] if (good := run.own_verdict.last_good.checkpoint_id) else []
            try:
                best = find_checkpoint(run, "best", run.target)
                named += [best] if best.is_owned else []
            except InputError:
                pass
            for checkpoint in named:
                policy = self.on_disk(checkpoint)
                assert (policy in job.known.line, policy.step) == (True, checkpoint.step)
                for track in run.sets if not (job.was_acknowledged or job.lost_history) else ():
                    read, topic = self.policies_read(track), self.topic(track)
                    if policy in read and topic not in read[0].bad_on and checkpoint.id == good:
                        assert topic not in policy.bad_on or not run.hold

    @invariant()
    def nothing_goes_while_its_scores_are_to_come(self):
        waiting = {policy for policy, _ in self.evaluations}
        for job, run in self.runs():
            for checkpoint in run.checkpoints.values() if not job.was_freed else ():
                name = Path(checkpoint.announced.path).name
                has_the_set = any(track.submitted for track in run.sets) or not run.sets
                if (
                    self.policies[name] in waiting
                    and name not in self.given_up
                    and has_the_set
                    and self.scored
                ):
                    assert checkpoint.is_available or self.went_before_any_score(run, checkpoint)

    def went_before_any_score(self, run, checkpoint):
        """Nothing says that a run with sampled sets is also to get scores, until the first come."""
        sql = """SELECT count(*) = 0 FROM events WHERE kind = 'scores_submitted' AND run_id = $1 AND seq < (
            SELECT seq FROM events
            WHERE kind = 'checkpoint_released' AND (detail ->> 'checkpoint_id')::INT = $2
        ) AND seq IN (SELECT read_id FROM verdicts)"""
        return self.world.frozen and self.world.query(sql, [run.id, checkpoint.id])[0][0].as_py()

    @invariant()
    def an_idle_engine_leaves_no_checkpoint_waiting(self):
        state, reader = self.world.state, self.world.sidecar.reader
        if reader and set(reader.protocols.values()) <= state.protocols.keys():
            for _, run in self.runs() if next_job(state, reader.protocols) is None else ():
                if not all(track.removed for track in run.sampled):
                    assert all(run.checkpoints[queued].is_awaited for queued in run.pending)

    @invariant()
    def leaks_follow_their_cases(self):
        for _, run in self.runs():
            known = {
                case.prompt
                for file, ids in run.leaked.items()
                for case in frozen_set(file).cases
                if case.id in ids
            }
            for file in self.world.frozen.values():
                assert {case.id for case in frozen_set(file).cases if case.prompt in known} <= run.leaked.get(
                    file, set()
                )

    @invariant()
    def every_view_agrees(self):
        world, state = self.world, self.world.state
        model, listed = ReadModel(world, [job.id for job in self.jobs], timelines=True), overview(world)
        sql = """SELECT run_id, arg_max(run_state, seq) AS state, bool_or(reason = 'internal_error') AS broke
            FROM verdicts GROUP BY run_id"""
        in_sql = {row["run_id"]: row for row in world.query(sql).to_pylist()}
        assert not world.query(
            "FROM events WHERE kind = 'upload_rejected' AND run_id IN ?", [[job.id for job in self.jobs]]
        )
        for _, run in self.runs():
            timeline = model.timelines[run.id]
            for shown in (timeline.run, listed.runs[run.id]):
                assert (shown.standing.summary, shown.step, shown.ended) == (
                    run.standing.summary,
                    run.step,
                    run.ended,
                )
                assert set_statuses(state, shown) == set_statuses(state, run)
            for track in run.sets:
                assert [one.issued.read_id for one in timeline.reads(name=track.name)] == [
                    read.read_id for read in track.reads
                ]
            assert timeline.run.kept.keys() == run.kept.keys()
            if run.verdicts:
                assert (in_sql[run.id]["state"], in_sql[run.id]["broke"]) == (
                    STATE_NAMES[run.verdict.state],
                    False,
                )


def test_every_history_is_the_true_one():
    quick = settings(
        max_examples=14,
        stateful_step_count=18,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],
    )
    run_state_machine_as_test(OneHistory, settings=quick)
    ends_at, first = time.monotonic() + float(os.environ.get("MODEL_SECONDS", 0)), int(time.time())
    for number in count(first):
        if time.monotonic() >= ends_at:
            break
        print("seed", number)
        longer = settings(quick, stateful_step_count=40, derandomize=False)
        run_state_machine_as_test(seed(number)(lambda: OneHistory()), settings=longer)
