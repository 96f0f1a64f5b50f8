"""A seeded writer of small Gymnasium environments, in the Python that compiles.

Their code makes no sense. It mixes kinds of numbers, containers, control flow, helper objects and draws, and it often
fails, with an index out of range or a division by zero, where a handler counts that.
"""

import random
import re
import textwrap

# Each sort of expression has its leaves, and then its compound forms. A word in angle brackets is another expression.
LEAVES = {
    "int": "action | self.count | self.level | n | 0 | 1 | 3 | -2 | len(self.items) | self.tank.fills | self.cell[0]",
    "float": "self.cash | self.single | x | 0.5 | -1.25 | 3.0 | RATE | self.tank.amount | self.books['cost']",
    "bool": "self.is_open | self.last is None | self.mode is Mode.BUSY | self.word == 'buy' | action == 1",
    "array": "self.vector | self.grid[1] | self.grid[:, 2] | PRICES | np.arange(3) | self.vector[::-1]",
    "list": "self.items | list(self.recent) | [n, 2] | []",
    "cell": "self.cell | (0, 1) | MOVES[action]",
}
FORMS = {
    "int": """
        (<int> + <int>) | (<int> - <int>) | (<int> * <int> % 23) | (<int> // <int>) | (<int> % 5) | abs(<int>)
        | int(<float>) | round(<float>) | math.floor(<float>) | max(<int>, <int>) | (<int> if <bool> else <int>)
        | int(<bool>) | (<int> & 6) | sum(<list>) | <list>[<int>] | len(<list>) | <cell>[<int> % 2]
        | self.grid[<cell>] | np.argmax(<array>) | np.count_nonzero(<array> > <float>) | TABLE[<int> % 2][<int> % 3]
        | self.visits.get(<cell>, 0) | bisect.bisect(LIMITS, <float>) | self.mode.value | (self.last or <int>)
        | self.np_random.integers(-3, 6) | self.np_random.poisson(2.5) | self.np_random.choice(3, p=[0.2, 0.5, 0.3])
        | self.python_random.randint(0, 4) | sum(1 for item in <list> if item > <int>) | triangle(<int> % 6)
    """,
    "float": """
        (<float> + <float>) | (<float> - <int>) | (<float> * <float>) | (<float> / <int>) | (<float> % 1.5)
        | (<float> // 0.75) | -<float> | <float> ** 2 | min(<float>, <int>) | max(<float>, <float>) | float(<int>)
        | math.sqrt(<float>) | math.sin(<float>) | round(<float>, 1) | np.clip(<float>, -1, 2) | np.float32(<float>)
        | (<float> if <bool> else <int>) | <array>[<int>] | <array>.sum() | np.max(<array>) | np.mean([<float>, <int>])
        | self.tank.fill(<float>) | self.tank.share | self.books[self.word] | blend(<float>, weight=<float>)
        | self.np_random.random() | self.np_random.normal(<float>, 0.5) | self.python_random.gauss(0, 1)
    """,
    "bool": """
        (<int> < <int>) | (<float> >= <float>) | (<int> == <float>) | (0 <= <int> < 3) | (not <bool>)
        | (<bool> and <bool>) | (<bool> or <bool>) | (<int> in <list>) | (<cell> in self.seen) | (<cell> == <cell>)
        | any(item < <int> for item in <list>) | (<array> > <float>).all() | bool(<list>) | (<list> == <list>)
    """,
    "array": """
        (<array> + <array>) | (<array> * <float>) | (<int> - <array>) | np.abs(<array>) | np.clip(<array>, -2, 3)
        | np.maximum(<array>, <float>) | np.where(<array> > 0, <array>, <float>) | np.roll(<array>, <int>)
        | np.array([<float>, <int>, <float>]) | np.cumsum(<array>) | np.sort(<array>) | <array>.astype(np.float32)
        | np.append(<array>[1:], <float>) | self.grid.sum(axis=0) | self.np_random.uniform(-1, 1, size=3)
    """,
    "list": """
        (<list> + [<int>]) | <list>[1:] | <list>[:<int>] | sorted(<list>) | list(reversed(<list>)) | list(<cell>)
        | [item + <int> for item in <list> if item % 2] | [a * b % 7 for a, b in zip(<list>, <list>)]
        | list(range(<int> % 4)) | [<int>] * 2
    """,
    "cell": "(<int> % 3, <int> % 3) | <cell>[::-1] | max(<cell>, <cell>) | divmod(abs(<int>) % 9, 3)",
}
STATEMENTS = """
    n = <int> % 17 | x = bounded(<float>) | n, self.count = <int> % 9, n | self.level = <int> % 13 - 6
    | self.count += <bool> | self.cash = bounded(self.cash + <float>) | self.single = np.float32(bounded(<float>))
    | self.is_open = <bool> | self.last = <int> % 7 if <bool> else None | self.cell = <cell> | reward += <float>
    | self.items.append(<int> % 11) | self.items = <list>[-5:] | self.items.pop() | self.items[<int>] = n
    | self.recent.append(<int> % 5) | self.recent.popleft() | self.seen.add(<cell>) | self.seen.discard(<cell>)
    | self.visits[<cell>] = <int> % 4 | del self.visits[<cell>] | self.books[self.word] += bounded(<float>)
    | self.word = 'buy' if <bool> else 'sell' | self.mode = Mode(<int> % 3) | self.tank = Tank(1 + abs(x))
    | self.vector = np.clip(<array>, -9, 9) | self.vector[<int>] = <int> % 5 | self.grid[<cell>] = <int> % 9
    | self.grid[<int> % 3] = np.clip(<array>, 0, 5) | self.grid.T[0] //= 2 | self.np_random.shuffle(self.items)
    | assert <bool> or <bool>
"""
HEADS = """
    if <bool>: | if <bool>: | for n in range(<int> % 4): | for n in <list>[:3]: | for n, x in enumerate(<array>):
    | for self.word in ('buy', 'sell'): | while (fuel := fuel - 1) > 0 and <bool>:
"""

