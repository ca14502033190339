"""Faults at length, with real processes on loopback: kills, call times, a soak and limits."""

import argparse
import json
import multiprocessing
import os
import random
import resource
import signal
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import psutil

import holdlight
from holdlight.channel import authorization, open_channel
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.operator_pb2 import SubscribeRequest
from holdlight.v1.operator_pb2_grpc import OperatorServiceStub
from holdlight.v1.trainer_pb2_grpc import TrainerServiceStub
from holdlight_sidecar.log.verify import verify
from holdlight_sidecar.server.serve import MAX_CALLS
from holdlight_sidecar.server.trainer_service import MAX_RUNS
from holdlight_sidecar.source import open_source

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from sidecar_process import Sidecar, eventually
from submitted import CASES, scores_at

WORDS = [f"{n * 7919 % 9973:x}" for n in range(5000)]


def batch(rollouts, chance):
    """Groups of eight, 1.4 kB a rollout."""
    prompts = [" ".join(chance.choices(WORDS, k=80)) for _ in range(rollouts // 8)]
    completions = [" ".join(chance.choices(WORDS, k=220)) for _ in range(rollouts)]
    return {
        "prompts": [p for p in prompts for _ in range(8)],
        "completions": completions,
        "rewards": [0.5] * rollouts,
    }


def verified_events(sidecar):
    with open_source(sidecar.data) as source:
        found = verify(source.batches)
    assert not found.problems, found.problems
    return found.events


def kills(folder, args):
    """kill -9 at random moments of ingest and judging, then the same scores on an undisturbed sidecar."""
    chance, sidecar, steps = random.Random(0), Sidecar(folder / "killed").start(), 0
    rows, unacknowledged = batch(16, chance), 0

    def send(run, step):
        run.rollouts(step, **rows)
        run.scores(step, case_ids=range(CASES), scores=scores_at(0.6 + 0.08 * np.sin(step / 15), step))

    with holdlight.connect(sidecar.address, run="killed") as run:
        for kill in range(args.kills):
            eventually(lambda: not run.verdict.stale)
            for _ in range(chance.randint(1, 5)):
                send(run, steps)
                steps += 1
            time.sleep(chance.uniform(0, 0.15))
            sidecar.stop(signal.SIGKILL)
            acknowledged = run._sender.outbox.durable_through
            stored = sidecar.sql("FROM events WHERE kind IN ('rollouts_logged', 'scores_submitted')")
            assert len(stored) >= acknowledged, "an acknowledged upload was lost"
            unacknowledged += len(stored) > acknowledged
            surviving = sidecar.status(run.id)
            rebuilt = sidecar.start().status(run.id)
            assert rebuilt.rollouts >= surviving.rollouts
            print(f"kill {kill + 1}/{args.kills}", end="\r", file=sys.stderr)
        assert run.flush(600)
    live = sidecar.status(run.id)
    sidecar.stop(signal.SIGKILL)
    assert live == sidecar.status(run.id), "the live state is not the fold of the log"
    calm = Sidecar(folder / "calm").start()
    with holdlight.connect(calm.address, run="killed") as twin:
        for step in range(steps):
            send(twin, step)
        assert twin.flush(600)
    calm.stop()
    for sql in [
        "SELECT step, rollouts FROM rewards ORDER BY step",
        "SELECT * EXCLUDE (logged_at, run_id, seq, read_id) FROM verdicts ORDER BY seq",
    ]:
        assert sidecar.sql(sql) == calm.sql(sql), sql
    states = sidecar.sql("SELECT state, count(*) AS n FROM verdicts GROUP BY state")
    print(
        f"{args.kills} kills, {unacknowledged} with stored but unacknowledged uploads;"
        f" {steps} steps stored once;"
    )
    print(f"verdicts equal an undisturbed run's {states}; {verified_events(sidecar)} events verified")


def read_kills(folder, _):
    """kill -9 while the engine samples a read of the demo's model."""
    from holdlight_trainer import sums

    chance, (_, frozen) = random.Random(0), sums.write_data(folder)
    flags = f"--model {sums.MODEL} --frozen {frozen} --max-tokens 14 --samples 2 --temperature 1"
    sidecar, counted = Sidecar(folder / "reads", *flags.split()), "SELECT count(*) AS n FROM read_samples"
    taken = [0]
    for _ in range(5):
        sidecar.start()
        eventually(lambda: sidecar.sql(counted)[0]["n"] > taken[-1], 600)
        time.sleep(chance.uniform(0, 1))
        sidecar.stop(signal.SIGKILL)
        taken.append(sidecar.sql(counted)[0]["n"])
    sidecar.start()
    eventually(lambda: sidecar.sql("FROM events WHERE kind = 'read_finished'"), 600)
    [found] = sidecar.sql("SELECT count(*) AS n, count(DISTINCT (case_id, sample)) AS once FROM read_samples")
    print(f"samples after each kill: {taken[1:]}; {found}; {verified_events(sidecar)} events verified")


def calls(folder, _):
    """Each call's time on the trainer's thread, 512 rollouts a step, with the sidecar in each condition."""
    rows, sidecar = batch(512, random.Random(0)), Sidecar(folder / "calls").start()
    (saved := folder / "saved").mkdir()
    (saved / "model.safetensors").write_bytes(bytes(2**20))
    (saved / "config.json").write_text("{}")
    me = psutil.Process()
    unlimited = resource.RLIM_INFINITY
    conditions = {
        "up": lambda: None,
        "slow": lambda: None,
        "no disk": lambda: resource.prlimit(sidecar.process.pid, resource.RLIMIT_FSIZE, (1, unlimited)),
        "stopped": lambda: sidecar.process.send_signal(signal.SIGSTOP),
        "killed": sidecar.process.kill,
        "absent": lambda: None,
    }
    for condition, bring_about in conditions.items():
        began = time.perf_counter()
        run = holdlight.connect(sidecar.address, run=condition)
        times = {"connect": [time.perf_counter() - began]}
        run.flush(1)
        bring_about()
        for step in range(300):
            if condition == "slow":
                sidecar.process.send_signal(signal.SIGCONT if step % 10 == 9 else signal.SIGSTOP)
            for name, call in {
                "rollouts": lambda: run.rollouts(step, **rows),  # noqa: B023
                "checkpoint": lambda: run.checkpoint(step, saved),  # noqa: B023
                "should_stop": run.should_stop,
            }.items():
                if name != "checkpoint" or step % 10 == 0:
                    began = time.perf_counter()
                    call()
                    times.setdefault(name, []).append(time.perf_counter() - began)
            time.sleep(0.03)
        memory, began = me.memory_info().rss / 1e6, time.perf_counter()
        run.close()
        figures = (
            f"{name} {np.median(each) * 1e3:.2f}/{max(each) * 1e3:.2f}" for name, each in times.items()
        )
        print(
            f"{condition:8} median/max ms:",
            *figures,
            f"| {memory:.0f} MB | close {time.perf_counter() - began:.1f} s",
        )
    sidecar.stop(signal.SIGKILL)


def big_step(folder, args):
    """A step of 4,096 rollouts of 500 kB with collapsed scores behind it, then one of transcripts."""
    sidecar, chance, rows = Sidecar(folder).start(), random.Random(0), 4096
    text = " ".join(chance.choices(WORDS, k=400_000))
    texts = [text[start : start + 500_000] for start in chance.sample(range(len(text) - 500_000), rows)]
    with holdlight.connect(sidecar.address, run="big") as run:
        run.scores(0, case_ids=range(CASES), scores=scores_at(0.7))
        run.wait(0)
        began, spent = time.perf_counter(), time.process_time()
        run.rollouts(1, prompts=["p"] * rows, completions=texts, rewards=[1] * rows)
        run.scores(1, case_ids=range(CASES), scores=scores_at(0.1))
        print(f"{run.wait(1).state} after {time.perf_counter() - began:.1f} s")
    status = sidecar.status(run.id)
    print(
        f"closed after {time.perf_counter() - began:.1f} s, {time.process_time() - spent:.1f} s of CPU:"
        f" {status.rollouts} rollouts stored, {status.dropped_rollouts} dropped"
    )
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "sh", "arguments": {"command": "ls"}}}]}
    chat = json.dumps([call, {"role": "tool", "content": text[:200]}] * 20)
    chats = [json.loads(chat) for _ in range(rows)]
    with holdlight.connect(sidecar.address, run="agents") as run:
        spent = time.thread_time()
        run.rollouts(0, prompts=["p"] * rows, completions=chats)
        print(f"{rows} transcripts of 40 messages: {(time.thread_time() - spent) * 1e3:.0f} ms in the call")
    sidecar.stop()


