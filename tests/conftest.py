from pathlib import Path

import pytest
from hypothesis import settings

from holdlight_sidecar.cli.main import main

pytest_plugins = ["sidecar_process", "tiny_model", "models"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the trainer and the engines on the first GPU")


@pytest.fixture(scope="session")
def device(request):
    return "cuda" if request.config.getoption("--gpu") else "cpu"


@pytest.fixture(scope="session")
def shared_data():
    """Real public files that live beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("no shared/data beside the checkout")
    return folder


@pytest.fixture
def holdlight_says(capsys):
    """Run a command in this process. Returns its output, or its message if it is meant to fail."""

    def run(*words, code=0):
        capsys.readouterr()
        returned = main(list(map(str, words)))
        output = capsys.readouterr()
        assert returned == code, output
        return output.err if code == 2 else output.out

    return run
