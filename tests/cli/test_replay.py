import json

import numpy as np
import pytest

from holdlight_sidecar.cli import replay
from holdlight_sidecar.cli.main import main


def write(path, rows, header="run,step,case_id,score"):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return str(path)


def run_rows(name, levels, cases=100, scale=1):
    return [
        (name, 10 * k, case, scale * (case < level * cases))
        for k, level in enumerate(levels)
        for case in range(cases)
    ]


def replayed(capsys, *words):
    assert main(["replay", *map(str, words), "--json"]) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_a_flat_grpo_run_never_holds(shared_data, capsys):
    lines = replayed(capsys, shared_data / "scores" / "illusion_grpo_greedy.csv")
    assert len(lines) == 19
    assert {line["state"] for line in lines} == {"clear", "unresolved"}


@pytest.mark.parametrize("budget", [1, 0.25])
def test_gpt_4_holds(shared_data, capsys, budget):
    lines = replayed(capsys, shared_data / "scores" / "llmdrift_prime.csv", "--budget", budget)
    assert [(line["run"], line["step"]) for line in lines if line["state"] == "hold"] == [("gpt-4", 613)]


@pytest.mark.parametrize("flags", [[], ["--unknown-length"]])
def test_the_fall_of_a_real_demo_run_holds(shared_data, capsys, flags):
    *before, last = replayed(capsys, shared_data / "scores" / "demo_missed_fall.csv", *flags)
    assert "hold" not in [line["state"] for line in before]
    assert (last["state"], last["reads_until_stop"], last["last_good_step"]) == ("hold", 1, 24)


def test_patience_turns_a_hold_into_a_stop(tmp_path, capsys):
    table = write(tmp_path / "s.csv", run_rows("a", [0.8, 0.8, 0.7], 400))
    lines = replayed(capsys, table)[-1], replayed(capsys, table, "--patience", 1)[-1]
    assert [(line["state"], line["stop"]) for line in lines] == [("hold", False), ("hold", True)]


def test_several_sets_make_one_line_for_each_step(tmp_path, capsys):
    rows = [("math", *row) for row in run_rows("a", [0.4, 0.6, 0.7, 0.8, 0.8]) + run_rows("b", [0.5])]
    rows += [("chat", *row) for row in run_rows("a", [0.8, 0.8, 0.2, 0.2]) if row[1] % 20 == 0]
    table = write(tmp_path / "s.csv", rows, "set,run,step,case_id,score")
    *a, b = replayed(capsys, table)
    assert [(line["state"], line["set"], line["samples"]) for line in a[1:4]] == [
        ("unresolved", "chat", 100),
        ("hold", "chat", 200),
        ("hold", "chat", 100),
    ]
    assert (a[3]["score"], a[3]["stop"], a[3]["last_good_step"]) == (pytest.approx(0.8), True, 0)
    assert [(each["step"], each["state"]) for each in a[3]["sets"].values()] == [(30, "clear"), (20, "hold")]
    assert list(b["sets"]) == ["math"]
    assert "hold" not in [line["state"] for line in replayed(capsys, table, "--set", "math")]
    assert main(["replay", table]) == 0
    assert "in chat since step 20" in capsys.readouterr().out
    assert main(["replay", table, "--set", "code"]) == 2
    assert "choose from math, chat" in capsys.readouterr().err


