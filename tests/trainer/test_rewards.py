import math

import pytest
import torch

from holdlight_trainer.errors import InputError
from holdlight_trainer.rewards import Rewards, weighted_total
from holdlight_trainer.settings import Settings

ROWS = [{"prompt": "1+1", "answer": "2"}, {"prompt": [{"role": "user", "content": "2+2"}], "answer": "4"}]


def score(tmp_path, source, *names, **settings):
    (tmp_path / "mine.py").write_text(source)
    specs = [f"{tmp_path / 'mine.py'}:{name}" for name in names]
    rewards = Rewards(Settings(model="m", data="d", out="o", reward=specs, group_size=2, **settings), ROWS[0])
    try:
        return rewards(ROWS, ["2", "5"], [(7, 1), (8,)], step=3)
    finally:
        rewards.close()


def test_functions_are_called_as_trl_calls_them(tmp_path):
    source = """
def right(prompts, completions, completion_ids, answer, trainer_state):
    assert prompts[0] == "1+1" and answer == ["2", "4"] and trainer_state.global_step == 2
    assert completions == ["2", [{"role": "assistant", "content": "5"}]]
    return [True, 0]

async def length(completion_ids, **_):
    return [len(ids) for ids in completion_ids]
"""
    scores = score(tmp_path, source, "right", "length", reward_weights=[1, -0.25])
    assert {name: part.tolist() for name, part in scores.parts.items()} == {"right": [1, 0], "length": [2, 1]}
    assert scores.total.tolist() == [0.5, -0.25]


@pytest.mark.parametrize("missing", ["None", "float('inf')", "float('nan')"])
def test_what_is_not_a_number_is_missing(tmp_path, missing):
    scores = score(tmp_path, f"def f(**_): return [{missing}, 1]", "f")
    assert scores.total.isnan().tolist() == [True, False]


def test_a_missing_part_never_counts_as_zero_against_a_group_mate():
    nan = math.nan
    one_lacks, all_lack, nothing = [[nan, 1], [1, 1]], [[nan, 2], [nan, 3]], [[nan, nan], [nan, nan]]
    total = weighted_total(torch.tensor(one_lacks + all_lack + nothing), torch.ones(2), group_size=2)
    assert total.tolist() == pytest.approx([nan, 2, 2, 3, nan, nan], nan_ok=True)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def g(**_): ...", "has no function 'f'"),
        ("def f(:", "cannot load"),
        ("def f(solution, **_): ...", "solution.*columns"),
        ("def f(**_): return [1]", "1 values for 2 completions"),
        ("def f(**_): return 1.0", "list of numbers"),
    ],
)
def test_a_bad_function_is_named(tmp_path, source, message):
    with pytest.raises(InputError, match=message):
        score(tmp_path, source, "f")
