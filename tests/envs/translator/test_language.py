"""Python's statements and expressions, compiled, against Python itself."""

import bisect
import copy
import dataclasses
import enum
import functools
import heapq
import itertools
import logging
import math
import operator
import statistics
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
from translating import same, same_for_all

CASES = {}


def case(*argument_sets):
    """Have a function tried on each set of arguments. One that is no tuple is the only argument."""

    def register(function):
        CASES[function.__name__] = function, [each if type(each) is tuple else (each,) for each in argument_sets]
        return function

    return register


# Numbers.

WHOLE_PAIRS = [(7, 2), (-7, 2), (7, -2), (-7, -2), (0, 5), (6, -1), (1 << 30, 3)]


@case(*WHOLE_PAIRS)
def whole_numbers(a, b):
    arithmetic = a + b, a - b, a * b, a / b, a // b, a % b, divmod(a, b), a**2, -a, +a, ~a, abs(a)
    bits = a & b, a | b, a ^ b, a << abs(b), a >> abs(b), a.bit_length(), a.bit_count()
    return arithmetic, bits, (a < b, a <= b, a == b, a != b, a > b, a >= b), 2**b, round(a, -1)


@case((7.5, 2.0), (-7.5, 2.0), (7.5, -0.1), (0.0, 3.0), (2.5, 1.0), (2.675, 0.3), (1e15, 7.0))
def floats(a, b):
    rounded = round(a), round(a, 2), round(a, -1), int(a), math.floor(a), math.ceil(a), math.trunc(a)
    return a + b, a - b, a * b, a / b, a // b, a % b, abs(a) ** b if a else 0, rounded, a.is_integer(), bool(a)


@case((3, 0.1, np.float32(0.3), np.int8(100)), (-2, 2.5, np.float32(-7.7), np.int8(-3)))
def mixed_numbers(whole, real, single, small):
    weak = single * real, single + whole, single**2, small + whole, small * real, small * single
    strong = single * np.float64(real), small + np.int64(whole), np.uint8(3) + small, small // 7, small % 7
    return weak, strong, True + whole, (whole > 0) + (real > 0), max(whole, real), min(single, real), single == real


@case(0.3, 0.9)
def maths(x):
    angles = math.sin(x), math.cos(x), math.tan(x), math.asin(x), math.atan2(x, -1), math.radians(x), math.degrees(x)
    powers = math.exp(x), math.log(x), math.log(x, 3), math.log1p(x), math.sqrt(x), math.pow(x, 3), math.erf(x)
    n = int(10 * x)
    whole = math.gcd(n, 12), math.isqrt(n), math.factorial(n), math.comb(n, 2), math.prod([n, 2])
    others = math.hypot(x, 2), math.dist((x, 1), (2, 3)), math.isclose(x, 0.3), math.fsum([x, 0.1]), math.modf(x)
    return angles, powers, whole, others, math.isnan(x), math.isinf(x), math.copysign(2, -x), math.pi, float("inf")


@case(0, 1, 5)
def an_int_becomes_a_float(n):
    total = 0
    for i in range(n):
        total += 0.5 if i else 1
    return total, type(total) is int, isinstance(total, float), total // 1


# Control flow.


@case(0, 3, 7, 12)
def loops(n):
    found = []
    for i in range(n):
        if i % 2:
            continue
        if i > 8:
            break
        for j in range(i, 0, -2):
            found.append((i, j))
    else:
        found.append((-1, -1))
    while n > 0:
        n -= 4
        if n == 3:
            break
    else:
        n = 100
    return found, n


@case((0, 2), (1, 0), (3, 4), (5, 5))
def conditions(a, b):
    chained = 0 < a <= b < 5, a == b != 0, not a, a in (1, 3), b not in [0, 2], a in {5}, a in range(1, 9, 2)
    if (total := a + b) > 5:
        a = None
    return a or b, a and b, chained, total, "big" if b > 3 else "small", a is None, a is not None and a > 0


