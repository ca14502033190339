import json
import runpy
from pathlib import Path

import pytest

from holdlight_sidecar.cli.main import main

EXAMPLE = Path(__file__).parents[2] / "examples" / "synthetic_sweep"
SYNTHETIC = [EXAMPLE / "scores.csv", "--prompts", EXAMPLE / "prompts.jsonl"]


@pytest.fixture
def report(capsys, monkeypatch):
    """The JSON, or the message where it is meant to fail."""
    monkeypatch.setenv("HOLDLIGHT_EMBEDDING_MODEL", "none")

    def run(*words, code=0):
        assert main(["report", "--json", "--scores", *map(str, words)]) == code
        output = capsys.readouterr()
        return output.err if code else json.loads(output.out)

    return run


@pytest.fixture
def table(tmp_path):
    def write(reads, cases=None):
        """`reads` gives how many of 100 cases are right, by run or by run and step."""
        lines = ["run,step,case_id,score"]
        for key, right in reads.items():
            run, step = key if isinstance(key, tuple) else (key, 0)
            lines += [
                f"{run},{step},{case},{int(case < right)}" for case in (cases or {}).get(run, range(100))
            ]
        (path := tmp_path / "scores.csv").write_text("\n".join(lines))
        return path

    return write


def test_the_synthetic_example(report):
    facts = report(*SYNTHETIC)
    assert facts["range"] == pytest.approx([0.828, 0.835], abs=5e-4)
    assert (facts["reproduces"], facts["tied"]) == (True, ["seed-7", "seed-13", "seed-29"])
    assert (facts["highest"], facts["proposal"], facts["axis"]) == ("seed-29", "seed-7", "tokens")
    assert [each["candidate"] for each in facts["flags"]] == ["seed-13"]
    assert facts["separation"][0]["labelling_hours"] > 1000
    assert report(*SYNTHETIC, "--axes", "cost", "--input-price", 3)["axis"] == "cost"


def test_the_example_is_what_its_script_writes(tmp_path):
    runpy.run_path(str(EXAMPLE / "make.py"))["write"](tmp_path)
    for name in ("scores.csv", "prompts.jsonl"):
        assert (tmp_path / name).read_text() == (EXAMPLE / name).read_text()


def test_real_rl_seeds_differ_and_methods_are_not_pooled(report, shared_data):
    words = [shared_data / "scores/gsm8k_rl_seeds.csv", "--baseline", "drgrpo_g4_safe/seed42"]
    facts = report(*words)
    assert (facts["outcome"], facts["tied"], facts["axis"]) == (
        "winners_differ",
        ["spo_full/seed46"],
        "score",
    )
    assert [(each["seeds"], each["reproduces"]) for each in facts["methods"]] == [
        (3, False),
        (6, True),
        (9, True),
        (4, True),
    ]
    flat = report(*words, "--runs", "drgrpo_g4_safe")
    assert (len(flat["tied"]), flat["reproduces"], flat["proposal"]) == (3, False, "drgrpo_g4_safe/seed42")


def test_real_prompt_searches(report, shared_data):
    words = [
        shared_data / "prompts/gepa_test_scores.csv",
        "--prompts",
        shared_data / "prompts/gepa_prompts.jsonl",
    ]
    assert "--runs 'qwen3-1.7b/hover/seed*'" in report(*words, code=2)
    hover = report(*words, "--runs", "hover")
    assert hover["tied"] == ["qwen3-1.7b/hover/seed42", "qwen3-1.7b/hover/seed456"]
    assert (hover["outcome"], hover["axis"]) == ("winners_differ", "tokens")
    hotpot = report(*words, "--runs", "*hotpot*")
    assert (len(hotpot["tied"]), hotpot["axis"], hotpot["outcome"]) == (1, "none", "near_identical")
    assert hotpot["range"] == pytest.approx([0.83, 0.8733], abs=1e-4)
    assert 0.005 < hotpot["variance"]["read_sd"] < 0.02
    assert len(report(*words, "--baseline", "qwen3-1.7b/hover/seed1024")["candidates"]) == 5


