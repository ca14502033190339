from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs import delimited

USUAL = st.sampled_from(["a,1", "b,0.50", "NA,null", "é,", "c ,1 "])
ODD = st.sampled_from(
    ["", ",", "\t,", "id,n", "a", "a,1,", "a,1,2", ' "a,\nb", 1', '"', "\ufeffa,1", " a, 1"]
)


def outcome(path):
    try:
        return [record for chunk in delimited.read_delimited(path, {"id", "n"}) for record in chunk.records()]
    except InputError as error:
        return str(error)


@settings(max_examples=150)
@given(st.lists(st.one_of(USUAL, USUAL, USUAL, ODD), max_size=8), st.sampled_from(["\n", "\r\n", "\r"]))
def test_the_fast_reader_gives_the_strict_readers_rows_places_and_errors(tmp_path_factory, lines, ending):
    path = tmp_path_factory.getbasetemp() / "either.csv"
    path.write_bytes(ending.join(["id,n", *lines]).encode())
    with patch.object(delimited, "_CHUNK_ROWS", 2):
        fast = outcome(path)
        with patch.object(delimited, "_plain_columns", lambda *_: None):
            assert fast == outcome(path)
