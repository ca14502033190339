"""What an engine's process promises, with the real sampler around a scripted decoder."""

import pytest

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.child import ChildDied, ChildError, ChildTimeout
from holdlight_sidecar.engines.interface import EngineSpec, Request, Workload
from holdlight_sidecar.engines.process import EngineProcess
from holdlight_sidecar.engines.settings import EngineSettings, SamplingSettings
from sidecar_process import eventually

pytestmark = pytest.mark.slow

SAMPLER = """
import time
from pathlib import Path
from holdlight_sidecar.engines.interface import Generated
from holdlight_sidecar.engines.sampler import Sampler

class Echo:
    version, busy, server = "1", [], None
    def load(self, weights): pass
    def add(self, requests): self.busy += requests
    def abort(self, keys): pass
    def step(self):
        request = self.busy.pop(0)
        if request.seed == 1:
            raise RuntimeError("out of memory")
        time.sleep(request.seed)
        if not self.busy:
            Path(__file__).with_name("idle").touch()
        return [Generated(request.key, request.tokens[1:-2], "stop")]

class Echoing(Sampler):
    def _start_decoder(self, dtype, serves):
        return Echo()
"""
FAILS, HANGS = 1, 600
SAMPLING = SamplingSettings()


@pytest.fixture
def engine(tmp_path, monkeypatch, tiny_model):
    (tmp_path / "echoing.py").write_text(SAMPLER)
    monkeypatch.syspath_prepend(tmp_path)
    spec = EngineSpec("scripted", tiny_model, Weights({}, "start"), EngineSettings())
    started = EngineProcess(spec, [Workload(["x"], SAMPLING)], tmp_path / "engine.log", "echoing:Echoing")
    started.load(Weights({}, "checkpoint"))
    yield started
    started.stop()


def test_the_engine_goes_on_while_the_grader_is_busy_and_reports_a_failure_last(engine, tmp_path):
    engine.add([Request(number, str(number), SAMPLING, 0) for number in range(300)])
    eventually((tmp_path / "idle").exists)
    engine.abort([5])
    engine.add([Request(300, "", SAMPLING, FAILS)])
    said = []
    with pytest.raises(ChildError, match="out of memory"):  # noqa: PT012
        while True:
            said += [sample.completion for sample in engine.finished(60)]
    assert said == [str(number) for number in range(300) if number != 5]


def test_a_stuck_engine_is_ended_and_its_successor_does_not_sample_the_starting_model(engine):
    engine.add([Request(0, "", SAMPLING, HANGS)])
    assert engine.finished(0.1) == []
    engine._timeout = 2
    with pytest.raises(ChildTimeout):  # noqa: PT012
        while True:
            engine.finished(0.1)
    assert not engine.up
    engine.describe()
    with pytest.raises(ChildDied, match="no weights"):
        engine.add([Request(1, "", SAMPLING, 0)])
