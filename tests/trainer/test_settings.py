import pytest

from holdlight_trainer.cli import main, parse

REQUIRED = ["--model", "m", "--data", "d", "--reward", "a:b", "--out", "o"]


def test_flags_override_the_file(tmp_path):
    (tmp_path / "run.toml").write_text('\ufeffsteps = 7\nseed = 1\non_hold = "rollback"\n')
    settings, as_json = parse([*REQUIRED, "--config", str(tmp_path / "run.toml"), "--seed", "2"])
    assert (settings.steps, settings.seed, settings.on_hold, as_json) == (7, 2, "rollback", False)


@pytest.mark.parametrize(
    ("flags", "toml", "message"),
    [
        (["--stepz", "3"], "", "unrecognized arguments: --stepz"),
        (["--group-size", "1"], "", "--group-size: input should be greater than or equal to 2"),
        (["--learning-rate", "nan"], "", "--learning-rate: input should be a finite number"),
        (["--reward-weights", "1", "2"], "", "--reward-weights has 2 values and --reward has 1"),
        ([], "stepz = 3", "run.toml, key stepz: no such setting"),
        ([], "steps = ", "run.toml: cannot be read as TOML"),
        (["--\x1b[2J"], "", r"--\x1b[2J"),
    ],
)
def test_bad_settings_exit_2_with_one_line(tmp_path, capsys, flags, toml, message):
    (tmp_path / "run.toml").write_text(toml)
    assert main([*REQUIRED, "--config", str(tmp_path / "run.toml"), *flags]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
