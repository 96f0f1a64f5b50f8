import csv
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common import logger as sb3
from tensorboard.backend.event_processing import plugin_event_accumulator
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Counter

from rollick import PPO, ConfigError
from rollick.compat.logger import adapted_logger
from rollick.logging import outputs
from rollick.logging.logger import Logger


def csv_rows(folder="log"):
    with open(Path(folder, "progress.csv"), newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def json_rows(folder="log"):
    return [json.loads(line) for line in Path(folder, "progress.jsonl").read_text().splitlines()]


def events(folder):
    return EventAccumulator(str(folder)).Reload()


def scalars(folder, key):
    return [(event.step, event.value) for event in events(folder).Scalars(key)]


def write(logger, *rows):
    for step, values in rows:
        for key, value in values.items():
            logger.record(key, value)
        logger.dump(step)


def small(**options):
    return PPO("MlpPolicy", Counter, n_steps=6, n_epochs=1, seed=0, **options)


def test_a_metric_is_written_once_and_may_appear_late():
    logger = Logger("log", ["csv", "json"])
    write(logger, (1, {"a": np.float32(0.5)}), (2, {"b": torch.tensor(3), "step": 7}), (3, {}), (4, {"a": np.nan}))
    assert csv_rows() == [
        {"step": "1", "a": "0.5", "b": "", "step_": ""},
        {"step": "2", "a": "", "b": "3", "step_": "7"},
        {"step": "4", "a": "nan", "b": "", "step_": ""},
    ]
    assert json_rows() == [{"step": 1, "a": 0.5}, {"step": 2, "b": 3, "step_": 7}, {"step": 4, "a": None}]
    assert logger.name_to_value["b"] == 3


def test_means_start_anew_with_each_dump_and_exclusions_hold():
    logger = Logger("log", ["csv", "json"])
    for step, values in enumerate([(1, None, 2, 6), (10,)]):
        for value in values:
            logger.record_mean("mean", value)
        logger.record("private", 1, exclude=("csv", "log") if step else "json")
        logger.dump(step)
    assert json_rows() == [{"step": 0, "mean": 3}, {"step": 1, "mean": 10, "private": 1}]
    assert [row["private"] for row in csv_rows()] == ["1", ""]


@settings(max_examples=10)
@given(st.lists(st.text(min_size=1).filter(lambda text: "\0" not in text), min_size=1, max_size=3))
def test_any_text_stays_text_in_its_own_cell(tmp_path_factory, texts):
    folder = tmp_path_factory.mktemp("log")
    texts = [*texts, "=1+1", " @x", 'a,"b"\r\nc']
    for step, text in enumerate(texts):  # each logger reads what the others wrote
        write(Logger(folder, ["csv", "json"]), (step, {"=note": text, f"n{step}": -1}))
    assert [row["=note"] for row in json_rows(folder)] == texts
    for step, (row, text) in enumerate(zip(csv_rows(folder), texts, strict=True)):
        assert row["'=note"] in (text, f"'{text}")
        assert not row["'=note"].lstrip().startswith(tuple("=+-@"))
        assert row[f"n{step}"] == "-1"


def test_the_terminal_shows_markup_and_control_characters_as_they_are(capsys):
    write(Logger(None, ["stdout"]), (0, {"[bold]a": "[/red]\x1b[2J", "b": 0.25}))
    assert capsys.readouterr().out == "[bold]a  [/red]\\x1b[2J\nb        0.25\n\n"


def test_a_resumed_run_replaces_what_lay_beyond_its_checkpoint():
    formats = ["csv", "json", "tensorboard"]
    first = Logger("log", formats)
    write(first, *((step, {"a": 1}) for step in (10, 20, 30, 40)))
    first.close()
    for name, torn in (("progress.csv", "5"), ("progress.jsonl", '{"step": 5')):
        with open(Path("log", name), "a") as file:
            file.write(torn)
    second = Logger("log", formats)
    second.rewind(20)
    write(second, (30, {"a": 2}))
    second.close()
    expected = [(10, 1), (20, 1), (30, 2)]
    assert [(int(row["step"]), int(row["a"])) for row in csv_rows()] == expected
    assert [(row["step"], row["a"]) for row in json_rows()] == expected
    assert scalars("log", "a") == expected


def test_another_run_in_the_same_folder_loses_nothing():
    for value in (1, 2):
        write(Logger("log", ["csv"]), (10, {"a": value}))
    assert [row["a"] for row in csv_rows()] == ["1", "2"]
    Path("log/progress.csv").write_text("a,b\n1,2\n")
    with pytest.raises(ConfigError, match="not a log as Rollick writes it"):
        write(Logger("log", ["csv"]), (10, {"a": 1}))
    assert Path("log/progress.csv").read_text() == "a,b\n1,2\n"


def test_tensorboard_folders_are_numbered_as_in_sb3():
    with small(tensorboard_log="tb") as model:
        model.learn(6).learn(6).learn(6, reset_num_timesteps=False).learn(6, tb_log_name="a[1]")
    assert sorted(os.listdir("tb")) == ["PPO_1", "PPO_2", "a[1]_1"]
    assert scalars("tb/PPO_1", "rollout/ep_rew_mean") == [(6, 3)]
    assert scalars("tb/PPO_2", "rollout/ep_rew_mean") == [(6, 3), (12, 3)]
    assert model.logger.outputs == []


def test_tensorboard_takes_arrays_text_and_the_types_of_sb3():
    logger = Logger("log", ["tensorboard", "csv"])
    logger.record("image", sb3.Image(np.zeros((4, 4, 3)), "HWC"), exclude="csv")
    logger.record("hparams", sb3.HParam({"gamma": 0.9}, {"array": 0}), exclude="csv")
    write(logger, (1, {"array": np.arange(4), "text": "hello"}))
    tags = events("log").Tags()
    assert (tags["images"], tags["histograms"], tags["tensors"]) == (["image"], ["array"], ["text/text_summary"])
    with pytest.raises(ConfigError, match="exclude='csv'"):
        write(logger, (2, {"image": sb3.Image(np.zeros((4, 4, 3)), "HWC")}))
    logger.close()


def test_a_model_writes_the_metrics_of_sb3_to_a_logger_of_either_library(capsys):
    for folder, logger in (("ours", Logger("ours", ["csv"])), ("theirs", sb3.configure("theirs", ["csv"]))):
        with small() as model:
            model.set_logger(logger)
            model.logger.record("hidden", 1, exclude="csv")
            model.learn(12)
        rows = csv_rows(folder)
        assert [(row["time/total_timesteps"], row["rollout/ep_len_mean"]) for row in rows] == [
            ("6", "3.0"),
            ("12", "3.0"),
        ]
        assert {"time/fps", "train/approx_kl", "train/value_loss"} < rows[0].keys()
        assert "hidden" not in rows[0]
        assert model.logger.get_dir() == folder
    assert "time/fps" not in capsys.readouterr().out


def test_verbose_prints_each_table_once(capsys):
    with small(verbose=1) as model:
        model.learn(6)
        model.set_logger(Logger("log"))
        model.learn(6)
    assert capsys.readouterr().out.count("rollout/ep_rew_mean") == 2


OFFLINE = """
from rollick.logging.logger import Logger
logger = Logger("log", ["wandb"])
for step, value in ((20, 1.5), (10, 2.5)):
    logger.record("rollout/ep_rew_mean", value)
    logger.dump(step)
logger.close()
"""


def test_weights_and_biases_keeps_rows_whose_step_goes_back(tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    env = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    env |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", OFFLINE], env=env, check=True, timeout=120)
    # The file has a header of 7 bytes, and so has each record, with its length in the fifth and sixth.
    data, rows = next(Path("log/wandb").glob("offline-run-*/*.wandb")).read_bytes()[7:], []
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        items, data = Record.FromString(data[7:end]).history.item, data[end:]
        rows += (
            [{item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in items}] if items else []
        )
    assert [(row["global_step"], row["rollout/ep_rew_mean"]) for row in rows] == [(20, 1.5), (10, 2.5)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Logger("log", ["cvs"]), "Did you mean 'csv'"),
        (lambda: Logger(None, ["csv"]), "needs a folder"),
        (lambda: Logger().record("a", 1, exclude="tensorbord"), "Did you mean 'tensorboard'"),
        (lambda: Logger().record(1, 1), "key=1"),
        (lambda: Logger().dump(-1), "step=-1"),
        (lambda: PPO().set_logger("log"), "a rollick.Logger"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


def test_a_missing_package_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ConfigError, match=r"pip install '.\[tensorboard\]'"), small(tensorboard_log="tb") as model:
        model.learn(6)
    assert model.num_timesteps == 0


def test_metrics_named_like_the_step_are_all_kept():
    logger = Logger("log", ["csv"])
    logger.record("step", 1), logger.record("step_", 2), logger.dump(7)
    assert csv_rows() == [{"step": "7", "step_": "1", "step__": "2"}]
    with pytest.raises(KeyError, match="No metric 'steps'"):
        logger.name_to_value["steps"]


def test_lines_of_text_are_printed_as_by_sb3(capsys):
    def printed(logger):
        capsys.readouterr()
        logger.debug("a"), logger.info("b", 1), logger.set_level(sb3.WARN), logger.log("c"), logger.warn("d")
        logger.set_level(sb3.DEBUG), logger.debug("e"), logger.error("f\ng")
        return capsys.readouterr().out

    ours, adapted = Logger(formats=["stdout"]), adapted_logger(sb3.configure("log", ["stdout"]))
    assert printed(ours) == printed(adapted) == printed(sb3.configure("log", ["stdout"])) == "b 1\nd\ne\nf\ng\n"
    assert printed(Logger()) == ""


def test_a_name_for_each_level_rewrites_the_file_only_a_few_times(monkeypatch):
    rewrites = []
    atomically = outputs.atomically
    monkeypatch.setattr(outputs, "atomically", lambda path: rewrites.append(path) or atomically(path))
    names = [f"é,{level}" * (1 + level // 100) for level in range(500)]
    logger = Logger("log", ["csv"])
    write(logger, *((step, {name: step}) for step, name in enumerate(names)))
    assert len(rewrites) < 30

    def assert_whole():
        with open("log/progress.csv", newline="", encoding="utf-8") as file:
            header, *lines = csv.reader(file)
        assert header[:501] == ["step", *names]
        assert {len(line) for line in lines} == {len(header)}
        filled = [{name: cell for name, cell in zip(header, line, strict=True) if cell} for line in lines]
        assert filled == [{"step": str(step), name: str(step)} for step, name in enumerate(names)]
        return header

    assert_whole()
    assert list(outputs.Csv.read(Path("log/progress.csv"))[0]) == ["step", *names]
    logger.close()
    assert len(assert_whole()) == 501


def test_long_cells_and_odd_names_survive_a_new_column():
    limit = csv.field_size_limit()
    values = {"long": "x" * (limit + 1), "-a": 1, "'-a": 2, "\udc80": 3}
    write(Logger("log", ["csv"]), (1, values), (2, values | {"late": 4}))
    expected = {"long": values["long"], "-a": "1", "'-a": "2", "\\udc80": "3"}
    rows = outputs.Csv.read(Path("log/progress.csv"))
    assert rows == [expected | {"step": 1, "late": ""}, expected | {"step": 2, "late": "4"}]
    assert csv.field_size_limit() == limit


def test_tensorboards_own_reader_drops_the_repeated_steps_of_a_first_resume():
    first = Logger("log", ["tensorboard"])
    write(first, (10, {"a": 1}), (20, {"a": 1}), (30, {"a": 1}))
    first.close()
    second = Logger("log", ["tensorboard"])
    second.rewind(10)
    write(second, (20, {"a": 2}))
    second.close()
    shown = plugin_event_accumulator.EventAccumulator("log").Reload().Tensors("a")
    assert [(event.step, event.tensor_proto.float_val[0]) for event in shown] == [(10, 1), (20, 2)]
