import codecs
import json
import math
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


FORMATS = [("x.yml", yaml.safe_dump), ("x.yml", json.dumps), ("x.json", json.dumps), ("x.json", yaml.safe_dump)]


@pytest.mark.parametrize(("name", "dump"), FORMATS)
@given(content=st.dictionaries(names, nested, min_size=1, max_size=4))
def test_what_other_libraries_write_is_read_back(content, name, dump):
    assert meaning(read(dump(content), name), quoted_too=False) == content


@given(st.text(st.sampled_from("é😀\udc80\x7f\x85\u2028\n '1")), st.booleans())
def test_json_keeps_any_text_as_a_run_stores_it(text, ascii_only):
    stored = json.dumps({"a": text}, indent=2, ensure_ascii=ascii_only).encode(errors="backslashreplace")
    assert meaning(read(stored, "x.json"), quoted_too=False) == {"a": text}


booleans = st.from_regex(r"[tT][rR][uU][eE]|[fF][aA][lL][sS][eE]", fullmatch=True)
phrases = st.lists(booleans | st.sampled_from([*" =,[]{}#.-0é\n\f'\"", "0e0"])).map("".join)


@given(booleans, phrases)
def test_toml_takes_booleans_in_any_case_and_leaves_them_alone_in_text(word, phrase):
    quoted = json.dumps(phrase)  # which is a TOML string too
    found = read(f"{word} = {word} # {word}\ntext = {quoted}\n[t]\n{quoted} = [{word},{{x={word}}}, 0e0]", "x.toml")
    value = word.lower() == "true"
    assert repr(found) == repr({word: value, "text": phrase, "t": {phrase: [value, {"x": value}, 0.0]}})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1e-3", 0.001),
        ("1_000", 1000),
        ("010", 10),
        ("no", False),
        ("on", True),
        ("", None),
        ("-.inf", -math.inf),
        ("1:30", "1:30"),
        ("2020-01-01", "2020-01-01"),
        ("=", "="),
        ("'no'", "no"),
        ("|-\n  1", "1"),
        ("!!str 1", "1"),
        ("!!float '1e5'", 100000.0),
        ("!!python/tuple [1, 2]", (1, 2)),
        ("[&x 1, &x [*x], *x]", [1, [1], [1]]),
        ("1\n---\n", 1),
        ("'a\xa0b'", "a\xa0b"),
    ],
)
def test_a_yaml_value_has_its_meaning(text, expected):
    assert repr(meaning(read(f"a: {text}"), quoted_too=False)) == repr({"a": expected})


def test_json_s_words_for_infinity_and_nan_mean_what_they_do_in_yaml():
    found = meaning(read('{"a": [NaN, Infinity, 1e999]}', "x.json"), quoted_too=False)
    assert repr(found) == repr({"a": [math.nan, "Infinity", math.inf]})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: 1", 1),
        ("{'a': 1}", 1),
        ('{"a": 1} # one', 1),
        ('{"a": [1,],}', [1]),
        ('{"a": [1, episode]}', [1, "episode"]),
        ('{"a": {b: 1}}', {"b": 1}),
        ('{"a": True}', True),
        ('{"a": 1_000}', 1000),
        ('{"a": 1.}', 1.0),
        ('{"a": "\\x41"}', "A"),
        ('{"a":\xa01}', 1),
        ('{"<<": {"a": 1}}', 1),
        ('{"a": "#1",}', "#1"),
        ('{"a": "x\n  y"}', "x y"),
    ],
)
def test_a_json_file_with_a_sign_of_yaml_is_yaml(text, expected):
    found = read(text, "x.json")
    assert meaning(found, quoted_too=False) == {"a": expected}
    assert found.lines == {"a": 1}


@given(st.text("ab:-[]{}&*!,=.'\"#|>?<%\n\t 1"), st.sampled_from(["x.yml", "x.toml", "x.json"]))
def test_any_text_is_read_or_refused_by_the_name_of_its_file(text, name):
    try:
        outcome = read('{"a": ' + text if name == "x.json" else text, name)
    except ConfigError as error:
        outcome = str(error)
    assert isinstance(outcome, files.Section) or outcome.startswith(name)


