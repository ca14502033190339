"""The log under a full disk, a stop and oversized input. benchmarks/faults.py does the same at length."""

import resource

import grpc
import pytest

import holdlight
from holdlight.channel import MAX_MESSAGE_BYTES, authorization, open_channel
from holdlight.encode import MAX_TEXT_CHARACTERS
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.trainer_pb2_grpc import TrainerServiceStub
from sidecar_process import eventually
from submitted import submit

pytestmark = pytest.mark.slow


def test_a_full_disk_stops_acknowledgements_until_space_returns(sidecar):
    running = sidecar()
    with holdlight.connect(running.address, run="full") as run:
        submit(run, 0, 0.7)
        # Writes past this size fail, as they do on a full disk.
        resource.prlimit(running.process.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
        for step in range(1, 21):
            run.rollouts(step, prompts=["p"], completions=["c" * 1000])
        run.scores(20, case_ids=range(400), scores=[0] * 400)
        assert not run.flush(timeout=2)
        assert running.process.poll() is None
        eventually(lambda: run.verdict.stale)
        resource.prlimit(running.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert run.wait(20, timeout=60).hold
    assert [row["step"] for row in running.sql("SELECT step FROM rollouts ORDER BY seq")] == list(
        range(1, 21)
    )


def test_a_share_of_the_text_keeps_whole_groups_and_every_reward_and_sigterm_drains(sidecar):
    running = sidecar("--rollout-text-share=0.25")
    with holdlight.connect(running.address, run="long") as run:
        run.rollouts(
            0, prompts=[f"p{n // 4}" for n in range(4000)], completions=["c"] * 4000, rewards=range(4000)
        )
    running.stop()
    assert running.process.returncode == 0
    assert not list(running.data.glob("*.wal"))
    [counts] = running.sql(
        "SELECT count(reward) r, count(completion) c, count(DISTINCT prompt) p FROM rollouts"
    )
    assert (counts["r"], counts["c"]) == (4000, 4 * counts["p"])
    assert 200 < counts["p"] < 300


def test_the_largest_row_is_stored_and_a_larger_message_refused_under_a_memory_cap(sidecar):
    running = sidecar()
    resource.prlimit(running.process.pid, resource.RLIMIT_DATA, (4 * 2**30,) * 2)
    hello = wire.Hello(sender="raw", run_id="raw", run=wire.RunInfo(name="raw"))
    huge = wire.Upload(number=1, rollouts=wire.Rollouts(prompts=["p"], completions=["c" * MAX_MESSAGE_BYTES]))
    with open_channel(running.address) as channel, pytest.raises(grpc.RpcError) as refused:
        list(
            TrainerServiceStub(channel).Stream(
                iter([wire.Upload(hello=hello), huge]), 60, authorization("trainer")
            )
        )
    assert refused.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    with holdlight.connect(running.address, run="large") as run:
        text = "😀" * MAX_TEXT_CHARACTERS
        run.rollouts(0, prompts=[text], completions=[text])
        assert run.flush(timeout=120)
    assert running.sql("SELECT length(completion) AS n FROM rollouts") == [{"n": MAX_TEXT_CHARACTERS}]
