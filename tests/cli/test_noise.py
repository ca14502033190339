import json
import subprocess
import sys

import pytest

from models import write_frozen

# Half the cases are easy, the completion adds a little, and the judge is mostly chance.
JUDGE = """
import random, zlib
random.seed(0)

def judge(completion, answer):
    return 0.2 * int(answer) + 0.1 * (zlib.crc32(completion.encode()) % 2) + 0.7 * (random.random() < 0.5)
"""


@pytest.mark.slow
def test_each_source_of_noise_is_told_apart(models, tmp_path):
    frozen = write_frozen(tmp_path / "frozen.jsonl", [f"Question {n}" for n in range(200)], "01" * 100)
    (tmp_path / "judge.py").write_text(JUDGE)
    flags = f"--frozen {frozen} --grader {tmp_path}/judge.py:judge --engine transformers --temperature 2"
    flags += f" --model {models}/start --checkpoint {models}/other --max-tokens 4 --gradings 20 --json"
    noise = json.loads(
        subprocess.check_output([sys.executable, "-m", "holdlight_sidecar", "noise", *flags.split()])
    )
    assert noise["variance"] == {
        "grader": pytest.approx(0.7**2 / 4, abs=0.005),
        "sampling": pytest.approx(0.1**2 / 4, abs=0.002),
        "cases": pytest.approx(0.2**2 / 4, abs=0.005),
    }
    assert noise["remedy"] == "grader"