def test_winners_are_last_steps_and_the_first_is_the_baseline(report, table):
    steps = {(run, step): right for run in "abc" for step, right in [(0, 40), (5, 90)]}
    steps |= {("a", 10): 60, ("b", 10): 61, ("c", 10): 62}
    facts = report(table(steps | {("d", 0): 40}))
    assert (facts["range"], facts["baseline"], facts["reproduces"]) == ([0.6, 0.62], "baseline", True)
    assert [each["name"] for each in facts["missing"]] == ["d"]
    facts = report(table(steps), "--baseline", "a@5")
    assert (facts["distinct_seeds"], facts["reproduces"], facts["proposal"]) == (3, False, "a@5")
    assert report(table(steps | {("c", 0): 5}))["baseline"] is None


def test_runs_are_compared_on_the_cases_that_they_share(report, table):
    path = table({"a": 80, "b": 80, "c": 80, "cut": 80}, {"b": range(80), "cut": range(10)})
    facts = report(path)
    assert (facts["range"], [each["name"] for each in facts["missing"]]) == ([1, 1], ["cut"])
    assert "80 cases that these runs share" in str(facts["text"])


def test_runs_that_agree_on_every_case_are_one_search(report, table):
    facts = report(table({"baseline": 40, "s1": 60, "s2": 60, "s3": 60}))
    assert (facts["outcome"], facts["distinct_seeds"], facts["reproduces"]) == ("near_identical", 1, None)
    assert report(table({"baseline": 40, "s1": 99, "s2": 99, "s3": 99}))["reproduces"] is True


def test_lower_is_better(report, table):
    facts = report(
        table({"start": 80, "s1": 20, "s2": 60, "s3": 61}), "--baseline", "start", "--lower-is-better"
    )
    assert (facts["reproduces"], facts["proposal"], facts["axis"]) == (True, "s1", "score")
    assert facts["mean_gain"]["delta"] == pytest.approx(-0.33)


@pytest.mark.parametrize(
    ("names", "methods"),
    [
        (["first", "second", "third"], 1),
        (["seed1-1001", "seed2-1002", "seed3-1003"], 1),
        (["ppo-s1", "dpo-s1", "grpo-s1"], 3),
        (["lr-1e-5", "lr-3e-5", "lr-1e-4"], 3),
        (["ppo_1", "ppo_2", "dpo_3"], 2),
    ],
)
def test_methods_are_told_by_name(report, table, names, methods):
    assert len(report(table(dict.fromkeys(names, 50)))["methods"]) == methods


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.json", '{"s1": "A long prompt.", "s2": "Short."}'),
        ("p.csv", "\ufeffRun;Prompt\r\ns1;A long prompt.\r\ns2;Short.\r\n"),
        ("p.jsonl", '{"seed": 2, "prompt": "Short."}\n{"seed": 1, "prompt": "A long prompt."}'),
    ],
)
def test_prompt_files(report, table, tmp_path, name, text):
    (tmp_path / name).write_text(text, "utf-8")
    facts = report(table({"s1": 51, "s2": 50}), "--prompts", tmp_path / name)
    assert (facts["proposal"], facts["axis"]) == ("s2", "tokens")


def test_bad_requests_get_a_cure(report, table, tmp_path):
    path, prompts = table({"s1": 51, "s2": 50}), tmp_path / "p.csv"
    assert "s1 and s2" in report(path, "--baseline", "s3", code=2)
    assert "no run matches" in report(path, "--runs", "t*", code=2)
    assert "besides the baseline" in report(path, "--runs", "s1", "--baseline", "s1", code=2)
    assert "never decides" in report(path, "--axes", "score", code=2)
    assert "--input-price" in report(path, "--input-price", "nan", code=2)
    assert "--data" in report(path, "--data", tmp_path, code=2)
    for text, cure in [
        ("run,prompt\nother,Hi", "none of its prompts"),
        ("run,prompt\ns1,Hi\ns1,Ho", "line 2 and line 3"),
        ("run,prompt,rating\ns1,Hi,9", "line 2: rating"),
        ("run,seed\ns1,1", "no prompt"),
    ]:
        prompts.write_text(text)
        assert cure in report(path, "--prompts", prompts, code=2)
