import subprocess
import sys

import pytest

# Connects before the process group exists, and every rank makes every call.
TRAINER = """
import sys, time
import torch, torch.distributed as dist
import holdlight

run = holdlight.connect(sys.argv[1], run="ranks")
dist.init_process_group("gloo")
rank = dist.get_rank()
for step in range(2000):
    dist.all_reduce(torch.ones(1))  # hangs if another rank has stopped
    run.rollouts(step, prompts=[f"rank {rank}"], completions=["c"])
    if step < 3:
        run.checkpoint(step, prompt="p")
        if rank == 0:
            run.scores(step, case_ids=range(100), scores=[step < 2] * 100)
    time.sleep(0.01 * ((step + rank) % 2))
    if run.should_stop():
        break
assert run.flush()
sys.stdout.write(f"{run.id} {step}\\n")
dist.barrier()
"""


@pytest.mark.slow
def test_two_ranks_are_one_run_and_stop_at_one_step(shared_sidecar, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "trainer.py").write_text(TRAINER)
    launch = "-m torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    command = [sys.executable, *launch.split(), "--local-addr=127.0.0.1", tmp_path / "trainer.py"]
    first, second = subprocess.check_output([*command, shared_sidecar.address], text=True).splitlines()
    assert first == second
    run_id, step = first.split()
    assert 2 <= int(step) < 1999
    assert shared_sidecar.status(run_id).rollouts == 2 * (int(step) + 1)
    announced = "SELECT step FROM events WHERE run_id = ? AND kind = 'checkpoint_announced' ORDER BY seq"
    assert [row["step"] for row in shared_sidecar.sql(announced, run_id)] == [0, 1, 2]
