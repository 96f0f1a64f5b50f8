"""Compiled state and the Python objects: copying both ways, checkpoints, the check, the cache and Ctrl-C."""

import importlib.util
import os
import signal
import threading
import time
from collections import deque
from dataclasses import dataclass
from operator import setitem

import gymnasium
import numpy as np
import psutil
import pytest
from translating import play

from rollick import ConfigError
from rollick.envs.translator import machine_code
from rollick.envs.translator.fleet import Fleet
from rollick.envs.translator.library.registry import REPLACEMENTS
from rollick.envs.translator.refusals import DifferenceError


@dataclass
class Order:
    size: int
    due: int


class Depot:
    """It has state of every sort, some of which is reached by two ways."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.price = 2.0
        self.day = 0
        self.cash = 0
        self.latest = None
        self.orders = []
        self.recent = deque(maxlen=3)
        self.seen = set()
        self.totals = {"sold": 0, "lost": 0.0}
        self.shelves = np.zeros((2, 3))
        self.top_shelf = self.shelves[0]
        self.history = []

    def step(self):
        self.day += 1
        self.latest = Order(int(self.rng.integers(1, 5)), self.day + 2)
        self.orders = [order for order in self.orders if order.due > self.day] + [self.latest]
        self.latest.size += 1
        self.recent.append((self.day, self.rng.random()))
        self.seen.add(self.latest.size)
        self.totals["sold"] += sum(order.size for order in self.orders)
        self.top_shelf += np.ones(3)
        self.cash += self.price * self.shelves.sum()
        self.history.append(self.cash)

    def facts(self):
        assert self.latest is self.orders[-1]
        assert self.top_shelf.base is self.shelves
        plain = self.day, self.cash, self.orders, self.recent, self.seen, self.totals
        return *plain, self.shelves.tolist(), self.rng.bit_generator.state


def depots(*seeds):
    subjects = [Depot(seed) for seed in seeds]
    return subjects, Fleet(subjects, {"step": Depot.step})


def run(fleet, i, n_steps):
    for _ in range(n_steps):
        fleet.call(i, "step")


def in_python(seed, n_steps):
    depot = Depot(seed)
    for _ in range(n_steps):
        depot.step()
    return depot


def test_a_long_run_ends_in_pythons_state_and_in_the_same_objects():
    subjects, fleet = depots(0, 1, 2)
    totals = subjects[2].totals
    for i, n_steps in enumerate((1, 50, 3000)):
        run(fleet, i, n_steps)
        fleet.pull(i)
        assert subjects[i].facts() == in_python(i, n_steps).facts()
    assert subjects[2].totals is totals


def test_memory_does_not_grow_with_the_steps():
    _, fleet = depots(0)
    run(fleet, 0, 1000)
    before = psutil.Process().memory_info().rss
    run(fleet, 0, 100_000)  # which allocate over 100 MB
    assert psutil.Process().memory_info().rss - before < 20e6


def test_a_list_that_is_only_appended_to_is_left_out_and_named():
    [depot], fleet = depots(0)
    run(fleet, 0, 5)
    fleet.check(0, "step")
    assert depot.history == []
    assert fleet.left_out == ["the list history, which is only appended to"]


def test_a_state_goes_on_in_another_fleet():
    _, fleet = depots(0)
    run(fleet, 0, 40)
    [other], later = depots(7)
    later.set_state(0, fleet.state(0))
    run(later, 0, 25)
    later.pull(0)
    assert other.facts() == in_python(0, 65).facts()


def test_a_rehearsal_leaves_no_trace():
    [depot], fleet = depots(0)
    run(fleet, 0, 3)
    with fleet.rehearsal(0):
        run(fleet, 0, 100)
        fleet.check(0, "step")
    run(fleet, 0, 3)
    fleet.pull(0)
    assert depot.facts() == in_python(0, 6).facts()


def test_a_changed_constant_compiles_again_once_and_the_others_keep_their_state():
    subjects, fleet = depots(0, 1)
    expected = [in_python(0, 4), in_python(1, 4)]
    run(fleet, 0, 4)
    run(fleet, 1, 4)
    for price in (3.0, 4.0, 5.0):
        subjects[0].price = expected[0].price = price
        fleet.catch_up()
        for i in range(2):
            run(fleet, i, 1)
            expected[i].step()
    assert fleet.version == 2
    for i in range(2):
        fleet.pull(i)
        assert subjects[i].facts() == expected[i].facts()


def test_edits_of_the_python_objects_are_noticed_wherever_they_are():
    scale = 1

    @dataclass(slots=True)
    class Fees:
        fixed: int = 0

    class Shop:
        bonus = 0

        def __init__(self):
            self.fees = Fees()
            self.scaled = lambda amount: scale * amount
            self.prices = [0] * 1000
            self.shelves = np.zeros(1000, int)

        def worth(self):
            self.shelves[0] = 1
            return self.scaled(1 + self.bonus + self.fees.fixed + self.prices[-1] + self.shelves[-1])

    shop = Shop()
    fleet = Fleet([shop], {"worth": Shop.worth})
    edits = [
        (setattr, shop, "bonus"),
        (setattr, shop.fees, "fixed"),
        (setitem, shop.prices, -1),
        (setitem, shop.shelves, -1),
    ]
    for n_edits, (edit, owner, place) in enumerate(edits, 1):
        fleet.pull(0)
        edit(owner, place, 1)
        fleet.catch_up()
        assert fleet.call(0, "worth") == 1 + n_edits
    scale = 10
    fleet.catch_up()
    assert fleet.call(0, "worth") == 50


class Drifting:
    def __init__(self):
        self.depot = Depot(0)
        self.count = 0

    def step(self):
        self.count = miscounted(self.count)
        self.depot.shelves[1, 2] = mismeasured(1.0)


def miscounted(n):
    return n + 1


def mismeasured(x):
    return x


@pytest.mark.parametrize(
    ("function", "translated_as", "message"),
    [
        (miscounted, lambda n: n + 2, r"count is 1 in Python, but 2 in compiled code"),
        (miscounted, lambda n: n + 1.0, r"count is 1 in Python, but 1.0 in compiled code"),
        (miscounted, lambda n: 1 // n, r"Compiled code raises ZeroDivisionError"),
        (mismeasured, lambda x: x + 1e-7, r"depot.shelves\[1, 2\] is np.float64\(1.0\) in Python"),
        (mismeasured, lambda x: x + 1e-15, None),
    ],
)
def test_a_difference_names_the_attribute(monkeypatch, function, translated_as, message):
    monkeypatch.setitem(REPLACEMENTS, function, translated_as)
    fleet = Fleet([Drifting()], {"step": Drifting.step})
    if message is None:
        assert fleet.check(0, "step") == 0
    else:
        with pytest.raises(DifferenceError, match=message):
            fleet.check(0, "step")


def module_from(path, text):
    path.write_text(text)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


SOURCE = "RATE = 3\nclass Bank:\n    def worth(self):\n        return RATE * 1000 + {}\n"


def test_the_cache_notices_changes_of_the_source_and_of_constants(tmp_path, monkeypatch):
    compiled_texts = []
    compile_text = machine_code._compile
    monkeypatch.setattr(machine_code, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(machine_code, "_compile", lambda text: compiled_texts.append(text) or compile_text(text))

    def worth(module):
        machine_code.machine_code.cache_clear()
        return Fleet([module.Bank()], {"worth": module.Bank.worth}).call(0, "worth")

    module = module_from(tmp_path / "bank.py", SOURCE.format(1))
    assert [worth(module), worth(module), len(compiled_texts)] == [3001, 3001, 1]
    module.RATE = 4
    assert worth(module) == 4001

    for text in (SOURCE.format(1).replace(" + ", "-"), SOURCE.format(100)):
        (tmp_path / "bank.py").write_text(text)
        with pytest.raises(ConfigError, match="has changed since Python loaded it"):
            worth(module)
    edited = module_from(tmp_path / "bank.py", SOURCE.format(22))
    assert worth(edited) == 3022

    for path in tmp_path.glob("*.o"):
        path.write_bytes(path.read_bytes()[:-20])
    assert worth(edited) == 3022


def test_ctrl_c_ends_an_endless_loop():
    def spin(depot):
        while depot.day >= 0:
            depot.day = 1 - depot.day

    fleet = Fleet([Depot(0)], {"spin": spin})
    threading.Thread(target=lambda: (time.sleep(0.2), os.kill(os.getpid(), signal.SIGINT))).start()
    with pytest.raises(KeyboardInterrupt):
        fleet.call(0, "spin")


CLASSIC_CONTROL = ["Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1"]
TOY_TEXT = ["Blackjack-v1", "CliffWalking-v1", "FrozenLake-v1", "Taxi-v4"]


@pytest.mark.parametrize("name", CLASSIC_CONTROL + TOY_TEXT)
def test_gymnasiums_environments_compile_unchanged(name):
    assert play(lambda: gymnasium.make(name, max_episode_steps=25)).left_out == []