def _train(address, number, seconds):
    chance, deadline = random.Random(number), time.monotonic() + seconds
    with holdlight.connect(address, run=f"trainer-{number}") as run:
        step = 0
        while time.monotonic() < deadline:
            run.rollouts(step, **batch(64, chance))
            if step % 10 == 0:
                run.scores(step, case_ids=range(CASES), scores=scores_at(0.6, step))
            step += 1
            time.sleep(chance.uniform(1, 3))
        assert run.flush(120)


def soak(folder, args):
    """Sixteen trainer processes on one sidecar."""
    sidecar, context = Sidecar(folder / "soak").start(), multiprocessing.get_context("spawn")
    trainers = [
        context.Process(target=_train, args=[sidecar.address, n, args.minutes * 60]) for n in range(16)
    ]
    for trainer in trainers:
        trainer.start()
    for minute in range(1, args.minutes + 1):
        time.sleep(60)
        print(
            f"minute {minute}: {psutil.Process(sidecar.process.pid).memory_info().rss / 1e6:.0f} MB",
            flush=True,
        )
    for trainer in trainers:
        trainer.join()
    sidecar.stop()
    print(
        "exit codes", {trainer.exitcode for trainer in trainers}, sidecar.sql("SELECT count(*) FROM rollouts")
    )


