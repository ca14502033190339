import pytest

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.launch.sidecar import ServeSettings
from holdlight_sidecar.settings import load_settings


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path / "holdlight.toml"


def test_flags_beat_variables_and_variables_beat_the_file(config):
    config.write_bytes(b"\xef\xbb\xbfMax-Tokens = 1\r\ntolerance = 0.1\r\nbudget = 0.3\r\ngpu = 7\r\n")
    environment = {
        "HOLDLIGHT_TOLERANCE": "0.2",
        "HOLDLIGHT_BUDGET": "0.4",
        "HOLDLIGHT_TOKEN": "t",
        "HOLDLIGHT_STOP": "Q:",
    }
    settings = load_settings({"budget": "0.5"}, environment)
    assert (settings.max_tokens, settings.tolerance, settings.budget) == (1, 0.2, 0.5)
    assert (settings.gpu, settings.stop) == ("7", ["Q:"])


def test_a_setting_at_the_top_is_every_sets_default(config):
    config.write_text(
        'model = "m"\ntemperature = 0.6\n[sets.math]\nfrozen = "math500.jsonl"\n'
        '[sets.aime]\nfrozen = "aime.jsonl"\nsamples = 16\nMax-Tokens = 9\npass_at = [8]\nrole = "watch"\n'
    )
    settings = load_settings({"max_tokens": "5"}, {})
    assert [
        (name, each.frozen, each.temperature, each.samples, each.max_tokens, each.role)
        for name, each in settings.for_sets().items()
    ] == [("math", ["math500.jsonl"], 0.6, 1, 5, "guard"), ("aime", ["aime.jsonl"], 0.6, 16, 9, "watch")]
    config.unlink()
    handed_on = load_settings({}, ServeSettings.of(settings).variables())
    assert handed_on.for_sets()["aime"].sampling == settings.for_sets()["aime"].sampling


def test_a_repeated_frozen_gives_a_set_each():
    settings = load_settings(
        {"model": "m", "frozen": ["data/gsm8k.jsonl.gz", "code=x.csv", "org/some set"]}, {}
    )
    assert {name: each.frozen[0] for name, each in settings.for_sets().items()} == {
        "gsm8k": "data/gsm8k.jsonl.gz",
        "code": "x.csv",
        "some_set": "org/some set",
    }


def test_vllm_options_keep_their_types():
    flags = {"vllm_option": ["tensor-parallel-size=2", "enforce_eager=True", "quantization=fp8"]}
    expected = {"tensor_parallel_size": 2, "enforce_eager": True, "quantization": "fp8"}
    assert load_settings(flags, {}).vllm_option == expected


@pytest.mark.parametrize(
    ("text", "environment", "flags", "message"),
    [
        ("tolerence = 0.1", {}, {}, "holdlight.toml: tolerence: no such setting; did you mean tolerance"),
        ("budget =", {}, {}, "holdlight.toml: not TOML .*Invalid value"),
        ("", {"HOLDLIGHT_BUDGIT": "1"}, {}, "HOLDLIGHT_BUDGIT: no such setting"),
        ("", {}, {"budget": "2"}, "--budget: Input should be less than or equal to 1"),
        ("", {}, {"model": "m"}, "--model and --frozen go together"),
        ("", {}, {"samples": "4"}, "--samples 4 at --temperature 0"),
        ("", {}, {"listen": "0.0.0.0:7411"}, "only loopback may go without TLS"),
        (
            "[sets.a]\nsampels = 2",
            {},
            {},
            "holdlight.toml: sets.a.sampels: no such setting; did you mean samples",
        ),
        ("[sets.a]\ngpu = 2", {}, {}, "sets.a.gpu: this is a setting of the whole sidecar"),
        ('[sets."a b"]', {}, {}, "sets.a b: a set's name has"),
        ("[[sets]]\nfrozen = 'a'", {}, {}, "sets: write each set as a table"),
        ("[sets.a]\nsamples = 2", {}, {}, "set a: --samples 2 at --temperature 0"),
        ("", {}, {"model": "m", "frozen": "a", "pass_at": ["2"]}, "--pass-at 2 needs"),
        (
            "",
            {},
            {"model": "m", "frozen": ["a/test.jsonl", "b/test.csv"]},
            "two frozen sets would be called test",
        ),
        ("", {}, {"listen": "7411"}, "--listen: '7411' is not an address"),
    ],
)
def test_a_bad_setting_is_named_with_its_place(config, text, environment, flags, message):
    config.write_text(text)
    with pytest.raises(InputError, match=message):
        load_settings(flags, environment)
