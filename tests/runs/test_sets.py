"""A run's tracks follow the sets that each start of the sidecar names."""

from folding import Folding


def test_a_restart_with_another_frozen_file_hands_the_evidence_to_the_new_set():
    log = Folding()
    log.start("a")
    log.prompt("a", 1)
    log.work()
    log.log(
        sidecar_started={"engine": "vllm", "sets": [{"name": "v2", "source": "frozen", "frozen_set": "g"}]}
    )
    [track] = log.state.runs["a"].sets
    assert (track.name, len(track.reads)) == ("v2", 2)
