import pytest

from holdlight_sidecar.cli.main import main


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
