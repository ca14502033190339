"""A restart changes nothing, over random histories in a real log."""

import pytest

from random_history import History


@pytest.mark.parametrize("seed", range(4))
def test_a_restart_changes_no_state_and_no_later_verdict(tmp_path, seed):
    steady, disturbed = History(tmp_path / "steady", seed), History(tmp_path / "disturbed", seed)
    try:
        for turn in range(18):
            steady.advance()
            disturbed.advance()
            if turn % 3 == seed % 3:
                before = disturbed.status()
                disturbed.restart()
                assert disturbed.status() == before
        assert steady.verdicts() == disturbed.verdicts()
        reasons = {event.verdict_issued.verdict.reason for event in steady.verdicts()}
        assert "fell" in reasons
        assert "internal_error" not in reasons
    finally:
        steady.close()
        disturbed.close()
