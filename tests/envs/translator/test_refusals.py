"""What can't be compiled is refused with its line, and what fails in Python fails compiled, with its line."""

import functools
import inspect
import logging
import pickle
import random
import time
import warnings
from collections import defaultdict, deque
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from translating import compiled, play, same

from rollick import ConfigError
from rollick.envs.translator.fleet import Fleet
from rollick.envs.translator.refusals import DifferenceError, LimitError

COUNT = 0
TABLE = [0, 0]


def marked_line(function):
    """The number and the code of the line that ends with `# here`."""
    lines, first = inspect.getsourcelines(function)
    [(number, text)] = [(first + i, line.strip()) for i, line in enumerate(lines) if line.endswith("# here\n")]
    return number, text


def prints(x):
    if x > 100:
        print(x)  # here


def writes_a_file(x):
    with open("never-written.txt", "w") as file:  # here
        file.write("x")


def saves_an_array(x):
    ignored = np.save("never-written.npy", np.zeros(x))  # here
    return x, ignored is None


def assigns_a_global(x):
    global COUNT  # here
    COUNT += x


def changes_a_global_list(x):
    TABLE[0] = x  # here


def assigns_to_a_class(x):
    SimpleNamespace.count = x  # here


def yields(x):
    yield x  # here


def evaluates_text(x):
    return eval("1") + x  # here


def branches_on_the_clock(x):
    now = time.time()  # here
    if now > x:
        return 1
    return 0


def branches_on_what_numpy_has_and_the_library_lacks(x):
    spectrum = np.fft.fft(np.ones(x))  # here
    return 1 if abs(spectrum[0]) > 1 else 0


def draws_in_an_unknown_way(x):
    unused = random.SystemRandom().random()  # here
    return x, unused > 0


def goes_through_a_set_in_order(x):
    for member in {x, 8, 1}:  # here
        x = 3 * x + member
    return x


def makes_a_key_from_a_number(x):
    stocks = {"a1": 1}
    stocks[f"a{x}"] += 1  # here


def asks_numpy_to_raise(x):
    with np.errstate(divide="raise"):  # here
        return np.float64(1) / x


def pairs_an_iterator_with_itself(x):
    items = iter([1, 2, 3, x])  # here
    return list(zip(items, items, strict=True))


def reads_an_iterator_in_every_round(x):
    backwards = reversed([1, x])  # here
    return [sum(backwards) for _ in range(2)]


def fills_a_dict_from_a_set(x):
    marks = {}
    for member in {x, 8, 1}:  # here
        marks[member] = 0
    return list(marks)


class Till:
    def __init__(self):
        self.price = 1

    @functools.cache  # noqa: B019
    def cost(self, n):
        return n * self.price


def asks_a_cache_that_goes_stale(x, till):
    till.price += 1
    return till.cost(x)  # here


def test_a_cache_is_refused_only_if_it_can_go_stale():
    assert same(lambda x, till: till.cost(x), 3, Till()) == 3
    with pytest.raises(ConfigError, match=f"cache .* line {marked_line(asks_a_cache_that_goes_stale)[0]},"):
        compiled(asks_a_cache_that_goes_stale, 3, Till())


def asks_whether_a_call_raises(x):
    try:
        np.linalg.cholesky(x * np.eye(2)).sum() + 1  # here
    except np.linalg.LinAlgError:
        return 0
    return 1


def writes_through_a_view_that_is_left_out(x):
    stocks = np.ones(x)
    view = np.einsum("i->i", stocks)  # here
    view += 1
    return stocks


def writes_to_an_argument(x):
    stocks = np.ones(x)
    return np.nancumsum(stocks, None, None, stocks), stocks  # here


def reorders_in_place(x):
    stocks = -np.arange(x)
    return stocks.partition(1), stocks  # here


def chooses_an_effect_by_the_clock(x):
    visits = defaultdict(int)
    is_late = time.time() > x  # here
    return visits[1] if is_late else visits[2], len(visits)


def asks_for_an_attribute_of_what_is_left_out(x):
    if hasattr(np.fft.fft(np.ones(x)), "price"):  # here
        return 1


class Clamped:
    def __get__(self, owner, cls):
        return 0

    def __set__(self, owner, value):
        pass


class Gauge:
    level = Clamped()


def assigns_through_a_descriptor(x):
    Gauge().level = x  # here


def draws_lazily(x):
    return list(zip([x], (random.random() for _ in range(x)), strict=False))  # here


def changes_what_a_wrapped_generator_reads(x):
    stocks = [1, x]
    for i, _ in enumerate(stock for stock in stocks if stock):  # here
        stocks[1] = i


