import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from holdlight_sidecar.cli.main import main
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets import load as load_module
from holdlight_sidecar.sets.grading import suggest_grader
from holdlight_sidecar.sets.load import FrozenOptions, load_frozen

ANSWERS = ["007", "1,000", "NA", "3/4", "2024-01-02", "1.50"]
ROWS = [{"question": f'Say "{answer}";\nplease, é', "answer": answer, "level": "2"} for answer in ANSWERS]


@pytest.fixture
def load(tmp_path):
    def load(rows, **options):
        path = tmp_path / "set.jsonl"
        path.write_text("\n".join(map(json.dumps, rows)))
        return load_frozen(str(path), FrozenOptions(**options))

    return load


def test_every_format_gives_the_same_set(load, tmp_path):
    expected = load(ROWS)
    assert [case.answer for case in expected.cases] == ANSWERS
    for name, delimiter in [("a.csv", ","), ("b.csv", ";"), ("c.tsv", "\t")]:
        with (tmp_path / name).open("w", encoding="utf-8-sig", newline="\r\n") as file:
            rows = [
                ["Held out"],
                [],
                ["Question", "ANSWER", "Level"],
                *map(dict.values, ROWS[::-1]),
                ["", ""],
            ]
            csv.writer(file, delimiter=delimiter, lineterminator="\n").writerows(rows)
    (tmp_path / "d.json").write_text(json.dumps({"data": ROWS}).replace('"1.50"', "1.50").replace('"2"', "2"))
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "e.parquet")
    for path in tmp_path.iterdir():
        assert load_frozen(str(path)).fingerprint == expected.fingerprint, path


@pytest.mark.parametrize("change", [{"question": "?"}, {"answer": "7"}, {"level": "3"}, {"slice": "hard"}])
def test_any_change_of_content_changes_the_fingerprint(load, change):
    assert load([ROWS[0] | change, *ROWS[1:]]).fingerprint != load(ROWS).fingerprint


def test_ids_and_subsets_are_stable(load):
    three, two = ({case.id for case in load(rows, limit=n).cases} for rows, n in [(ROWS, 3), (ROWS[::-1], 2)])
    assert len(two) == 2
    assert two < three


def test_duplicates_count_once(load):
    frozen = load([ROWS[0] | {"id": 1}, ROWS[0] | {"id": 2}, ROWS[0] | {"id": 3, "answer": "8"}])
    assert (len(frozen.cases), frozen.duplicates) == (2, 1)
    assert "more than one answer" in frozen.notes[0]


@pytest.mark.parametrize(
    ("rows", "message", "cure"),
    [
        (
            [{"question": "a", "prompt": "b", "answer": "c"}],
            "'question' or 'prompt'",
            {"prompt_column": "Prompt"},
        ),
        ([{"question": "a", "answer": "b", "label": "c"}], "'answer' or 'label'", {"answer_column": "label"}),
        ([{"q": "a", "answer": "b"}], "no prompt column among 'q'", {"prompt_column": "q"}),
        ([{"question": "a", "x": {"y": 1}}], "no answer column", {"answer_column": "x.y"}),
        ([ROWS[0], {"question": "a"}], "line 2: the answer is blank", {"answer_column": "none"}),
        (
            [ROWS[0] | {"id": 1}, ROWS[1] | {"id": 1}],
            "line 2: .* line 1 has the same id",
            {"id_column": "none"},
        ),
        (
            [ROWS[0] | {"passage": "Once"}],
            "may belong in the prompt",
            {"prompt_template": "{passage} {question}"},
        ),
        (
            [{"question": "a", "choices": ["x", "y"], "answer": 1}],
            "from-0 or from-1",
            {"choice_answers": "from-0"},
        ),
    ],
)
def test_what_is_unclear_is_refused_and_a_flag_settles_it(load, rows, message, cure):
    with pytest.raises(InputError, match=message):
        load(rows)
    assert len(load(rows, **cure).cases) == len(rows)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": " "}, "prompt is blank"),
        ({"question": "\ud800"}, "surrogate"),
        ({"question": [{"role": "user", "content": [{"type": "image"}]}]}, "text messages only"),
        ({"level": json.loads("[" * 40 + "]" * 40)}, "nested past"),
    ],
)
def test_a_bad_row_is_named(load, row, message):
    with pytest.raises(InputError, match=f"set.jsonl, line 2: .*{message}"):
        load([ROWS[0], ROWS[1] | row])


