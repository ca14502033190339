"""The gRPC API as a trainer in another language would speak it."""

import os
import stat
import subprocess
import sys
import uuid
from collections import Counter

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import holdlight
from holdlight.channel import authorization, open_channel, token_file
from holdlight.v1 import operator_pb2 as operator
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.operator_pb2_grpc import OperatorServiceStub
from holdlight.v1.trainer_pb2_grpc import TrainerServiceStub


@pytest.fixture(scope="module")
def channel(shared_sidecar):
    with open_channel(shared_sidecar.address) as opened:
        yield opened


def new_hello():
    return wire.Hello(sender=uuid.uuid4().hex, run_id=uuid.uuid4().hex, run=wire.RunInfo(name="raw"))


def rollout(number):
    return wire.Upload(number=number, rollouts=wire.Rollouts(step=number, prompts=["p"], completions=["c"]))


def send(channel, hello, uploads):
    stream = TrainerServiceStub(channel).Stream
    return list(stream(iter([wire.Upload(hello=hello), *uploads]), 30, authorization("trainer")))


def refusal(call):
    with pytest.raises(grpc.RpcError) as raised:
        call()
    return raised.value.code()


def test_any_history_of_resends_gaps_reconnects_and_resumes(shared_sidecar, channel):
    class Sender(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.hello, self.written, self.unsent = new_hello(), [], []
            self.stored = [wire.Upload()]

        @rule(
            kind=st.sampled_from(["rollouts", "scores", "resume"]),
            step=st.integers(0, 5),
            gap=st.integers(0, 2),
        )
        def write(self, kind, step, gap):
            bodies = {
                "rollouts": wire.Rollouts(step=step, prompts=["p"], completions=["c"]),
                "scores": wire.Scores(step=step, case_ids=list("abcdefgh"), scores=[step % 2] * 8),
                "resume": wire.Resume(step=step),
            }
            number = (self.written[-1].number if self.written else 0) + 1 + gap
            self.written.append(wire.Upload(number=number, **{kind: bodies[kind]}))
            self.unsent.append(self.written[-1])

        @precondition(lambda self: self.written)
        @rule(data=st.data())
        def repeat(self, data):
            self.unsent.insert(0, data.draw(st.sampled_from(self.written)))

        @rule()
        def reconnect(self):
            for upload in self.unsent:
                self.stored += [upload] * (upload.number > self.stored[-1].number)
            assert send(channel, self.hello, self.unsent)[-1].durable_through == self.stored[-1].number
            self.unsent = []
            counts, status = (
                Counter(u.WhichOneof("body") for u in self.stored),
                shared_sidecar.status(self.hello.run_id),
            )
            assert (status.rollouts, status.reads) == (counts["rollouts"], counts["scores"])
            assert (status.attempt, status.failed_reads) == (1 + counts["resume"], 0)
            assert status.verdict.reason != "internal_error"

        def teardown(self):
            self.reconnect()

    run_state_machine_as_test(Sender, settings=settings(max_examples=8, stateful_step_count=20))


def test_a_senseless_upload_is_logged_and_blocks_nothing(shared_sidecar, channel):
    hello, uneven = new_hello(), rollout(1)
    uneven.rollouts.rewards.extend([1, 2])
    downloads = send(channel, hello, [uneven, rollout(2)])
    assert "upload 1 was rejected" in " ".join(download.notice for download in downloads)
    assert (downloads[-1].durable_through, shared_sidecar.status(hello.run_id).rollouts) == (2, 1)


def test_a_stream_needs_a_hello_and_numbers(channel):
    assert refusal(lambda: send(channel, wire.Hello(), [])) == grpc.StatusCode.INVALID_ARGUMENT
    assert refusal(lambda: send(channel, new_hello(), [rollout(0)])) == grpc.StatusCode.INVALID_ARGUMENT


def test_health_and_reflection_need_no_token(channel):
    reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert reply.status == reply.SERVING
    reflected = ProtoReflectionDescriptorDatabase(channel)
    assert "holdlight.v1.TrainerService" in reflected.get_services()
    assert reflected.FindFileContainingSymbol("holdlight.v1.Verdict").name == "holdlight/v1/trainer.proto"


def test_a_trainers_token_opens_none_of_the_operators_calls(channel):
    views, trainers = OperatorServiceStub(channel), TrainerServiceStub(channel)
    operator_calls = [
        lambda token: views.Status(operator.StatusRequest(), metadata=token),
        lambda token: list(views.Query(operator.QueryRequest(sql="FROM cases"), metadata=token)),
        lambda token: list(views.Subscribe(operator.SubscribeRequest(), metadata=token)),
        lambda token: views.Acknowledge(operator.AcknowledgeRequest(), metadata=token),
    ]
    trainer_calls = [
        lambda token: list(trainers.Stream(iter([wire.Upload(hello=new_hello())]), metadata=token)),
        lambda token: list(trainers.Fetch(wire.FetchRequest(), metadata=token)),
    ]
    for call in operator_calls:
        assert refusal(lambda call=call: call(authorization("trainer"))) == grpc.StatusCode.PERMISSION_DENIED
    for call in operator_calls + trainer_calls:
        for token in [(), [("authorization", "Bearer wrong")]]:
            assert refusal(lambda call=call, token=token: call(token)) == grpc.StatusCode.UNAUTHENTICATED


def test_tokens_and_data_are_the_owners_alone(shared_sidecar):
    for path in [
        token_file("trainer"),
        token_file("operator"),
        shared_sidecar.data,
        *shared_sidecar.data.iterdir(),
    ]:
        assert not path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO), path


def test_a_subscriber_hears_each_later_event_in_order(channel):
    views, hello = OperatorServiceStub(channel), new_hello()
    seq = views.Status(operator.StatusRequest(), metadata=authorization("operator")).seq
    feed = views.Subscribe(
        operator.SubscribeRequest(after_seq=seq, follow=True), 30, authorization("operator")
    )
    send(channel, hello, [rollout(1), rollout(2)])
    heard = []
    # Other tests' runs share the sidecar, and may still be ending.
    while len(own := [record for record in heard if record.event.run_id == hello.run_id]) < 3:
        heard += next(feed).records
    feed.cancel()
    assert [record.seq for record in heard] == list(range(seq + 1, seq + 1 + len(heard)))
    assert own[0].event.run_started.name == "raw"


@pytest.mark.slow
@pytest.mark.parametrize("taken", ["folder", "port"])
def test_a_second_sidecar_is_refused(shared_sidecar, tmp_path, taken):
    data, address = (
        (shared_sidecar.data, "127.0.0.1:0") if taken == "folder" else (tmp_path, shared_sidecar.address)
    )
    command = [
        sys.executable,
        "-m",
        "holdlight_sidecar",
        "serve",
        "--data",
        data,
        "--listen",
        address,
        "--metrics=off",
    ]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert {"folder": "another sidecar is using it", "port": "it is in use"}[taken] in done.stderr


@pytest.mark.slow
def test_tls(sidecar, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "cert.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    running = sidecar("--tls-cert", certificate, "--tls-key", key)
    monkeypatch.setenv("HOLDLIGHT_CA_FILE", os.fspath(certificate))
    with holdlight.connect(running.address, run="secure") as run:
        run.rollouts(0, prompts=["p"], completions=["c"])
        assert run.flush()
    assert running.status(run.id).rollouts == 1
    monkeypatch.delenv("HOLDLIGHT_CA_FILE")
    assert running.status(run.id).rollouts == 1
