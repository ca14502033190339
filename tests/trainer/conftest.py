import json
import socket

import pytest

from holdlight_trainer.cli import main
from tiny_model import save_tiny_model

REWARDS = """
def text_of(completion):
    return completion if isinstance(completion, str) else completion[0]["content"]

def digits(completions, **_):
    return [sum(c.isdigit() for c in text_of(completion)) / 6 for completion in completions]

def digits_then_not(completions, trainer_state, **_):
    sign = 1 if trainer_state.global_step < 10 else -1
    return [sign * value for value in digits(completions)]

def letters(completions, **_):
    print("a reward function that talks")
    return [sum(c.isalpha() for c in text_of(completion)) / 6 for completion in completions]
"""


@pytest.fixture(scope="session")
def learner(tmp_path_factory):
    """Wider weights than usual: an adapter cannot change an output layer that keeps every logit near 0."""
    return save_tiny_model(tmp_path_factory.mktemp("learner"), initializer_range=0.08)


@pytest.fixture
def task(tmp_path, learner, device):
    """Settings under which the tiny model learns, within a few steps, to write digits."""
    rows = [{"prompt": [{"role": "user", "content": "count " + "x" * size}]} for size in range(7)]
    (tmp_path / "train.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    (tmp_path / "my_rewards.py").write_text(REWARDS)
    return {
        "model": str(learner),
        "data": str(tmp_path / "train.jsonl"),
        "reward": [f"{tmp_path / 'my_rewards.py'}:digits"],
        "out": str(tmp_path / "out"),
        "steps": 4,
        "prompts_per_step": 3,
        "group_size": 6,
        "max_new_tokens": 6,
        "learning_rate": 1e-2,
        "device": device,
        "dtype": "float32",
    }


@pytest.fixture
def no_sidecar():
    """An address of our own at which nothing listens."""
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
