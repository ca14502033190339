"""`holdlight submit`, on real harnesses' logs."""

import json

import holdlight


def write_table(path, score, cases=60):
    rows = (
        {"case_id": n, "score": score, "completion": [{"role": "assistant", "content": f"r{n}"}]}
        for n in range(cases)
    )
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_logs_become_reads_of_a_trainers_run(shared_sidecar, holdlight_says, tmp_path):
    where = ["--data", shared_sidecar.data, "--set=agent", "--json"]
    with holdlight.connect(shared_sidecar.address, run="submitted-to") as run:
        run.rollouts(0, prompts=["p"], completions=["c"])
        assert run.flush()
        for step, score, state in [(0, 1, "unresolved"), (10, 0, "hold")]:
            log = write_table(tmp_path / "read.jsonl", score)
            assert json.loads(holdlight_says("submit", f"submitted-to@{step}", log, *where))["state"] == state
        assert run.wait(10).sets["agent"].hold
        assert not shared_sidecar.status(run.id).ended
    sql = "SELECT completion FROM samples WHERE run_id = ? AND step = 10 AND case_id = '5'"
    assert shared_sidecar.sql(sql, run.id) == [{"completion": '[{"role": "assistant", "content": "r5"}]'}]


def test_a_real_inspect_log_is_stored_with_its_transcripts(shared_sidecar, holdlight_says, shared_data):
    log = shared_data / "harness/data_arc_qwen.json"
    said = json.loads(
        holdlight_says("submit", "new@0", log, "--new", "--data", shared_sidecar.data, "--json")
    )
    rows = shared_sidecar.sql("SELECT prompt, completion FROM samples WHERE run_id = ?", said["id"])
    assert len(rows) == said["samples"] > 0
    assert all(json.loads(row["completion"])[0]["role"] == "assistant" and row["prompt"] for row in rows)


def test_a_new_run_never_goes_on_from_a_namesake(shared_sidecar, holdlight_says, tmp_path):
    where = ["--data", shared_sidecar.data, "--json"]
    holdlight_says("submit", "again@0", write_table(tmp_path / "read.jsonl", 1), "--new", *where)
    holdlight_says("submit", "again@10", write_table(tmp_path / "read.jsonl", 1), *where)
    said = holdlight_says("submit", "again@10", write_table(tmp_path / "read.jsonl", 0), "--new", *where)
    assert (json.loads(said)["run"], json.loads(said)["state"]) == ("again#2", "unresolved")


def test_mistakes_are_named(shared_sidecar, holdlight_says, tmp_path):
    log, where = write_table(tmp_path / "read.jsonl", 1), ["--data", shared_sidecar.data]
    assert "give the step" in holdlight_says("submit", "some", log, *where, code=2)
    assert "--new starts one" in holdlight_says("submit", "mistyped@1", log, *where, code=2)
    assert "other than *" in holdlight_says("submit", "starred@1", log, "--new", "--set=*", *where, code=2)
    (tmp_path / "steps.csv").write_text("step,case_id,score\n1,a,1\n2,a,0\n")
    assert "several steps" in holdlight_says("submit", "some@1", tmp_path / "steps.csv", *where, code=2)