SAME_SETTINGS = {  # with ~ for a space of either kind
    "x.yml": "# café\ngamma: 0.9\n\nn_steps:~8",
    "x.toml": "# café\ngamma = 0.9\n\nn_steps =~8",
    "x.json": '{\n"gamma": 0.9,\n\n~"n_steps": 8}',
}
ENCODINGS = [(name, encoding) for name in SAME_SETTINGS for encoding in ("utf-8", "utf-8-sig", "utf-16")]


@pytest.mark.parametrize(("name", "encoding"), ENCODINGS)
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("space", [" ", "\xa0"])
def test_encodings_line_endings_and_spaces_make_no_difference(name, encoding, ending, space):
    text = SAME_SETTINGS[name].replace("\n", ending).replace("~", space)
    found = read(text.encode(encoding), name)
    assert meaning(found, quoted_too=False) == {"gamma": 0.9, "n_steps": 8}
    if name == "x.yml":
        assert found.lines == {"gamma": 2, "n_steps": 4}


@pytest.mark.parametrize("name", ["x.yml", "x.toml"])
def test_a_comment_may_be_in_another_encoding(name):
    assert list(read(SAME_SETTINGS[name].replace("~", " ").encode("cp1252"), name)) == ["gamma", "n_steps"]


def test_merged_keys_keep_their_lines_and_yield_to_own_and_earlier_ones():
    found = read("a: &a\n  x: 1\n  y: 1\nb: &b\n  y: 2\n  z: 2\nc:\n  x: 3\n  <<: [*a, *b]\n")
    assert meaning(found["c"], quoted_too=False) == {"x": 3, "y": 1, "z": 2}
    assert found["c"].lines == {"x": 8, "y": 3, "z": 6}


@pytest.mark.parametrize(("name", "form"), [("x.yml", "a: {}"), ("x.json", '{{"a": {}}}'), ("x.toml", "a = {}")])
def test_the_limit_on_depth_is_exact(name, form):
    assert read(form.format("[" * 20 + "]" * 20), name)
    with pytest.raises(ConfigError, match="nested over 20"):
        read(form.format("[" * 21 + "]" * 21), name)


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}]\n" for i in range(12))
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}]\n" for i in range(2000))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("x.yml", "gamma: 1\nseed: 2\ngamma: 3", r"x.yml, line 3: 'gamma' is repeated. It stands in line 1"),
        ("x.toml", "gamma = 1\nseed = 2\ngamma = 3\n", r"x.toml, line 3: a key is repeated: 'gamma = 3'"),
        ("x.yml", "a: 1\nb: [1,\nc: 2", r"line \d: this is not valid YAML"),
        ("x.toml", "a = 1\nb: 2\n", "line 2: this is not valid TOML"),
        ("x.toml", "a = 2020-01-01", "x.toml: a = 2020-01-01 is a date"),
        ("x.toml", "[True]\n[True]", r"line 2: a key is repeated: .*\('True',\) twice"),
        ("x.toml", "a = -True", "line 1: this is not valid TOML"),
        ("x.json", '{"a": {"b": 1, "b": 2}}', "x.json: 'b' is repeated"),
        ("x.json", '{"a": 1\n"b": 2}', "x.json, line 2: this is not valid JSON"),
        ("x.yml", "a: !!binary aGk=", "line 1: the tag 'binary' is not read"),
        ("x.yml", 'a: "\\udc80"', "line 1: this is not valid YAML"),
        ("x.yml", "a: \a", "x.yml is not valid YAML: unacceptable character"),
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
        ("x.toml", '",".' * 200_000 + "a = 1", "nested over 20"),
        ("x.json", '{"a": ' + "[" * 500_000, "nested over 20"),
        ("x.yml", "#" * 1_000_001, "over 1 MB"),
        ("x.yml", "# nothing", "holds no settings"),
        ("x.yml", "gamma = 0.9", "holds no settings"),
        ("x.yml", b"PK\3\4\0\0", "is not text"),
        ("x.yml", codecs.BOM_UTF8 + b"a: 1\nb: caf\xe9", "line 2: this is not UTF-8"),
        ("x.toml", b"a = 'caf\xe9'", "x.toml: this is not UTF-8"),
        ("x.json", b'{"a":\n"caf\xe9"}', "x.json: this is not UTF-8"),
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
