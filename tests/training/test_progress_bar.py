import re

from toys import Counter

from rollick import PPO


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
