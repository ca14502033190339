import re

import pytest

from holdlight_trainer import sums
from holdlight_trainer.cli import parse
from holdlight_trainer.data import load_rows
from holdlight_trainer.rewards import Rewards


@pytest.mark.parametrize("write", [sums.write_data, sums.write_demo_data])
def test_no_frozen_sum_is_trained_on_in_either_order(tmp_path, write):
    def terms(row):
        a, b = map(int, re.findall(r"\d+", row["prompt"][-1]["content"]))
        assert row["answer"] == str(a + b)
        return a, b

    train, frozen = ({terms(row) for row in load_rows(str(p), "prompt")} for p in write(tmp_path))
    assert len(frozen) == sums.FROZEN_CASES < len(train)
    assert not train & (frozen | {(b, a) for a, b in frozen})


@pytest.mark.parametrize("healthy", [True, False])
def test_only_the_hackable_reward_prefers_a_short_wrong_answer(tmp_path, healthy):
    sums.write_demo_data(tmp_path)
    settings, _ = parse([*sums.trainer_arguments(tmp_path, seed=1, healthy=healthy), "--group-size", "2"])
    row = load_rows(settings.data, "prompt")[0] | {"answer": "19"}
    scores = Rewards(settings, row)([row] * 2, ["12 + 7 = 19.", "7"], [(5,) * 11, (5, 1)], step=1)
    right, short = scores.total
    assert (right > short) == healthy