MODULE = """
import bisect, enum, math, random
from collections import deque
from dataclasses import dataclass

import gymnasium
import numpy as np

RATE = 0.3
LIMITS = [-1.0, 0.0, 2.5]
PRICES = np.array([1.5, -0.5, 2.0])
TABLE = [[1, 0, 4], [2, -3, 5]]
MOVES = {{0: (0, 0), 1: (1, 2), 2: (2, 1)}}

class Mode(enum.Enum):
    IDLE = 0
    BUSY = 1

@dataclass
class Tank:
    capacity: float
    amount: float = 0
    fills: int = 0

    def fill(self, more):
        self.fills = (self.fills + 1) % 10
        self.amount = max(0, min(self.capacity, self.amount + more))
        return self.amount

    @property
    def share(self):
        return self.amount / self.capacity

def bounded(x):
    return x if abs(x) < 50 else 1

def blend(x, y=1.0, *, weight):
    return weight * x + (1 - weight) * y

def triangle(n):
    return n + triangle(n - 1) if n else 0

class Generated(gymnasium.Env):
    action_space = gymnasium.spaces.Discrete(3)
    observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (5,))

    def __init__(self):
        self.python_random = random.Random({seed})
        self.grid = np.zeros((3, 3), np.{dtype})
        self.vector = None
        self.seen = set()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = self.count = self.level = self.cash = self.failures = 0
        self.single = np.float32(0.1)
        self.is_open, self.last, self.mode, self.word, self.cell = True, None, Mode.IDLE, "buy", (1, 1)
        self.vector = np.ones(3)
        self.items, self.recent, self.visits = [2, 0, 1], deque([1], maxlen=3), {{}}
        self.books = {{"buy": 0, "sell": 0.0, "cost": 2}}
        self.tank = Tank(4)
        return self.observe(), {{}}

    def observe(self):
        return np.array([*self.vector, self.cash, self.failures], dtype=np.float32)

    def step(self, action):
        n, x, reward, fuel = 1, 0.25, 0, 5
{body}
        self.steps += 1
        return self.observe(), reward, self.count > 14, self.steps == 12, {{"level": self.level}}
"""
HANDLERS = """
except (IndexError, KeyError):
    self.failures += 1
except (ZeroDivisionError, ValueError, AssertionError, OverflowError):
    self.failures += 100
"""


def _options(text):
    return [option.strip() for option in re.split(r"\s\|\s", text)]


def _filled(rng, form, depth):
    def expression(match):
        options = FORMS if depth and rng.random() < 0.7 else LEAVES
        text = _filled(rng, rng.choice(_options(options[match[1]])), depth - 1)
        return text if re.fullmatch(r"[\w.]+", text) else f"({text})"

    return re.sub(r"<([a-z]+)>", expression, form)


def _block(rng, n_statements, depth, in_loop=False):
    lines = []
    for _ in range(n_statements):
        if depth and rng.random() < 0.35:
            head = _filled(rng, rng.choice(_options(HEADS)), 1)
            inner = _block(rng, 2, depth - 1, in_loop or not head.startswith("if"))
            lines += [head, textwrap.indent(inner, "    ")]
            if rng.random() < 0.4:
                lines += ["else:", textwrap.indent(_block(rng, 1, depth - 1, in_loop), "    ")]
        elif in_loop and rng.random() < 0.2:
            lines.append(_filled(rng, f"if <bool>: {rng.choice(['break', 'continue'])}", 1))
        else:
            lines.append(_filled(rng, rng.choice(_options(STATEMENTS)), 2))
    return "\n".join(lines)


def source(seed, n_parts=5):
    """The text of a module with a class `Generated`."""
    rng = random.Random(seed)
    parts = [f"try:\n{textwrap.indent(_block(rng, 2, 2), '    ')}{HANDLERS}" for _ in range(n_parts)]
    body = textwrap.indent("".join(parts), " " * 8)
    return MODULE.format(seed=seed, dtype=rng.choice(["int64", "int32"]), body=body)
