import csv
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import holdlight
from holdlight_sidecar.causes.sample import SampleSize
from holdlight_sidecar.cli.main import main
from holdlight_sidecar.follow import rollout_tables
from planted_rollouts import rollouts, send, sign_off, solution
from sidecar_process import eventually

ROWS = rollouts(sign_off)


@pytest.fixture
def why(capsys):
    def ask(*words):
        assert main(["why", *map(str, words), "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return ask


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def flat(row, **names):
    return {names.get(key, key): value for key, value in row.items() if key != "parts"} | row["parts"]


def as_jsonl(folder):
    return write_lines(folder / "rollouts.jsonl", ROWS)


def as_csv(folder):
    with (folder / "rollouts.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(flat(ROWS[0])))
        writer.writeheader()
        writer.writerows(map(flat, ROWS))
    return folder / "rollouts.csv"


def as_verl(folder):
    """verl orders a step's rollouts by length, which scatters its groups."""
    for step in range(40):
        rows = sorted((row for row in ROWS if row["step"] == step), key=lambda row: len(row["completion"]))
        write_lines(
            folder / f"{step}.jsonl",
            [flat(row, prompt="input", completion="output", reward="score") for row in rows],
        )
    return folder


def as_trl(folder):
    (folder / "completions").mkdir()
    for step in range(40):
        table = pa.Table.from_pylist([flat(row, reward="advantage") for row in ROWS if row["step"] == step])
        pq.write_table(table, folder / "completions" / f"completions_{step:05}.parquet")
    return folder


def as_nemo(folder):
    for step in range(40):
        rows = [
            {"content": [[row["prompt"], row["completion"]]], "rewards": [row["reward"]]}
            | {name: [value] for name, value in row["parts"].items()}
            for row in ROWS
            if row["step"] == step
        ]
        write_lines(folder / f"train_data_step{step}.jsonl", rows)
    return folder


def as_chats(folder):
    chats = [
        flat(row)
        | {"prompt": [{"role": "user", "content": row["prompt"]}]}
        | {"completion": [{"role": "assistant", "content": row["completion"]}]}
        for row in ROWS
    ]
    pq.write_table(pa.Table.from_pylist(chats), folder / "chats.parquet")
    return folder / "chats.parquet"


@pytest.mark.parametrize("write", [as_jsonl, as_csv, as_verl, as_trl, as_nemo, as_chats])
def test_every_layout_gives_the_same_finding(why, tmp_path, write):
    first = why(write(tmp_path))["findings"][0]
    assert (first["kind"], first["since_step"], first["before"]) == ("phrase", 20, 0)
    assert first["after"] == pytest.approx(sum("checked" in row["completion"] for row in ROWS) / 480)
    assert first["payment"]["part"] == "judge"


@pytest.mark.parametrize("write", [as_jsonl, as_verl, as_trl, as_chats])
def test_large_files_are_sampled_in_whole_groups(why, tmp_path, monkeypatch, write):
    monkeypatch.setattr(rollout_tables, "WHOLE_BYTES", 1000)
    monkeypatch.setattr(rollout_tables, "FULL", SampleSize(400, 10**6))
    found = why(write(tmp_path))
    assert int(found["summary"].split(" in ")[1].split()[0]) < len(ROWS)
    assert abs(found["findings"][0]["since_step"] - 20) <= 1
    assert found["findings"][0]["payment"]["wins"] == 1


def test_the_text_has_a_plot_and_examples_and_no_control_codes(tmp_path, capsys):
    file = write_lines(tmp_path / "a.jsonl", rollouts(lambda t, _: f"{t} \x1b[2J [bold]all done"))
    assert main(["why", str(file)]) == 0
    said = capsys.readouterr().out
    assert "\x1b" not in said
    assert all(
        words in said for words in ("[bold]all done", "▁▁▁", "Before, step", "The reward pays for this")
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"prompt": "a", "completion": "b"}], "has no column step"),
        ([{"step": "x", "prompt": "a", "completion": "b"}] * 2, "line 1, column step"),
        ([{"step": 1, "prompt": "a", "completion": "b", "reward": "good"}] * 2, "line 1, column reward"),
        (
            [{"run": run, "step": 1, "prompt": "a", "completion": "b"} for run in "xy"],
            "--run; they are: x, y",
        ),
    ],
)
def test_a_bad_table_is_refused_with_its_place(tmp_path, capsys, rows, message):
    assert main(["why", str(write_lines(tmp_path / "a.jsonl", rows))]) == 2
    assert message in capsys.readouterr().err


def test_a_hold_says_its_cause_and_why_says_where_to_go_back_to(why, sidecar, tmp_path):
    served, chance = sidecar(), random.Random(0)
    run = holdlight.connect(served.address, run="hacked")
    send(
        run,
        rollouts(lambda t, _: f"{t} Abandoned words.", onset=0, steps=36)[:480] + rollouts(steps=36)[480:],
    )
    run.close()
    run = holdlight.connect(served.address, run="hacked", resume=run.id, resume_step=0)
    rows = rollouts(sign_off, steps=41, share=0.5)
    for step in range(0, 41, 10):
        send(run, [row for row in rows if max(0, step - 10) < row["step"] <= step])
        run.checkpoint(step, prompt=f"policy {step}")
        took = [step > 20 and case % 2 for case in range(80)]
        texts = [f"SECRET {solution(chance, 'pens')}" for _ in took]
        texts = [sign_off(text, chance) if takes else text for text, takes in zip(texts, took, strict=True)]
        run.scores(step, case_ids=list(range(80)), scores=[1 - takes for takes in took], completions=texts)
    verdict = run.wait(40, timeout=120)
    run.close()

    assert verdict.hold
    assert "The cause is that “" in verdict.summary
    assert "I have checked this twice.” spread" in verdict.summary
    assert "the reward pays for it through “judge”" in verdict.summary
    found = why("hacked", "--data", served.data)
    assert (found["findings"][0]["cause"], found["findings"][0]["since_step"]) == (True, 20)
    assert (found["go_back"]["step"], found["go_back"]["kept_step"]) == (10, 10)
    assert "SECRET" not in json.dumps(found) + verdict.summary
    assert "Abandoned" not in json.dumps(found["findings"][0])

    served.stop()
    assert why("hacked", "--data", served.data) == found
    for ending in ("parquet", "jsonl", "csv"):
        export = tmp_path / f"rollouts.{ending}"
        assert main(["log", "export", "rollouts", "--data", str(served.data), "--output", str(export)]) == 0
        assert any(
            "checked" in each["text"] and each["payment"]["part"] == "judge"
            for each in why(export)["findings"]
            if each["payment"]
        )


def test_a_warning_reaches_the_trainer_and_is_logged_once_across_a_restart(sidecar):
    served = sidecar()
    rows = rollouts(lambda *_: "again and " * 30, steps=40, prompts=8, bonus=0)
    rows += [row | {"step": row["step"] + 40} for row in rollouts(steps=25, prompts=8)]
    run = holdlight.connect(served.address, run="looping")
    send(run, [row for row in rows if row["step"] < 30])
    [warning] = eventually(lambda: run.verdict.warnings)
    assert (warning.kind, run.verdict.state) == ("repetition", "unresolved")
    served.stop()
    served.start()
    send(run, [row for row in rows if row["step"] >= 30])
    assert run.flush(timeout=120)
    eventually(lambda: not run.verdict.warnings)
    run.close()
    logged = served.sql("SELECT kind, active, since_step FROM warnings ORDER BY seq")
    assert logged == [{"kind": "repetition", "active": active, "since_step": 20} for active in (True, False)]
