import subprocess
import sys

import pytest

CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
from holdlight_sidecar.cli.main import main
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "content", "size", "message"),
    [
        ("rows.csv", lambda: "question,answer\n" + "q,1\n" * 20_000_000, 0, "200,000 rows"),
        ("line.csv", lambda: "question,answer\n", 200 << 20, "line 2: longer than the limit"),
        ("large.json", lambda: "[", 8 << 30, "256 MiB"),
        ("deep.jsonl", lambda: '{"a":' * 1_000_000, 0, "nested too deeply"),
        ("wide.jsonl", lambda: "".join(f'{{"c{n}": 1}}\n' for n in range(100_000)), 0, "1,000 columns"),
    ],
)
def test_input_past_a_limit_is_refused_within_a_gigabyte(tmp_path, name, content, size, message):
    with (tmp_path / name).open("w") as file:
        file.write(content())
        file.truncate(size or None)
    done = subprocess.run(
        [sys.executable, "-c", CAPPED, "frozen", tmp_path / name], capture_output=True, text=True
    )
    (tmp_path / name).unlink()
    assert done.returncode == 2
    assert message in done.stderr
