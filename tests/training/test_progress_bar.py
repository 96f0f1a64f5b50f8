import re

from toys import Counter

from rollick import PPO
from rollick.logging.display import duration
from rollick.training.statistics import RunClock


def shown(capsys):
    with PPO("MlpPolicy", Counter, n_steps=6, n_epochs=1, seed=0) as model:
        model.learn(18, progress_bar=True)
    return capsys.readouterr().out


def test_without_a_terminal_there_are_plain_lines(capsys):
    last = shown(capsys).splitlines()[-1]
    found = re.fullmatch(r"18 of 18 steps, return 3.00, [\d,]+ steps/s \(\w+ (\d+)%, acting (\d+)%, \w+ (\d+)%\)", last)
    assert 99 <= sum(map(int, found.groups())) <= 101


def test_a_terminal_gets_a_live_display_and_its_cursor_back(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    printed = shown(capsys)
    assert "18 of 18 steps, return 3.00" in printed
    assert printed.rindex("\x1b[?25h") > printed.rindex("\x1b[?25l")


def test_the_time_left_is_the_steps_left_at_the_speed_so_far(capsys, monkeypatch):
    monkeypatch.setattr(RunClock, "metrics", lambda clock, steps: {"time/fps": 4})
    first = shown(capsys).splitlines()[0]
    assert first.startswith("6 of 18 steps, return 3.00, 4 steps/s, 3 s left (")


def test_durations():
    assert [duration(seconds) for seconds in (0.4, 59.6, 185, 7830)] == [
        "0 s",
        "1 min 00 s",
        "3 min 05 s",
        "2 h 10 min",
    ]