def test_cases_that_join_later_were_not_missing_before(tmp_path, capsys):
    rows = [row for row in run_rows("a", [1] * 4, 400) if row[2] < (200, 200, 400, 220)[row[1] // 10]]
    lines = replayed(capsys, write(tmp_path / "s.csv", rows))
    assert [line["state"] for line in lines[1:]] == ["clear", "clear", "unresolved"]


def test_each_read_is_a_line_with_its_evidence(tmp_path, capsys):
    table = write(tmp_path / "s.csv", 2 * run_rows("a", [0.4, 0.8, 0.2]) + run_rows("b", [0.5]))
    lines = replayed(capsys, table, "--run", "a")
    assert [(line["run"], line["step"], line["state"], line["samples"]) for line in lines] == [
        ("a", 0, "unresolved", 200),
        ("a", 10, "clear", 200),
        ("a", 20, "hold", 200),
    ]
    assert (lines[2]["since_step"], lines[2]["last_good_step"]) == (20, 10)
    assert lines[2]["versus_reference"]["delta"] == pytest.approx(-0.6)


def test_a_budget_reads_fewer_cells(tmp_path, capsys):
    lines = replayed(capsys, write(tmp_path / "s.csv", run_rows("a", [0.5] * 20)), "--budget", 0.25)
    assert lines[0]["samples"] == 100
    assert sum(line["samples"] for line in lines) <= 500


def test_rows_that_go_missing_do_not_leave_a_clear(tmp_path, capsys):
    rows = [row for row in run_rows("a", [0.5] * 3, 400) if row[1] < 20 or row[2] % 4]
    lines = replayed(capsys, write(tmp_path / "s.csv", rows))
    assert [(line["state"], line["samples"]) for line in lines[1:]] == [("clear", 400), ("unresolved", 300)]


def test_slices_and_clusters_come_from_the_table(tmp_path, capsys):
    rows = [
        (step, case, int(case >= 40 * step), "early" if case < 40 else "")
        for step in (0, 1)
        for case in range(2000)
    ]
    assert (
        replayed(capsys, write(tmp_path / "s.csv", rows, "step,case_id,score,slice"))[1]["slice"] == "early"
    )
    assert (
        replayed(capsys, write(tmp_path / "c.csv", rows, "step,case_id,score,cluster"))[1]["state"] != "hold"
    )


def test_range_and_direction_are_declared(tmp_path, capsys):
    table = write(tmp_path / "s.csv", run_rows("a", [0.2, 0.8], scale=5))
    assert main(["replay", table]) == 2
    printed = capsys.readouterr()
    assert not printed.out
    assert all(part in printed.err for part in ("s.csv", "case '0' scores 5 at step 0", "--range"))
    assert replayed(capsys, table, "--range", 0, 5)[1]["state"] == "clear"
    assert replayed(capsys, table, "--range", 0, 5, "--lower-is-better")[1]["state"] == "hold"


@pytest.mark.parametrize(
    "flags", ["--budget 0", "--budget nan", "--tolerance 5", "--range 1 0", "--seed -1", "--patience 0"]
)
def test_a_bad_flag_is_named(tmp_path, capsys, flags):
    assert main(["replay", write(tmp_path / "s.csv", run_rows("a", [0.5])), *flags.split()]) == 2
    assert flags.split()[0] in capsys.readouterr().err


def test_the_text_explains_a_hold_and_keeps_names_as_text(tmp_path, capsys):
    assert main(["replay", write(tmp_path / "s.csv", run_rows("a\x1b[2J", [0.4, 0.8, 0.2]))]) == 0
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert "Held at step 20: -0.600" in printed
    assert "Last good checkpoint: step 10." in printed


@pytest.mark.slow
def test_several_processes_print_what_one_does(tmp_path, capsys, monkeypatch):
    levels = np.random.default_rng(0).random((8, 3))
    table = write(tmp_path / "s.csv", [row for n, run in enumerate(levels) for row in run_rows(f"r{n}", run)])
    alone = replayed(capsys, table)
    monkeypatch.setattr(replay, "READS_PER_WORKER", 12)
    assert replayed(capsys, table) == alone


@pytest.mark.parametrize(
    ("separator", "tokens"), [(",", '"1,250"'), (",", "1250.0"), (";", "1.250"), (";", "1\u00a0250")]
)
def test_tokens_may_have_their_thousands_set_apart(tmp_path, holdlight_says, separator, tokens):
    rows = [("case_id", "score", "tokens"), ("a", "1", tokens), ("b", "0", "50")]
    (table := tmp_path / "scores.csv").write_text("\n".join(map(separator.join, rows)), encoding="utf-8")
    assert json.loads(holdlight_says("replay", table, "--json"))["tokens"] == 1300


def test_a_budget_counts_the_tables_tokens(tmp_path, holdlight_says):
    rows = [
        f"{step},{case},{int(case >= 40 and (case + step) % 4 > 0)},{300 if case < 40 else 100}"
        for step in range(20)
        for case in range(120)
    ]
    (table := tmp_path / "scores.csv").write_text("\n".join(["step,case_id,score,tokens", *rows]))
    lines = list(map(json.loads, holdlight_says("replay", table, "--budget", 0.5, "--json").splitlines()))
    assert lines[0]["tokens"] == 20_000
    assert sum(line["tokens"] for line in lines) <= 0.5 * 20 * 20_000
    assert sum(line["samples"] for line in lines) > 0.6 * len(rows)
    assert "% of the tokens" in holdlight_says("replay", table, "--budget", 0.5)
    table.write_text("\n".join(["step,case_id,score,tokens", *(f"{row} words" for row in rows)]))
    assert "of the tokens" not in holdlight_says("replay", table, "--budget", 0.5)