def test_the_row_limit(load, monkeypatch):
    monkeypatch.setattr(load_module, "MAX_ROWS", 5)
    with pytest.raises(InputError, match="limit of 5 rows"):
        load(ROWS)


def test_a_final_assistant_turn_is_the_answer_and_not_the_prompt(load):
    question = {"role": "user", "content": "2 + 2?"}
    [case] = load([{"messages": [question, {"role": "assistant", "content": "4"}]}]).cases
    assert (case.prompt, case.answer) == ([question], "4")


@pytest.mark.parametrize(
    "layout",
    [
        lambda n: {"choices": ["red", "blue"], "answer": n},
        lambda n: {"choices": ["red", "blue"], "answer": n + 1},
        lambda n: {"options": '["A. red", "B. blue"]', "answer": "ab"[n]},
        lambda n: {"choices": ["red", "blue"], "answer": ["red", "blue"][n]},
        lambda n: {"choices": {"text": ["red", "blue"], "label": ["1", "2"]}, "answerKey": "12"[n]},
        lambda n: {"A": "red", "B": "blue", "answer": "AB"[n]},
    ],
)
def test_multiple_choice(load, layout):
    cases = load([{"question": thing} | layout(n) for n, thing in enumerate(["Blood?", "Sky?"])]).cases
    assert [case.answer for case in cases] == ["A", "B"]
    assert cases[1].prompt.startswith("Sky?\n\nA. red\nB. blue\n")
    assert suggest_grader(cases) == "choice"


def test_operands_named_a_and_b_are_not_options(load):
    [case] = load([{"question": "1 + 0?", "a": 1, "b": 0, "answer": 1}]).cases
    assert (case.prompt, case.answer, case.extra["a"]) == ("1 + 0?", "1", 1)


@pytest.mark.slow
def test_a_dataset_folder_is_read_through_datasets(load, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "dataset"
    folder.mkdir()
    pq.write_table(pa.Table.from_pylist(ROWS[:2]), folder / "train.parquet")
    pq.write_table(pa.Table.from_pylist(ROWS), folder / "test.parquet")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    for source in (folder, tmp_path / "saved"):
        assert load_frozen(str(source)).fingerprint == load(ROWS).fingerprint
    assert len(load_frozen(str(folder), FrozenOptions(split="train")).cases) == 2
    with pytest.raises(InputError, match="train or test"):
        load_frozen(str(folder), FrozenOptions(split="dev"))


@pytest.mark.parametrize(
    ("name", "cases", "grader"),
    [
        ("gsm8k_test.jsonl", 1319, "numeric"),
        ("math500_verl.parquet", 500, "math"),
        ("pi1_r128_verl.parquet", 1, "numeric"),
        ("inspect_theory_of_mind.jsonl", 100, None),
    ],
)
def test_published_sets(shared_data, capsys, name, cases, grader):
    assert main(["frozen", str(shared_data / "frozen" / name), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["cases"], shown["grader"]) == (cases, grader)


def test_the_command_refuses_in_one_line(shared_data, capsys):
    pointer = str(shared_data / "frozen/bad_lfs_pointer.jsonl")
    for words, message in [
        ([pointer], "git lfs pull"),
        ([pointer, "--limit", "0"], "--limit"),
        (["no/x.csv"], "path"),
    ]:
        assert main(["frozen", *words]) == 2
        assert message in capsys.readouterr().err


def test_the_command_shows_control_codes_as_text(load, tmp_path, capsys):
    load([{"question": "[red]\x1b[2J", "answer": "1"}])
    main(["frozen", str(tmp_path / "set.jsonl")])
    assert "[red]\\x1b[2J" in capsys.readouterr().out
