from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def harness_python():
    """The Python that has Inspect and lm-evaluation-harness, whose pins differ from the project's."""
    python = Path(__file__).parents[2] / ".venv-harness/bin/python"
    if not python.exists():
        pytest.skip("run `make .venv-harness/installed`")
    return str(python)
