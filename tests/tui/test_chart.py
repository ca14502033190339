import numpy as np

from holdlight_sidecar.tui.canvas import Canvas
from holdlight_sidecar.tui.chart import STEP, Series
from holdlight_sidecar.views.read_model import timeline
from views.scripted_log import Script, answers


def test_one_fall_among_thousands_of_reads_still_shows():
    steps, scores = np.arange(2000.0), np.full(2000, 0.9)
    scores[1234] = 0.05
    canvas = Canvas(20, 5, (0, 1999), (0, 1))
    canvas.band(steps, scores - 0.02, scores + 0.02, "blue")
    bottom = canvas.rows()[-1].plain
    assert [column for column, cell in enumerate(bottom) if cell != " "] == [canvas.column(1234)]


def test_reads_under_two_protocols_are_never_joined(tmp_path):
    with Script(tmp_path) as log:
        log.start("run")
        for step in (0, 4, 8):
            log.read("run", step, answers(20))
        log.declare("p2")
        for step in (0, 8):
            log.read("run", step, answers(30))
    history = timeline(log.source, "run")

    def drawn(seq):
        scores = Series.of(history, seq).scores
        return scores.counted[:, STEP].tolist(), [each[:, STEP].tolist() for each in scores.others]

    assert drawn(history.seq) == ([0, 8], [[0, 4, 8]])
    assert drawn(history.moments[1].seq) == ([0, 4], [[4, 8], [0, 8]])
