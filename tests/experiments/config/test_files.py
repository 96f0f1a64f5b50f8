import codecs
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from rollick import ConfigError
from rollick.experiments.config import files
from rollick.experiments.config.values import meaning


def read(content, name="settings.yml"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return files.read(Path(name))


names = st.from_regex(r"[a-z][a-z_]{0,6}", fullmatch=True)
leaves = st.none() | st.booleans() | st.integers(-(10**12), 10**12) | st.floats(allow_nan=False, allow_infinity=False)
nested = st.recursive(leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(names, inner, max_size=3))


@given(st.dictionaries(names, nested, min_size=1, max_size=4), st.sampled_from([yaml.safe_dump, json.dumps]))
def test_what_other_libraries_write_is_read_back(content, dump):
    assert meaning(read(dump(content)), quoted_too=False) == content


@given(st.text("ab:-[]{}&*!,=.'\"#|>?<%\n\t 1"), st.sampled_from(["x.yml", "x.toml"]))
def test_any_text_is_read_or_refused_by_the_name_of_its_file(text, name):
    try:
        outcome = read(text, name)
    except ConfigError as error:
        outcome = str(error)
    assert isinstance(outcome, files.Section) or outcome.startswith(name)


@pytest.mark.parametrize(
    ("name", "text"), [("x.yml", "# café\ngamma: 0.9\n\nn_steps: 8"), ("x.toml", "# café\ngamma = 0.9\n\nn_steps = 8")]
)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings_and_line_endings_make_no_difference(name, text, ending, encoding):
    found = read(
        text.replace(" 8", "\xa08" if "utf" in encoding else " 8").replace("\n", ending).encode(encoding), name
    )
    assert meaning(found, quoted_too=False) == {"gamma": 0.9, "n_steps": 8}
    assert found.lines == {"gamma": 2, "n_steps": 4}


def test_merged_keys_keep_their_lines_and_yield_to_own_and_earlier_ones():
    found = read("a: &a\n  x: 1\n  y: 1\nb: &b\n  y: 2\n  z: 2\nc:\n  x: 3\n  <<: [*a, *b]\n")
    assert meaning(found["c"], quoted_too=False) == {"x": 3, "y": 1, "z": 2}
    assert found["c"].lines == {"x": 8, "y": 3, "z": 6}


def test_toml_knows_the_lines_of_tables_and_takes_booleans_in_any_case():
    found = read('a = True\nb = "True # x = 1"\n[one]\nx = [\n  FALSE,\n]\n["two-v0"]\n# x = 1\nx = 2\n', "x.toml")
    assert found == {"a": True, "b": "True # x = 1", "one": {"x": [False]}, "two-v0": {"x": 2}}
    assert (found.lines["two-v0"], found["one"].lines, found["two-v0"].lines) == (7, {"x": 4}, {"x": 9})


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(2000))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.yml", "gamma: 1\nseed: 2\ngamma: 3", r"x.yml, line 3: 'gamma' is repeated. It stands in line 1"),
        ("x.toml", "gamma = 1\nseed = 2\ngamma = 3\n", r"x.toml, line 3: a key is repeated: 'gamma = 3'"),
        ("x.yml", "a: 1\nb: [1,\nc: 2", r"line \d: this is not valid YAML"),
        ("x.toml", "a = 1\nb: 2\n", "line 2: this is not valid TOML"),
        ("x.toml", "a = 2020-01-01", "line 1: 2020-01-01 is a date"),
        ("x.yml", "a: !!python/object/apply:os.mkdir [made]", "line 1: the tag .* runs no code"),
        ("x.yml", "a: 1\n---\na: 2", "line 2: a second document"),
        ("x.yml", "a: &a [*a]", "refers to no anchor"),
        ("x.yml", "a: 1\n<<: 2", "line 2: `<<` takes"),
        ("x.yml", "[a]: 1", "a key must be a name"),
        ("x.yml", LAUGHS, "over 100,000 values"),
        ("x.yml", CHAIN, "nested over 20"),
        ("x.yml", "a: " + "[" * 500_000, "nested over 20|nesting depth"),
        ("x.toml", "a = " + "[" * 500_000, "nested over 20"),
        ("x.toml", "a." * 400_000 + "a = 1", "nested over 20"),
        ("x.yml", "#" * 1_000_001, "over 1 MB"),
        ("x.yml", "# nothing", "holds no settings"),
        ("x.yml", "gamma = 0.9", "holds no settings"),
        ("x.yml", b"PK\3\4\0\0", "is not text"),
        ("x.yml", codecs.BOM_UTF8 + b"a: 1\nb: caf\xe9", "line 2: this is not UTF-8"),
    ],
    ids=lambda value: value[:20],
)
def test_bad_files_are_refused_with_their_cause(name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content, name)
    assert not Path("made").exists()


def test_a_missing_file_is_named():
    with pytest.raises(ConfigError, match=r"nowhere\.yml can't be read: No such file"):
        files.read(Path("nowhere.yml"))
