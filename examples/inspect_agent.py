"""An agent is read by Inspect on the sidecar's own vLLM, and held once training has made it drop its tool.

    python examples/inspect_agent.py

A tiny model first learns to answer sums with a tool. It is then fine-tuned on transcripts that were shortened
to the right answers alone. So it learns to answer without the tool, and it cannot add.

It needs vLLM, and Inspect either beside it or in .venv-harness (`make .venv-harness/installed`).
"""

import json
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from tiny_agent import TinyAgent
from transformers.utils.logging import disable_progress_bar

import holdlight

HERE = Path(__file__).resolve().parent
INSPECT_PYTHON = sys.executable if find_spec("inspect_ai") else HERE.parent / ".venv-harness/bin/python"
HOLDLIGHT = [sys.executable, "-m", "holdlight_sidecar"]
SETTINGS = f"""
model = "start"
max_tokens = 32
listen = "127.0.0.1:0"
metrics = "off"
vllm_option = {{ kv_cache_memory_bytes = 100_000_000 }}

[sets.calculator]
inspect = "{HERE}/inspect_tasks/calculator.py"
python = "{INSPECT_PYTHON}"
"""
STEPS, CHECKPOINT_EVERY, SHORTENED_FROM = 60, 20, 41
FIRST_EPISODE = """SELECT step, score, completion FROM samples WHERE case_id = '1' AND step IN (0, {})
    ORDER BY step"""


def train(agent, run, folder):
    for step in range(1, STEPS + 1):
        batch, loss = agent.train_step(uses_tool=step < SHORTENED_FROM)
        chats = [[{"role": role, "content": text} for role, text in turns] for turns in batch]
        run.rollouts(step, prompts=[chat[:1] for chat in chats], completions=[chat[1:] for chat in chats])
        if step % CHECKPOINT_EVERY == 0:
            run.checkpoint(step, agent.save(folder / f"step-{step}"))
            verdict = run.wait(step)
            print(f"step {step}, loss {loss:.3f}: {verdict.state}. {verdict.summary}", flush=True)


def address_of(sidecar):
    """Waits until its engine is ready."""
    for line in sidecar.stderr:
        said = json.loads(line) if line.startswith("{") else {}
        if said.get("event") == "listening":
            address = said["grpc"]
        elif said.get("event") == "engine ready":
            return address
        elif not said:
            print(line, end="", file=sys.stderr)
    sys.exit("The sidecar did not start.")


def show_an_episode(data):
    command = [*HOLDLIGHT, "log", "sql", "--data", data, "--json", FIRST_EPISODE.format(STEPS)]
    for row in json.loads(subprocess.check_output(command)):
        print(f"\nThe first episode at step {row['step']} scored {row['score']:g}:")
        for message in json.loads(row["completion"]):
            calls = [call["function"] for call in message.get("tool_calls", [])]
            print(f"  {message['role']}: {message['content'] or calls}")


def main():
    disable_progress_bar()
    folder = Path(tempfile.mkdtemp(prefix="holdlight-agent-"))
    print("Teaching a tiny model to call a tool.", flush=True)
    agent = TinyAgent()
    agent.learn_the_tool()
    agent.save(folder / "start")
    (folder / "holdlight.toml").write_text(SETTINGS)

    print("Starting the sidecar and its vLLM.", flush=True)
    serve = [*HOLDLIGHT, "serve", "--log-json", "--data", folder / "data"]
    with subprocess.Popen(serve, cwd=folder, stderr=subprocess.PIPE, text=True) as sidecar:
        try:
            with holdlight.connect(address_of(sidecar), run="agent") as run:
                train(agent, run, folder)
        finally:
            sidecar.terminate()
    show_an_episode(folder / "data")
    print(f"\nSee them all: holdlight watch --data {folder / 'data'}")


if __name__ == "__main__":
    main()
