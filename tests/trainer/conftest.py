import json
import socket

import pytest

from holdlight_trainer.cli import main

REWARDS = """
def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]

def digits(completions, **_):
    return [sum(c.isdigit() for c in text_of(completion)) / 6 for completion in completions]

def letters(completions, **_):
    print("a reward function that talks")
    return [sum(c.isalpha() for c in text_of(completion)) / 6 for completion in completions]
"""


@pytest.fixture
def task(tmp_path, tiny_model):
    """Settings under which the tiny model learns, within a few steps, to write digits."""
    rows = [{"prompt": [{"role": "user", "content": "count " + "x" * size}]} for size in range(7)]
    (tmp_path / "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (tmp_path / "my_rewards.py").write_text(REWARDS)
    return {
        "model": str(tiny_model),
        "data": str(tmp_path / "train.jsonl"),
        "reward": [f"{tmp_path / 'my_rewards.py'}:digits"],
        "out": str(tmp_path / "out"),
        "steps": 4,
        "prompts_per_step": 3,
        "group_size": 6,
        "max_new_tokens": 6,
        "learning_rate": 1e-2,
        "device": "cpu",
        "dtype": "float32",
    }


@pytest.fixture
def no_sidecar(tmp_path, monkeypatch):
    """An address of our own at which nothing listens."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
def train(task, capsys):
    """Run the command on the task with some settings changed, and return its events by kind."""

    def train(sidecar, **changes):
        flags = ["--json", "--sidecar", sidecar]
        for name, value in (task | changes).items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                flags.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                flags += [f"--{flag}", *map(str, value if isinstance(value, list) else [value])]
        status = main(flags)
        printed = capsys.readouterr()
        if status:
            raise SystemExit(f"exit {status}: {printed.err.splitlines()[-1]}")
        events = {}
        for event in map(json.loads, printed.out.splitlines()):
            events.setdefault(event.pop("event"), []).append(event)
        return events

    return train