def keeps_functions_that_share_a_variable(x):
    rules = []
    for i in range(x):

        def rule():  # here
            return i  # noqa: B023

        rules.append(rule)
    return rules[0]()


class Rulebook:
    def __init__(self):
        self.rules = []

    def note(self, rule):
        self.rules.append(rule)


def note_rule(rules, rule):
    rules.append(rule)


def has_a_function_keep_a_lambda(x):
    rules = []
    note_rule(rules, lambda: x)  # here
    x += 1
    return rules[0]()


def has_a_method_keep_a_lambda(x):
    book = Rulebook()
    book.note(rule=lambda: x)  # here
    x += 1
    return book.rules[0]()


def has_a_deque_keep_a_lambda(x):
    rules = deque()
    rules.appendleft(lambda: x)  # here
    x += 1
    return rules[0]()


def changes_what_a_waiting_filter_reads(x):
    large = filter(lambda order: order > x, [1, 4, 9])  # here
    x += 1
    return list(large)


def test_a_lambda_compiles_if_it_is_called_at_once_or_its_variables_stay():
    def ranks(x):
        rules = []
        note_rule(rules, lambda: x)
        orders = [1, 4, 9]
        total = rules[0]()
        for target in (0, 10):
            orders.sort(key=lambda order: abs(order - target))
            total += orders[0] + min(orders, key=lambda order: abs(order - target))
        return total

    assert same(ranks, 3) == 3 + (1 + 1) + (9 + 9)


class Forgiving:
    @property
    def price(self):
        raise AttributeError("price")

    def __getattr__(self, name):
        if name != "price":
            raise AttributeError(name)
        return 7


def test_a_check_shows_that_an_attribute_error_in_a_property_doesnt_reach_getattr():
    with pytest.raises(DifferenceError, match="AttributeError"):
        compiled(lambda shop: shop.price, Forgiving()).check(0, "call")


REFUSED = {
    has_a_function_keep_a_lambda: "a function whose variables change",
    has_a_method_keep_a_lambda: "a function whose variables change",
    has_a_deque_keep_a_lambda: "a function whose variables change",
    changes_what_a_waiting_filter_reads: "a function whose variables change",
    keeps_functions_that_share_a_variable: "a function whose variables change",
    asks_whether_a_call_raises: "cholesky",
    writes_through_a_view_that_is_left_out: "einsum",
    writes_to_an_argument: "nancumsum",
    reorders_in_place: "partition",
    chooses_an_effect_by_the_clock: "the time of day",
    asks_for_an_attribute_of_what_is_left_out: "fft",
    assigns_through_a_descriptor: "the descriptor Clamped",
    draws_lazily: "a generator expression that changes something",
    changes_what_a_wrapped_generator_reads: "a generator within",
    pairs_an_iterator_with_itself: "an iterator that is kept",
    reads_an_iterator_in_every_round: "an iterator that is kept",
    fills_a_dict_from_a_set: "the order of a set",
    prints: "a call of print",
    writes_a_file: "a with statement",
    saves_an_array: "numpy.save",
    assigns_a_global: "an assignment to a global variable",
    changes_a_global_list: "belongs to a module or a class",
    assigns_to_a_class: "of a class or a module",
    yields: "a generator",
    evaluates_text: "a call of eval",
    branches_on_the_clock: "the time of day",
    branches_on_what_numpy_has_and_the_library_lacks: "fft",
    draws_in_an_unknown_way: "SystemRandom",
    goes_through_a_set_in_order: "the order of a set",
    makes_a_key_from_a_number: "a string that is made from a number",
    asks_numpy_to_raise: "a with statement",
}


@pytest.mark.parametrize("function", REFUSED, ids=lambda function: function.__name__)
def test_a_refusal_names_the_file_the_line_the_construct_and_an_edit(function):
    with pytest.raises(ConfigError) as refusal:
        compiled(function, 3)
    number, text = marked_line(function)
    head, code, edit, *_ = str(refusal.value).splitlines()
    assert REFUSED[function] in head
    assert f"{__file__}, line {number}" in head
    assert code.strip() == text
    assert edit.endswith(".")
    assert str(pickle.loads(pickle.dumps(refusal.value))) == str(refusal.value)


def test_a_branch_that_a_constant_rules_out_is_never_looked_at():
    def step(env):
        if env.render_mode == "human":
            print(env.x)
        env.x += 1

    env = SimpleNamespace(render_mode=None, x=0)
    fleet = Fleet([env], {"step": step})
    fleet.check(0, "step")
    env.render_mode = "human"
    with pytest.raises(ConfigError, match="print"):
        fleet.push([0])
    with pytest.raises(ConfigError, match="print"):
        fleet.catch_up()
    env.render_mode = None
    fleet.catch_up()
    fleet.check(0, "step")
    assert env.x == 2


