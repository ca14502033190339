import pytest

from holdlight_trainer.data import load_rows, rows_of_step
from holdlight_trainer.errors import InputError


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", '\ufeff{"q": "Bond?", "answer": "007"}\r\n\r\n'),
        ("a.json", '[{"q": "Bond?", "answer": "007"}]'),
        ("a.CSV", "\ufeffq,answer\r\nBond?,007\r\n,\r\n"),
        ("a.tsv", "q\tanswer\nBond?\t007\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert load_rows(str(tmp_path / name), "q") == [{"q": "Bond?", "prompt": "Bond?", "answer": "007"}]


def test_chat_prompts_in_verls_parquet(shared_data):
    rows = load_rows(str(shared_data / "frozen" / "math500_verl.parquet"), "prompt")
    assert len(rows) == 500
    assert rows[0]["prompt"][-1]["role"] == "user"
    assert "ground_truth" in rows[0]["reward_model"]


@pytest.mark.slow
def test_a_dataset_folder_and_its_split(tmp_path):
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text(f'{{"prompt": "from {split}"}}\n')
    assert load_rows(str(tmp_path), "prompt", "test") == [{"prompt": "from test"}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", None, "No such file"),
        ("a.jsonl", b"", "no list of records"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt"', "line 2 is not JSON"),
        ("a.jsonl", b'{"question": "a"}', "question.*--prompt-column"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": [1]}', "record 2"),
        ("a.csv", b"prompt\ncaf\xe9", "not UTF-8"),
        ("a.csv", b"prompt\na, b", "more cells"),
        ("a.parquet", b"text", "cannot be read"),
        ("a.xlsx", b"PK", "must end in"),
    ],
)
def test_bad_data_is_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load_rows(str(tmp_path / name), "prompt")


def test_each_epoch_meets_every_row_once_in_an_order_set_by_the_seed():
    def order(seed):
        return [row for step in range(1, 9) for row in rows_of_step(step, 3, total=12, seed=seed)]

    assert sorted(order(1)[:12]) == sorted(order(1)[12:]) == list(range(12))
    assert order(1)[:12] != order(1)[12:]
    assert order(1) == order(1) != order(2)
