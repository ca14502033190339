"""Reads on a real two-node Ray cluster, against what a single engine says."""

import re
import shutil
import signal
import socket
import time

import pytest

import holdlight
from holdlight_sidecar.checkpoints.weights import checkpoint_weights
from holdlight_sidecar.engines.interface import Request, Workload, sample_all
from holdlight_sidecar.engines.opening import open_engine
from holdlight_sidecar.engines.settings import EngineSettings, SamplingSettings
from holdlight_sidecar.errors import InputError
from models import write_frozen
from ray_cluster import Cluster
from sidecar_process import Sidecar, eventually

pytestmark = pytest.mark.slow

PROMPTS = [f"Secret question {n}: what is {n * 37} + {n}?" for n in range(96)]
ENGINE = {"engine": "transformers", "dtype": "float32"}
WORKLOAD = Workload(PROMPTS, SamplingSettings(max_tokens=12))


@pytest.fixture(scope="module")
def cluster():
    with Cluster() as running:
        running.add("east", environment={"TZ": "UTC-1"})
        running.add("west", environment={"TZ": "UTC+1"})
        yield running


@pytest.fixture(scope="module")
def alone(models, tmp_path_factory):
    """Each case's completion from one engine, by weights."""
    settings, said = EngineSettings(model=str(models / "start"), **ENGINE), {}
    requests = [Request(case, prompt, WORKLOAD.sampling, 0) for case, prompt in enumerate(PROMPTS)]
    with open_engine(settings, [WORKLOAD], tmp_path_factory.mktemp("alone") / "engine.log") as opened:
        for name in ("start", "other", "adapter"):
            opened.engine.load(checkpoint_weights(opened.start, models / name))
            batches = sample_all(opened.engine, requests)
            said[name] = sorted((f"case-{s.id}", s.completion) for batch in batches for s in batch)
    return said


def completions(sidecar, run, step):
    sql = """SELECT case_id, completion FROM sample_rows JOIN events USING (seq)
             WHERE run_id = ? AND step = ? ORDER BY case_id"""
    return [tuple(row.values()) for row in sidecar.sql(sql, run.id, step)]


class TestASidecar:
    @pytest.fixture(scope="class")
    @staticmethod
    def pooled(cluster, models, tmp_path_factory):
        folder = tmp_path_factory.mktemp("pooled")
        flags = [f"--{name}={value}" for name, value in ENGINE.items()] + ["--max-tokens=12"]
        flags += ["--model", models / "start", "--grader", "regex:[a-m]", "--answer-column", "none"]
        flags += ["--frozen", write_frozen(folder / "frozen.jsonl", PROMPTS, [""] * len(PROMPTS))]
        flags += ["--ray", cluster.address, "--ray-workers", 2, "--ray-shard", 8, "--ray-copy-weights"]
        running = Sidecar(folder, *flags).start()
        try:
            running.wait_to_say("engine ready")
            yield running
        finally:
            running.stop(signal.SIGKILL)
        for node in cluster.nodes:
            eventually(lambda node=node: not (node.engines() or list(node.scratch.glob("holdlight-*"))))

    def test_runs_take_turns_and_each_gets_its_own_weights(self, pooled, cluster, models, alone):
        with (
            holdlight.connect(pooled.address, run="eager") as eager,
            holdlight.connect(pooled.address, run="modest") as modest,
        ):
            modest.wait(0, 120)
            for step in range(1, 21):
                eager.checkpoint(step, models / "other")
            modest.checkpoint(1, models / "adapter")
            modest.wait(1, 120)
            eager.wait(20, 120)
            assert completions(pooled, eager, 20) == alone["other"] != alone["start"]
            assert completions(pooled, modest, 1) == alone["adapter"] != alone["start"]
        sql = """SELECT run_id, kind FROM events
                 WHERE kind IN ('checkpoint_announced', 'read_started') AND step > 0 ORDER BY seq"""
        order = [tuple(row.values()) for row in pooled.sql(sql)]
        began, ended = (order.index((modest.id, kind)) for kind in ("checkpoint_announced", "read_started"))
        assert order[began:ended].count((eager.id, "read_started")) <= 1
        assert all(list(node.scratch.glob("holdlight-*/*/model.safetensors")) for node in cluster.nodes)

    def test_a_killed_worker_and_a_stuck_one_cost_no_sample(self, pooled, cluster, models, alone):
        east, west = cluster.nodes
        [stuck], [doomed] = east.engines(), west.engines()
        with holdlight.connect(pooled.address, run="unlucky") as run:
            run.checkpoint(1, models / "other")
            # In fits and starts, so that both are stopped part of the way through, on any machine.
            while not (begun := completions(pooled, run, 1)):
                for engine in (stuck, doomed):
                    engine.resume()
                    time.sleep(0.005)
                    engine.suspend()
                time.sleep(0.05)
            assert len(begun) < len(PROMPTS)
            doomed.parent().kill()
            verdict = run.wait(1, 240)
            stuck.resume()
            # So the rest came from the replacement, which began with the starting model.
            assert completions(pooled, run, 1) == alone["other"]
            expected = sum(bool(re.search("[a-m]", text)) for _, text in alone["other"]) / len(PROMPTS)
            assert 0 < verdict.score == pytest.approx(expected)

            run.checkpoint(2, models / "start")
            run.wait(2, 120)
            assert completions(pooled, run, 1) == alone["other"]
            assert completions(pooled, run, 2) == alone["start"]
        assert not doomed.is_running() or doomed.status() == "zombie"
        assert "lost the worker" in pooled.output.read_text()
        assert "holdlight_engine_starts_total 1.0" in pooled.metrics()


def describe(model, scratch, **settings):
    chosen = EngineSettings(model=str(model), **ENGINE, **settings)
    with open_engine(chosen, [WORKLOAD], scratch / "engine.log") as opened:
        return opened.engine.describe()


def test_workers_agree_on_the_time_and_are_refused_if_they_render_other_prompts(cluster, models, tmp_path):
    dated = shutil.copytree(models / "start", tmp_path / "dated")
    (dated / "chat_template.jinja").write_text("It is {{ strftime_now('%H') }}. {{ messages[0].content }}")
    assert describe(dated, tmp_path, ray=cluster.address, ray_workers=2).workloads
    (dated / "chat_template.jinja").write_text("{{ range(99999) | random }} {{ messages[0].content }}")
    with pytest.raises(InputError, match=r"another protocol \(prompts"):
        describe(dated, tmp_path, ray=cluster.address, ray_workers=2)
    assert not [file for node in cluster.nodes for file in node.scratch.glob("holdlight-*/*/*")]


def test_a_cluster_without_room_says_what_it_lacks(cluster, models, tmp_path):
    with pytest.raises(InputError, match=r"no node has room .* 2 GPU \(0 free"):
        describe(models / "start", tmp_path, ray=cluster.address, ray_gpus=2, ray_wait=0.5)


def test_no_cluster_is_said_at_once(models, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="cannot join a cluster"):
            describe(models / "start", tmp_path, ray=f"127.0.0.1:{deaf.getsockname()[1]}")