@case(0, 1, 2, 5, 9)
def matching(action):
    match action:
        case 0 | 1:
            word = "few"
        case 2:
            word = "two"
        case n if n > 6:
            word = "many"
        case _:
            word = None
    match (action % 2, action > 1):
        case (0, True):
            return word, 1
        case (1, flag):
            return word, flag
    return word, -1


@case(0, 1, 2, 3, 4)
def catching(i):
    log = []
    try:
        log.append([4, 0, 2][i])
        log.append(8 // log[0])
        log.append({4: 1}[log[0]])
    except IndexError:
        log.append(-1)
    except (KeyError, ZeroDivisionError):
        log.append(-2)
    else:
        log.append(100)
    try:
        _fail_if_odd(i)
    except ValueError:
        log.append(-3)
    return log


def _fail_if_odd(i):
    try:
        assert i % 2 == 0
    except AssertionError as error:
        raise ValueError(f"{i} is odd") from error


@case(0, 1, 2, 3)
def finishing(i):
    log = []
    return _with_finally(i, log), log


def _with_finally(i, log):
    for step in range(2):
        try:
            try:
                if i == 0:
                    return len(log)
                if i == 1:
                    continue
                log.append(10 // (i - 2))
            finally:
                log.append(step)
        except ZeroDivisionError:
            break
    return -1


@case([1, 2, 3, 4], [5, 6, 7])
def unpacking(items):
    first, *middle, last = items
    (a, b), c = (first, last), middle[0]
    a, b = b, a
    items[0], items[1] = items[1], items[0]
    x = y = a + c
    return first, middle, last, a, b, x, y, [*items, 0], (*middle, *middle), _scaled(*(a, b), **{"by": 3})


def _scaled(a, b=2, *rest, by=1, **others):
    return (a + b + sum(rest)) * by + others.get("plus", 0)


@case(1, 4)
def calling(n):
    def add(x, step=2):
        return x + n * step

    triple = functools.partial(_scaled, by=3)
    apply = [lambda x: x + 1, abs, add]
    results = [function(-n) for function in apply]
    return results, add(1, step=5), _scaled(n, 1, 2, 3, by=2, plus=7), _fibonacci(n + 5), _cached(n), triple(n)


def _fibonacci(n):
    return n if n < 2 else _fibonacci(n - 1) + _fibonacci(n - 2)


@functools.cache
def _cached(n):
    return n * n


@case(0, 3)
def counting_in_an_inner_function(n):
    total = 0
    seen = []

    def visit(i):
        seen.append(i + total)

    for i in range(n):
        total += i
        visit(i)
    return seen


@case([3, -1, 4, 1, -5], [2])
def comprehensions(items):
    x = "kept"
    squares = [x * x for x in items if x > 0]
    pairs = [(i, j) for i in range(3) for j in range(i) if (i + j) % 2]
    grid = [[i * j for j in range(3)] for i in items]
    searches = any(v < 0 for v in items), all(v for v in items), next((v for v in items if v > 3), None)
    sums = sum(v * v for v in items), max(abs(v) for v in items), tuple(v + 1 for v in items), min(items, key=abs)
    return x, squares, pairs, grid, searches, sums, {v: v + 1 for v in items}, sorted({v % 3 for v in items})


@case(([3, 4, 1, 2], 6), ([9], 2))
def loops_that_change_what_their_generators_read(orders, amount):
    shop = SimpleNamespace(stock=amount, cash=amount)
    size = "kept"
    for filled in (size for size in orders if size <= shop.stock):
        shop.stock -= filled
    for paid in filter(lambda price: price <= shop.cash, orders):
        shop.cash -= paid
    for more in map(lambda order: order + shop.stock, orders):  # noqa: C417
        shop.stock = more
    with np.errstate(divide="ignore"):
        ratio = np.float64(amount) / 0
    kinds = []
    kinds.extend(order % 2 for order in orders if order % 2 not in kinds)
    return shop, size, ratio, kinds


@case([3, 1, 2], [5, 5, 0, 9])
def going_through_items(items):
    views = list(enumerate(items, 1)), list(zip(items, range(2), strict=False)), list(reversed(items))
    mapped = list(map(float, items)), list(filter(None, items)), functools.reduce(operator.mul, items, 1)
    tools = list(itertools.product(items, range(2))), list(itertools.combinations(items, 2))
    more = list(itertools.chain(items, [7])), list(itertools.accumulate(items)), list(itertools.pairwise(items))
    return views, mapped, tools, more, sorted(items, reverse=True), max(items, default=0), next(iter(items))


@case(1.0, 1 + 2e-7, 1.001, math.nan)
def numpys_assertions(x):
    failed = []
    checks = np.testing.assert_allclose, np.testing.assert_array_equal, np.testing.assert_almost_equal
    for check in (*checks, np.testing.assert_array_almost_equal):
        for desired in (1.0, np.array([1, x]), np.ones(3)):
            try:
                check(np.array([1.0, x]), desired)
            except AssertionError:
                failed.append(True)
            else:
                failed.append(False)
    return failed


@dataclasses.dataclass
class Crate:
    size: int
    scale: dataclasses.InitVar[int] = 2

    def __post_init__(self, scale):
        self.size *= scale


@case(([4, 1, 1], 0), ([0.5, 2.0], 1))
def idioms(items, seat):
    agent = ("player_0", "player_12")[seat]
    items[:] = reversed(items)
    shares = OrderedDict(a=1.0, b=3.0)
    shares.update((key, shares[key] / sum(shares.values())) for key in "ab")
    shares.move_to_end("a")
    logging.getLogger("shop").debug("%s", agent)
    spread = statistics.mean(items), statistics.median(items), statistics.stdev(items), statistics.pstdev(items)
    return int(agent.split("_")[1]), "a b".split(), max(*items), items, shares, spread, Crate(seat), Crate(1, 3)  # noqa: SIM905


# Containers.


@case([3, 1, 2], [5, 5, 0, 9, 4])
def lists(items):
    alias = items
    items.append(7)
    items.insert(1, 8)
    items += [0, 1]
    popped = items.pop(), items.pop(0)
    items.remove(7)
    items[1:2] = [6, 6]
    del items[-1]
    found = items.index(6), items.count(6), 8 in items, items[::-1], items[-2:], items[1::2], items * 2
    other = items.copy()
    other.sort(key=lambda v: -v)
    other.reverse()
    return alias is items, popped, found, other, other == items, other < items, [0.0] * len(items), bool(items)


@case(2, 5)
def rows_that_are_one_list(n):
    shared = [[0] * n] * 2
    apart = [[0] * n for _ in range(2)]
    shared[0][1] = apart[0][1] = 4
    return shared, apart


@case(((1, 2), 3), ((4, 4), 0))
def tuples(cell, n):
    return cell + (n,), cell * 2, cell[::-1], cell == (1, 2), cell < (n, n), cell.index(cell[1]), len(cell), cell[n % 2]  # noqa: RUF005


@case((deque([1, 2], maxlen=3), 5), (deque([1.5]), 2))
def deques(queue, n):
    for i in range(n):
        queue.append(i)
    queue.appendleft(9)
    queue.rotate(1)
    first = queue.popleft()
    queue.extend([4, 5])
    return first, list(queue), queue[-1], sum(queue), queue.maxlen, deque(range(n), maxlen=2)


@case(({(0, 0), (1, 2)}, (1, 2)), (set(), (3, 3)))
def sets(cells, cell):
    was_in = cell in cells
    cells.add(cell)
    cells.add((5, 5))
    cells.discard((0, 0))
    other = {(5, 5), (7, 7)}
    algebra = sorted(cells | other), sorted(cells & other), sorted(cells - other), cells <= other, cells == other
    return was_in, len(cells), algebra, sum(x for x, _ in cells), any(x > 4 for x, _ in cells), max(cells)


@case(({"stock": 3, "cash": 1.5}, 0), ({"stock": 0, "cash": 0.0, "debt": 2}, 1))
def dicts(state, i):
    state["stock"] += 1
    state.setdefault("orders", []).append(i)
    state.update(cash=state["cash"] * 2)
    key = ("stock", "cash")[i]
    found = state[key], state.get("debt"), state.pop("debt", -1), "debt" in state, list(state), len(state)
    return found, {**state, "more": 1}, dict(a=i, b=2), {f"item_{j}": j * i for j in range(3)}, state | {"cash": 0}  # noqa: C408


@case(3, 40)
def dicts_with_many_keys(n):
    visits = defaultdict(int)
    for i in range(3 * n):
        visits[i % n, i % 2] += i
    del visits[0, 0]
    counts = Counter(i % 3 for i in range(n))
    ordered = OrderedDict((i, float(i)) for i in range(n))
    lookups = visits[1, 1], (0, 0) in visits, ordered[2.0], ordered.get(np.int64(1)), counts[7], counts.most_common(1)
    return lookups, sum(visits.values()), max(visits, key=visits.get), list(visits.items())[-1]


@case([5, 1, 4, 1, 9, 2], [3])
def heaps_and_bisection(items):
    heap = []
    for i, item in enumerate(items):
        heapq.heappush(heap, (item, i))
    least = heapq.heappop(heap)
    levels = sorted(items)
    bisect.insort(levels, 3)
    return heap, least, levels, bisect.bisect(levels, 3), bisect.bisect_left(levels, 3), heapq.nlargest(2, items)


MAP = ("S.#", ".#G")
MOVES = {"up": (-1, 0), "down": (1, 0), "right": (0, 1)}


@case((0, 2), (1, 2), (1, 0))
def strings(row, column):
    letter = MAP[row][column]
    name = list(MOVES)[column]
    tests = letter == "#", letter in "SG", letter.islower(), name.startswith("r"), len(name), ord(letter)
    return tests, MOVES[name], name.upper(), f"{name}_{letter}", "to " + name, f"row {row}", MAP[row].index(letter)


# Classes.


class Colour(enum.Enum):
    RED = 1
    BLUE = 2

    def other(self):
        return Colour.RED if self is Colour.BLUE else Colour.BLUE


class Move(enum.IntEnum):
    LEFT = 0
    RIGHT = 1


@case(0, 1)
def enums(i):
    colour = Colour(i + 1)
    move = Move(i)
    table = {Colour.RED: 1.5, Colour.BLUE: 2.5}
    of_colour = colour, colour.other(), colour.value, colour.name, table[colour], colour == Colour.RED, Colour["RED"]
    return of_colour, move, move == 1, move + 1, move.name, [10, 20][move], len(Move), [each.value for each in Colour]


class Gear(int, enum.Enum):
    LOW = 0
    HIGH = 1


class Rate(float, enum.Enum):
    SLOW = 0.5
    FAST = 1.0


class Wall(enum.IntFlag):
    NORTH = 1
    EAST = 2


@case(0, 1)
def enums_that_are_numbers(i):
    rate = Rate.FAST if i else Rate.SLOW
    walls = (Wall.NORTH if i else Wall.EAST) | Wall.EAST
    of_walls = walls == 3 * i, i + 2 == walls, int(walls), Wall.NORTH in walls, bool(walls & Wall.NORTH)
    return i == Gear.HIGH, Gear(i) * 2, i == rate, rate * (i + 2), float(rate), of_walls


@case(({1: 0, 2: 0}, 2), ({1: 0}, 5))
def a_dict_that_shrinks_in_its_loop(stocks, gone):
    pairs = zip(list(stocks), range(5), strict=False)
    total = sum(a * b for a, b in pairs)
    grid = [[0] * 9, [0] * 9]
    for column in {gone, 8, 1}:
        grid[1][column] = 7
    try:
        for key in stocks:
            if key == gone:
                del stocks[key]
    except RuntimeError:
        return -1
    return total, grid


Point = namedtuple("Point", "x y")


class Order(NamedTuple):
    size: int
    price: float = 2.0

    def cost(self):
        return self.size * self.price


@case(1, 3)
def named_tuples(n):
    point = Point(n, y=2)
    x, y = point
    order = Order(n)
    return point, point.x + point[1], x, y, point == (1, 2), point._replace(x=0), order.cost(), {point: 1}[n, 2]


@dataclasses.dataclass
class Battery:
    capacity: float
    charge: float = 0.0
    log: list = dataclasses.field(default_factory=list)

    def __post_init__(self):
        self.half = self.capacity / 2

    @property
    def share(self):
        return self.charge / self.capacity

    @share.setter
    def share(self, share):
        self.charge = share * self.capacity
        self.log.append(share)


@case((Battery(4.0, 1.0), 0.5), (Battery(8.0), 1.0))
def data_classes(battery, share):
    battery.share = share
    fresh = Battery(capacity=share)
    twin = copy.deepcopy(battery)
    twin.log.append(0.0)
    changed = dataclasses.replace(battery, charge=1.0)
    return battery.share, fresh, fresh == Battery(0.5), twin, changed, copy.copy(battery).log is battery.log


@dataclasses.dataclass(frozen=True, order=True)
class Cell:
    row: int
    column: int


@case(0, 2)
def frozen_data_classes(n):
    walls = {Cell(0, 1), Cell(2, 2)}
    costs = {Cell(n, n): 1.5}
    return Cell(n, n) in walls, costs[Cell(n, n)], Cell(n, 0) < Cell(1, 1), min(Cell(1, 5), Cell(n, 0))


class Shape(ABC):
    sides = 0

    def __init__(self, size):
        self.__size = size

    @abstractmethod
    def area(self): ...

    def size(self):
        return self.__size

    @classmethod
    def unit(cls):
        return cls(1.0)

    @staticmethod
    def double(x):
        return 2 * x


class Square(Shape):
    sides = 4

    def area(self):
        return self.size() ** 2


class Circle(Shape):
    def __init__(self, size):
        super().__init__(size / 2)

    def area(self):
        return math.pi * self.size() ** 2


@case(([Square(2.0), Circle(3.0)], 1.5), ([Circle(1.0)], 4.0))
def inheritance(shapes, size):
    shapes.append(Square(size) if size > 2 else Circle.unit())
    facts = [(shape.area(), shape.sides, isinstance(shape, Square), type(shape).__name__) for shape in shapes]
    return facts, Shape.double(size), hasattr(shapes[0], "radius"), getattr(shapes[0], "sides", 9)


class Vector:
    __slots__ = ("x", "y")

    def __init__(self, x, y):
        self.x = x
        self.y = y

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def __rmul__(self, factor):
        return Vector(factor * self.x, factor * self.y)

    def __eq__(self, other):
        return self.x == other.x and self.y == other.y

    def __getitem__(self, i):
        return (self.x, self.y)[i]

    def __len__(self):
        return 2

    def __call__(self, t):
        return self.x * t


@case((Vector(1, 2), 2), (Vector(0.5, 1), 3))
def special_methods(vector, n):
    total = vector + n * vector
    total += vector
    x, y = total
    return total, x, y, total != vector, vector in [Vector(1, 2)], total(2), SimpleNamespace(n=n).n


class Node:
    def __init__(self, value, following=None):
        self.value = value
        self.following = following


@case(0, 4)
def linked_objects(n):
    head = None
    for i in range(n):
        head = Node(i, head)
    values = []
    while head is not None:
        values.append(head.value)
        head = head.following
    return values


@pytest.mark.parametrize("name", CASES)
def test_compiled_code_agrees_with_python(name):
    function, argument_sets = CASES[name]
    same_for_all(function, argument_sets)


def test_a_sum_rounds_as_this_python_does():
    """Python 3.12 began to make up for rounding, so that ten times 0.1 is 1 there, and a little less before."""
    lists = [
        [0.1] * 10,
        [1e16, 1.0, -1e16],
        [1e16, 1, True, 1, -1e16],
        [3, 1e16, 1.0, -1e16],
        [1e16, 1.0, 1.0, np.float64(1), 1.0, -1e16],
        [np.float64(0.1)] + [0.1] * 9,
        [1e308, 1e308, 1.0],
        [1, 2, True],
        [],
    ]

    def sums(lists):
        return [sum(items) for items in lists] + [sum([np.ones(2), np.ones(2)], 0.5)[0], len(sum(lists, []))]  # noqa: RUF017

    assert list(map(repr, same(sums, lists))) == list(map(repr, sums(lists)))
