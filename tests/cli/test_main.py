from importlib.metadata import version

import pytest

from holdlight_sidecar.cli import demo
from holdlight_sidecar.cli.main import COMMANDS, main


def test_the_version_is_the_installed_one(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"holdlight {version('holdlight')}\n"


def test_no_command_lists_them_all(capsys):
    with pytest.raises(SystemExit, match="2"):
        main([])
    said = capsys.readouterr().err
    assert all(f"\n    {name}" in said for name in COMMANDS)


def test_the_demo_names_its_extra_before_it_downloads_a_model(monkeypatch, capsys):
    monkeypatch.setattr(demo, "find_spec", lambda name: None)
    monkeypatch.setattr(demo, "StartingModel", None)
    assert main(["demo"]) == 2
    assert "[demo] extra" in capsys.readouterr().err
