import json

import pytest

from holdlight_sidecar.cli.main import main
from holdlight_sidecar.stats.power import cases_needed, smallest_difference


def power(capsys, words):
    assert main(["power", "--json", *words.split()]) == 0
    return json.loads(capsys.readouterr().out)


def test_known_values(capsys):
    needed = power(capsys, "--sd 0.21 --delta 0.007")
    assert (needed["cases"], round(needed["labelling_hours"])) == (7064, 1177)
    assert round(power(capsys, "--sd 0.21 --cases 86")["margin"], 3) == 0.044


@pytest.mark.parametrize("cases", [2, 86, 500, 50_000])
def test_the_two_questions_are_inverses(cases):
    assert cases_needed(0.4, smallest_difference(0.4, cases, power=0.9), power=0.9) == cases


@pytest.mark.parametrize(
    "words",
    [
        "--sd -1 --delta 1",
        "--sd nan --cases 9",
        "--sd 1 --delta 0",
        "--sd 1 --delta 1e-300",
        "--sd 1 --cases 0",
        "--sd 1 --delta 1 --power 80",
        "--sd 1 --delta 1 --alpha 5",
    ],
)
def test_impossible_questions_are_refused(capsys, words):
    assert main(["power", *words.split()]) == 2
    assert "give" in capsys.readouterr().err
