"""What the sidecar's side of an engine promises, with a scripted sampler in a real process."""

import pytest

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.child import ChildDied
from holdlight_sidecar.engines.interface import EngineSpec
from holdlight_sidecar.engines.process import EngineProcess
from holdlight_sidecar.engines.settings import ReadSettings
from sidecar_process import eventually

SAMPLER = """
class Sampler:
    def __init__(self, spec, prompts):
        self.finished = spec.model_folder / "finished"
    def describe(self):
        return "scripted"
    def load(self, weights):
        pass
    def sample(self, draws, prompt):
        yield from ([draw] for draw in draws)
        self.finished.touch()
"""


@pytest.fixture
def engine(tmp_path, monkeypatch):
    (tmp_path / "echoing.py").write_text(SAMPLER)
    monkeypatch.syspath_prepend(tmp_path)
    spec = EngineSpec("scripted", tmp_path, Weights({}, "start"), ReadSettings())
    started = EngineProcess(spec, [], tmp_path / "engine.log", "echoing:Sampler")
    started.load(Weights({}, "checkpoint"))
    yield started
    started.stop()


def test_an_engine_restarted_since_the_load_does_not_sample_the_starting_model(engine):
    engine.discard()
    engine.describe()
    with pytest.raises(ChildDied, match="no weights"):
        engine.sample([1], "")


def test_the_engine_goes_on_while_the_grader_is_busy(engine, tmp_path):
    more_than_a_socket_holds = [str(n) * 100_000 for n in range(30)]
    batches = engine.sample(more_than_a_socket_holds, "")
    first = next(batches)
    eventually((tmp_path / "finished").exists)
    assert first + [each for batch in batches for each in batch] == more_than_a_socket_holds
