import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs import delimited
from holdlight_sidecar.scores import table as scores
from holdlight_sidecar.scores.run_names import split_seed
from holdlight_sidecar.scores.table import load_score_sets

CLEAN = "run,step,case_id,score\na,10,007,0.5\na,10,NA,1\na,2,007,0.25\n"
ROWS = [
    {"run": "a", "step": 10, "case_id": "007", "score": 0.5},
    {"run": "a", "step": 10, "case_id": "NA", "score": 1},
    {"run": "a", "step": 2, "case_id": "007", "score": 0.25},
]


def load(tmp_path, content, name="scores.csv"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    table = load_score_sets(path)[""]
    return [table.run(name) for name in table.names]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("glob[1]*.csv", CLEAN),
        ("windows.csv", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("semicolons.csv", CLEAN.replace(",", ";").replace(".", ",")),
        ("tabs.tsv", CLEAN.replace(",", "\t")),
        ("padded.csv", CLEAN.replace(",", ", ")),
        ("titled.csv", "Scores, by run\n\n" + CLEAN.replace("run,step,case_id", "RUN,Step,Case ID")),
        ("blanks.csv", CLEAN.replace("\n", "\n,,,\n \n")),
        ("joined.csv", CLEAN.replace("a,2,", "run,step,case_id,score\na,2,")),
        ("lines.jsonl", "\ufeff" + "\r\n\r\n".join(map(json.dumps, ROWS))),
        ("lines.json", "\n".join(map(json.dumps, ROWS))),
        ("list.json", json.dumps(ROWS, indent=1)),
        ("keyed.json", json.dumps({"version": 1, "rows": ROWS})),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    [run] = load(tmp_path, content, name)
    assert (run.name, run.steps.tolist(), run.case_ids) == ("a", [2, 10], ["NA", "007"])
    np.testing.assert_array_equal(run.scores, [[np.nan, 0.25], [1, 0.5]])
    assert run.samples.tolist() == [[0, 1], [1, 1]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("s.csv", CLEAN + "a,3,x,good\n", "line 5: score 'good' is not a number"),
        ("s.csv", CLEAN + "a,3,x,inf\n", "line 5: score is infinite"),
        ("s.csv", CLEAN + 'a,3,x,"1,000"\n', "line 5: .* thousands"),
        ("s.csv", CLEAN + "a,1.000,x,1\n", "line 5: step"),
        ("s.csv", CLEAN + "a,3,x,0,5\n", "line 5: 5 cells"),
        ("s.csv", CLEAN + "a,3,x", "line 5: 3 cells"),
        ("s.csv", CLEAN + "Total,,,1.75\n", "line 5: case_id"),
        ("s.csv", CLEAN + ",3,x,1\n", "line 5: run"),
        ("s.csv", CLEAN.replace("NA", '"NA'), "line 3: unbalanced quotes"),
        ("s.csv", CLEAN.encode("utf-16"), "UTF-8"),
        ("s.csv", "case_id,score,Score\n1,1,0\n", "both mean score"),
        ("s.csv", "case_id,score,cluster\n1,1,p\n1,0,q\n", "line 3: this case has another cluster"),
        ("s.csv", "case,accuracy\n1,1\n", "no case_id column among case, accuracy"),
        ("s.csv", "case_id,score\n", "no rows"),
        ("s.csv", "", "no rows"),
        ("s.csv", "checkpoint,case_id,score\n1,x,1\n2,x,0\n", "line 3: .*rename that column to step"),
        ("s.jsonl", '{"case_id": 1, "score": 1}\n{"case_id": 2,\n', "line 2, column 15: not valid JSON"),
        ("s.jsonl", '{"case_id": 1, "score": 1}\n{"case_id": 2, "score": [1]}\n', "line 2: score is a list"),
        ("s.json", "[" * 100_000, "nested too deeply"),
        ("s.parquet", "PAR1 cut short", "not a whole Parquet file"),
        ("s.xlsx", "PK\x03\x04", "Excel"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_bad_files_name_the_place(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(tmp_path, content, name)


def test_samples_groups_and_rewards(tmp_path):
    text = "case_id,score,slice,cluster,reward\n1,TRUE,s,p,1\n1,0,s,p,2\n1,,s,p,\n2,NA,,p,3\n"
    [run] = load(tmp_path, text)
    assert (run.name, run.steps.tolist(), run.slices, run.clusters) == ("run", [0], ["s", None], ["p", "p"])
    np.testing.assert_array_equal(run.scores, [[0.5, np.nan]])
    assert (run.samples.tolist(), run.rewards.tolist()) == ([[3, 1]], [2])


def test_parquet_numbers_and_categories_are_labels(tmp_path):
    columns = {
        "run": pa.array(["b", "a", "b"]).dictionary_encode(),
        "step": [1.0, 1.0, 1.0],
        "case_id": pa.array([10, 9, 9], pa.int32()),
        "score": [True, False, None],
        "completion": ["x", "y", "z"],
    }
    pq.write_table(pa.table(columns), tmp_path / "s.parquet")
    table = load_score_sets(tmp_path / "s.parquet")[""]
    assert (table.names, table.run("b").case_ids) == (["b", "a"], ["9", "10"])
    np.testing.assert_array_equal(table.run("b").scores, [[np.nan, 1]])


def test_ids_that_change_at_every_step_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(scores, "MAX_CELLS_PER_RUN", 50)
    with pytest.raises(InputError, match="keeps its id"):
        load(tmp_path, "step,case_id,score\n" + "".join(f"{n},{n},1\n" for n in range(10)))


@given(st.lists(st.tuples(*[st.integers(0, 3)] * 4), min_size=1, max_size=40))
def test_every_row_counts_once_in_any_order_and_across_chunks(tmp_path_factory, rows):
    text = "run,step,case_id,score\n" + "".join(",".join(map(str, row)) + "\n" for row in rows)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(delimited, "_CHUNK_ROWS", 7)
        runs = load(tmp_path_factory.mktemp("scores"), text)
    assert sum(run.samples.sum() for run in runs) == len(rows)
    for run in runs:
        for read, case in np.argwhere(run.samples):
            key = int(run.name), run.steps[read], int(run.case_ids[case])
            assert run.scores[read, case] == np.mean([row[3] for row in rows if row[:3] == key])


def test_a_published_table(shared_data):
    run = load_score_sets(shared_data / "scores/llmdrift_prime.csv")[""].run("gpt-4")
    assert run.scores.mean(axis=1).tolist() == [0.84, 0.511]


def test_each_set_has_its_own_cases_and_clusters(tmp_path):
    path = tmp_path / "s.csv"
    path.write_text("set,case_id,score,cluster\nmath,1,1,p\ncode,1,0,q\nmath,1.0,0,p\ncode,2,bad,q\n")
    with pytest.raises(InputError, match="line 5: score 'bad'"):
        load_score_sets(path)
    path.write_text(path.read_text().replace("bad", "1"))
    math, code = (table.run("run") for table in load_score_sets(path).values())
    assert (math.case_ids, math.scores.tolist(), math.clusters) == (["1"], [[0.5]], ["p"])
    assert (code.case_ids, code.scores.tolist(), code.clusters) == (["1", "2"], [[0, 1]], ["q", "q"])
    assert list(load_score_sets(path)) == ["math", "code"]
    path.write_text("set,case_id,score\nmath,1,1\nMath,2,1\n")
    with pytest.raises(InputError, match="line 3: set 'Math' is spelt 'math' above"):
        load_score_sets(path)
    path.write_text("set,case_id,score\nmath,1,1\n,2,1\n")
    with pytest.raises(InputError, match="line 3: set is given on some rows only"):
        load_score_sets(path)


def test_a_mistyped_run_name_is_refused_with_its_line(tmp_path):
    rows = [f"{run},{case},1" for run in ("grpo-s1", "grpo-s2") for case in range(9)]
    assert len(load(tmp_path, "\n".join(["run,case_id,score", *rows, "grpo-s3,4,1"]))) == 3
    rows[12] = "grpo_s2,3,1"
    with pytest.raises(InputError, match="line 14: run 'grpo_s2' has only cases that run 'grpo-s2' lacks"):
        load(tmp_path, "\n".join(["run,case_id,score", *rows]))


@pytest.mark.parametrize(
    ("names", "seeds"),
    [
        (["gpt-4", "gpt-5", "gpt-3.5-turbo"], [None, None, None]),
        (["zephyr-7", "lr-1e-5", "lr-1e-6", "a-0.1", "a-0.2"], [None] * 5),
        (["grpo_1", "grpo_2", "ppo_1", "gpt-4/seed3", "gpt-4-s9"], [1, 2, 1, 3, 9]),
    ],
)
def test_a_number_in_a_name_is_not_always_a_seed(names, seeds):
    assert [split_seed(name, names)[1] for name in names] == seeds
