"""A search that takes no time. It notes each launch in FOLDER, and the files there tell it how to behave."""

import json
import os
import random
import sys
import time
from pathlib import Path

import holdlight

folder, seed = Path(sys.argv[1]), int(sys.argv[2])
with (folder / f"launched-{seed}").open("a") as launches:
    print(json.dumps({"pid": os.getpid(), "arguments": sys.argv[3:], "env": dict(os.environ)}), file=launches)
print(f"my key is {os.environ.get('API_KEY')}")
if (folder / f"silent-{seed}").exists():
    sys.exit()

search = random.Random(0 if "--ignore-seed" in sys.argv else seed)
cases = range(60)
run = holdlight.connect(run="search", seed=seed, prompt="Answer.")
run.scores(0, case_ids=cases, scores=[case < 20 for case in cases])
for step in (1, 2, 3):
    run.round(step, sampled=search.sample(cases, 4), proposed=[f"Idea {search.random()}."], cost=0.25)
run.checkpoint(3, prompt=f"Answer in at most {search.randrange(1000)} words.")
run.scores(3, case_ids=cases, scores=[case < 40 or search.random() < 0.2 for case in cases])
run.flush()
if (folder / f"crash-{seed}").exists():
    raise MemoryError("out of \x1b[31mmemory\x07")
while (folder / f"pause-{seed}").exists():
    (folder / f"paused-{seed}").touch()
    time.sleep(0.05)