def test_a_change_that_needs_a_list_which_was_left_out_is_refused_once_steps_have_passed():
    def step(env):
        env.history.append(1.0)
        return len(env.history) if env.adapts else 0

    early, late = (SimpleNamespace(history=[], adapts=False) for _ in range(2))
    fleet = Fleet([early], {"step": step})
    early.adapts = True
    fleet.catch_up()
    assert [fleet.call(0, "step"), fleet.call(0, "step")] == [1, 2]

    fleet = Fleet([late], {"step": step})
    fleet.call(0, "step")
    late.adapts = True
    with pytest.raises(ConfigError, match="reads the list history, whose items have been left out"):
        fleet.catch_up()


def test_an_object_that_environments_share_and_change_is_refused():
    def step(env):
        env.market.price += 1.0

    market = SimpleNamespace(price=1.0)
    with pytest.raises(ConfigError, match=r"(?s)belongs to several environments.*env.market.price \+= 1.0"):
        Fleet([SimpleNamespace(market=market), SimpleNamespace(market=market)], {"step": step})


@pytest.mark.parametrize("name", ["LunarLander-v3", "HalfCheetah-v5"])
def test_a_simulator_in_c_is_refused_with_a_line(name):
    with pytest.raises(ConfigError, match=r"(written in Python|mujoco\.MjModel) at .*gymnasium.*, line \d+"):
        play(lambda: gymnasium.make(name))


def test_a_function_without_source_is_refused():
    namespace = {}
    exec("def hidden(x):\n    return x", namespace)
    with pytest.raises(ConfigError, match="hidden, whose source can't be found"):
        compiled(namespace["hidden"], 1)


class StockError(Exception):
    pass


def fails_in_one_of_many_ways(way, i):
    numbers = [1, 2, 3]
    array = np.zeros((2, 3))
    match way:
        case 0:
            return numbers[i]
        case 1:
            numbers[-i] = 0
        case 2:
            return array[i, 0]
        case 3:
            array[0, -i] = 1.0
        case 4:
            return {1: 2}[i]
        case 5:
            return 1 / (i - 7)
        case 6:
            assert i < 5, f"{i} is too large"
        case 7:
            raise StockError(f"{i:03d} units are missing", i)
        case 8:
            return (1, 2)[i]
        case 9:
            return array[:, [0, i]].sum()
        case 10:
            first, second = numbers[:i]
            return first + second
        case 11:
            return SimpleNamespace().missing
        case 12:
            return (None if i > 5 else 1) + 1
        case 13:
            return [].pop()
        case 14:
            try:
                return numbers[i]
            except KeyError:
                return 0
            finally:
                numbers.clear()


def test_errors_are_pythons_and_have_the_users_line():
    subjects = [SimpleNamespace(way=way, i=7) for way in range(15)] + [SimpleNamespace(way=0, i=0)]
    fleet = Fleet(subjects, {"call": lambda s: fails_in_one_of_many_ways(s.way, s.i)}, keeps_results=True)
    for way in range(15):
        with pytest.raises(Exception) as expected:  # noqa: PT011 - each way has its own class
            fails_in_one_of_many_ways(way, 7)
        with pytest.raises(expected.type) as found:
            fleet.call(way, "call")
        assert f"{__file__}, line {expected.traceback[1].lineno + 1}," in found.value.__notes__[0]
        if way in (4, 7):
            assert found.value.args == expected.value.args
    fleet.call(15, "call")
    assert fleet.result(15) == 1


def test_what_python_could_go_on_with_is_an_error_that_no_handler_hides():
    def grows(n):
        try:
            return 10**n
        except Exception:
            return 0

    def descends(n):
        return 0 if n == 0 else 1 + descends(n - 1)

    assert same(grows, 18) == 10**18
    with pytest.raises(LimitError, match="more than 64 bits"):
        compiled(grows, 19).call(0, "call")
    with pytest.raises(LimitError, match="calls deep"):
        compiled(descends, 500).call(0, "call")
    with pytest.raises(LimitError, match="2 GiB"):
        compiled(lambda n: np.zeros((n, n)), 10**6).call(0, "call")


def test_warnings_and_log_records_are_given_later(caplog):
    logger = logging.getLogger("shop")

    def complains(n):
        warnings.warn(f"{n} is low", stacklevel=1)
        logger.error("%d sold", n)

    fleet = compiled(complains, 3)
    fleet.call(0, "call")
    with pytest.warns(UserWarning, match="3 is low"):
        fleet.catch_up()
    assert caplog.messages == ["3 sold"]
