import inspect
import pickle
from pathlib import Path
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stepmeter as sm
from stepmeter.config import ConfigError
from stepmeter.config.building import hint_of
from stepmeter.config.names import noun
from stepmeter.lightning import Monitor
from stepmeter.schedules import Constant, Cosine, ReduceOnPlateau, Sequential, Warmup


@pytest.fixture
def load(tmp_path):
    def load(content, *callbacks, **options):
        path = tmp_path / "größe 実験.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return Monitor(*callbacks, config=path, **options)

    return load


def one(monitor, kind):
    (found,) = (callback for callback in monitor.callbacks if isinstance(callback, kind))
    return found


def test_nested_schedules_and_phases_come_from_the_constructors(load):
    monitor = load(
        """
        run_dir: runs/a
        verbosity: quiet
        source_units: 30
        callbacks:
          - NanGuard
          - LearningRateScheduler:
              schedule: {ReduceOnPlateau: {factor: .5}}
          - Phases:
              phases:
                - name: warm
                  steps: 1e3
                  schedule:
                    Warmup: {target_lr: 1e-3, steps: 10, then: {Cosine: {max_lr: 1E-3}}}
                - name: main
                  steps: 9_000
                  schedule:
                    Sequential:
                      parts:
                        - [{Constant: {lr: 1}}, 010]
                        - [{Cosine: {max_lr: 5.e-4}}, null]
        """
    )
    monitor = pickle.loads(pickle.dumps(monitor))
    assert (monitor.run_dir, monitor.verbosity) == (Path("runs/a"), "quiet")
    assert monitor.counting.source_units == 30
    assert one(monitor, sm.NanGuard).action == "raise"
    assert one(monitor, sm.LearningRateScheduler).schedule == ReduceOnPlateau(factor=0.5)
    assert one(monitor, sm.Phases).phases == (
        sm.Phase("warm", 1000, schedule=Warmup(1e-3, 10, Cosine(1e-3))),
        sm.Phase("main", 9000, schedule=Sequential(((Constant(1), 10), (Cosine(5e-4), None)))),
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_byte_order_marks_line_ends_and_non_ascii_names_are_read(load, encoding, newline):
    monitor = load(f"run_dir: läufe/実験{newline}unit: Stück{newline}".encode(encoding))
    assert (monitor.run_dir, monitor.counting.unit) == (Path("läufe/実験"), "Stück")


@pytest.mark.parametrize("name", ["no", "2027-01-02", "12:30", "1e", "'007'"])
def test_text_stays_text_where_older_yaml_would_convert_it(load, name):
    assert load(f"run_dir: {name}").run_dir == Path(name.strip("'"))


@pytest.mark.parametrize("word", ["false", "False", "no", "OFF"])
def test_a_switch_takes_the_usual_words(load, word):
    assert load(f"defaults: {word}").callbacks == []


@pytest.mark.parametrize("content", ["", "# nothing\n", "---\n", "callbacks:\n", "callbacks: []"])
def test_an_empty_config_gives_the_defaults(load, content):
    assert list(map(type, load(content).callbacks)) == list(map(type, Monitor().callbacks))


def test_aliases_and_merges_share_options(load):
    monitor = load(
        """
        defaults: false
        callbacks:
          - EarlyStopping: &shared {patience: 2, min_delta: 0.5}
          - EarlyStopping: {<<: *shared, patience: 7}
        """
    )
    assert [(c.patience, c.tracker.min_delta) for c in monitor.callbacks] == [(2, 0.5), (7, 0.5)]


def test_code_adds_to_the_file_and_wins_over_it(load):
    content = "run_dir: a\nunit: frame\ncallbacks: [NanGuard, {EarlyStopping: {patience: 2}}]"
    monitor = load(content, sm.EarlyStopping(patience=9), run_dir="b", samples=len)
    assert one(monitor, sm.EarlyStopping).patience == 9
    assert one(monitor, sm.NanGuard)
    assert monitor.run_dir == Path("b")
    assert (monitor.counting.unit, monitor.counting.samples) == ("frame", len)


def test_an_option_in_code_wins_also_with_its_default_value(load):
    content = "verbosity: quiet\ndefaults: false\nunit: frame"
    monitor = load(content, verbosity="default", defaults=True, unit="token")
    assert (monitor.verbosity, monitor.counting.unit) == ("default", "token")
    assert one(monitor, sm.CsvLogger)


def entry(text):
    return f"callbacks:\n  - {text}"


@pytest.mark.parametrize(
    ("content", "place", "words"),
    [
        ("run-dir: a", "1:1", "Did you mean 'run_dir'?"),
        ("zzz: 1", "1:1", "Choose from callbacks, run_dir"),
        ("unit: a\nverbosity: quiet\nunit: b", "3:1", "'unit' is repeated from line 1"),
        ("verbosity: quite", "1:12", "Did you mean 'quiet'?"),
        ("defaults: 1", "1:11", "must be true or false; got 1"),
        ("run_dir: 2027", "1:10", "Put it in quotes"),
        ("run_dir: s3://bucket/run", "1:1", "local or mounted disk"),
        ("config: other.yaml", "1:1", "cannot name another config"),
        ("- NanGuard", "1:1", "takes its options by name"),
        ("callbacks:\n  NanGuard: {}", "2:3", 'Start each entry with "- "'),
        ("callbacks:\n\t- NanGuard", "2:1", "spaces, not tabs"),
        ("unit: a\n---\nunit: b", "2:1", "single document"),
        ("unit:\xa0a\ndefaults: no", "2:9", "no-break spaces"),
        ("[a]: 1", "1:1", "a key must be a name"),
        ("samples: builtins.len", "1:1", "takes a function, which cannot come from a config"),
        ("source_units: len", "1:15", "a function cannot come from a config"),
        (entry("early_stoping"), "2:5", "Did you mean 'EarlyStopping'?"),
        (entry("read_run"), "2:5", "no callback 'read_run'"),
        (entry("os.system: {command: date}"), "2:5", "os.system is not a concrete subclass"),
        (entry("Validation"), "2:5", "Validation.function takes a function"),
        (entry("LearningRateScheduler"), "2:5", "needs the option 'schedule'"),
        (entry("EarlyStopping: {patiense: 3}"), "2:21", "Did you mean 'patience'?"),
        (entry("EarlyStopping: {patience: 1, patience: 2}"), "2:34", "is repeated"),
        (entry("EarlyStopping: {patience: 2.5}"), "2:31", "must be a whole number; got 2.5"),
        (entry("EarlyStopping: {patience: true}"), "2:31", "must be a whole number; got true"),
        (entry("EarlyStopping: {patience: '3'}"), "2:31", "'3'. Remove the quotes."),
        (entry("EarlyStopping: {patience: -1}"), "2:5", "got -1"),
        (entry("EarlyStopping:\n      min_delta: 0,5"), "3:18", "must be a number; got '0,5'"),
        (entry("EarlyStopping:\n    patience: 3"), "3:5", "indented under it"),
        (entry("LearningRateScheduler: {schedule: Cosin}"), "2:39", "Did you mean 'Cosine'?"),
        (entry("Phases: {phases: [{name: a, step: 1}]}"), "2:33", "Did you mean 'steps'?"),
        ("callbacks: [Summary, Summary]", "1:1", "takes one Summary"),
        ("callbacks: &all [*all]", "1:12", "alias of itself"),
    ],
)
def test_a_mistake_gives_the_file_the_place_and_the_fix(load, content, place, words):
    with pytest.raises(ConfigError) as raised:
        load(content)
    assert f"größe 実験.yaml:{place}: " in str(raised.value)
    assert words in str(raised.value)
    assert "\n" not in str(raised.value)


def test_a_tag_runs_no_code(load, tmp_path):
    with pytest.raises(ConfigError, match="plain values only"):
        load(f"run_dir: !!python/object/apply:os.mkdir ['{tmp_path}/made']")
    assert not (tmp_path / "made").exists()


def test_a_config_may_take_one_megabyte_and_no_more(load):
    assert load("unit: a #".ljust(10**6, "x")).counting.unit == "a"
    with pytest.raises(ConfigError, match="1 MB"):
        load("unit: a #".ljust(10**6 + 1, "x"))


@pytest.mark.parametrize("level", ["[*a{n}, *a{n}]", "{{<<: [*a{n}, *a{n}]}}"])
def test_aliases_that_expand_past_one_megabyte_are_refused_unexpanded(load, level):
    lines = ["a0: &a0 {k: v}", *(f"a{n + 1}: &a{n + 1} {level.format(n=n)}" for n in range(99))]
    with pytest.raises(ConfigError, match="expand past 1 MB"):
        load("\n".join(lines))


@pytest.mark.parametrize(
    ("content", "words"), [(b"- " * 5000, "nested too deeply"), (b"unit: St\xfcck", "as UTF-8")]
)
def test_a_file_that_cannot_be_parsed_names_the_cause(load, content, words):
    with pytest.raises(ConfigError, match=words):
        load(content)


def chain(level, count):
    lines = (f"a{n + 1}: &a{n + 1} {level.format(n=n)}" for n in range(count))
    return "\n".join(["a0: &a0 {k: v}", *lines])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("[" * 900_000, "100 levels"),
        ("{a: " * 101 + "}" * 101, "100 levels"),
        (chain("[*a{n}]", 1200), "100 levels"),
        (chain("{{<<: *a{n}}}", 1200), "100 levels"),
        ("[" + "a," * 400_000 + "]", "50,000 values"),
    ],
    ids=["lists", "mappings", "aliases", "merges", "values"],
)
def test_a_config_beyond_a_limit_is_refused_with_the_limit(load, content, words):
    with pytest.raises(ConfigError, match=words):
        load(content)