def limits(folder, _):
    """One call and one run more than the sidecar takes, under a memory cap."""
    sidecar, token = Sidecar(folder / "limits").start(), authorization("operator")
    resource.prlimit(sidecar.process.pid, resource.RLIMIT_DATA, (4 * 2**30,) * 2)

    def start_run(number):
        hello = wire.Hello(sender="limits", run_id=str(number), run=wire.RunInfo(name="many"))
        return list(TrainerServiceStub(channel).Stream(iter([wire.Upload(hello=hello)]), 600, token))

    def refusal(call):
        began = time.perf_counter()
        try:
            call()
        except grpc.RpcError as error:
            return f"{error.code().name} in {time.perf_counter() - began:.3f} s: {error.details()}"
        raise AssertionError("it was not refused")

    with open_channel(sidecar.address) as channel, ThreadPoolExecutor(64) as pool:
        views = OperatorServiceStub(channel)
        feeds = []
        for _ in range(MAX_CALLS):
            feeds.append(views.Subscribe(SubscribeRequest(follow=True), metadata=token))
            next(feeds[-1])
        print(f"call {MAX_CALLS + 1}:", refusal(lambda: start_run(0)))
        for feed in feeds:
            feed.cancel()
        time.sleep(5)
        list(pool.map(start_run, range(MAX_RUNS)))
        print(f"run {MAX_RUNS + 1}:", refusal(lambda: start_run(MAX_RUNS)))
        print(f"an earlier run still connects: {bool(start_run(0))}")


if __name__ == "__main__":
    trials = {trial.__name__: trial for trial in (kills, read_kills, calls, big_step, soak, limits)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trial", choices=trials)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--minutes", type=int, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_STATE_HOME"] = scratch
        try:
            trials[arguments.trial](Path(scratch), arguments)
        finally:
            for child in psutil.Process().children():
                child.kill()