def test_a_missing_file_or_a_folder_is_named(tmp_path):
    for path in (tmp_path / "absent.yaml", tmp_path):
        with pytest.raises(ConfigError, match=f"Cannot read the config '{path}'"):
            Monitor(config=path)


def test_every_public_constructor_has_hints_that_resolve():
    homes = (sm, sm.schedules)
    public = [getattr(home, name) for home in homes for name in home.__all__ if name[0].isupper()]
    kinds = [kind for kind in public if noun(kind)]
    assert sm.Checkpoint in kinds
    for kind in kinds:
        for parameter in inspect.signature(kind).parameters.values():
            assert hint_of(kind, parameter) is not Any, (kind, parameter)


@given(st.floats(0, 1e300), st.sampled_from(["{!r}", "{:.17e}", "{:.17G}"]))
def test_any_spelling_of_a_number_reads_back_exactly(tmp_path, value, spelling):
    path = tmp_path / "config.yaml"
    path.write_text(entry(f"EarlyStopping: {{min_delta: {spelling.format(value)}}}"))
    assert one(Monitor(config=path), sm.EarlyStopping).tracker.min_delta == value


_PIECES = "callbacks|Phases|phases|NanGuard|unit|: |- |\n|  |[|]|{|}|, |&a |*a|<<|1e999|~|'|!|?"


@given(st.lists(st.sampled_from(_PIECES.split("|")), max_size=12).map("".join))
def test_any_text_gives_a_monitor_or_an_error_that_names_the_file(load, content):
    try:
        outcome = load(content)
    except ConfigError as error:
        outcome = str(error)
    assert isinstance(outcome, Monitor) or "実験.yaml:" in outcome
