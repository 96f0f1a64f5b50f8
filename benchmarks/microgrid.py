"""An environment with pandas and helper objects. Its id, "microgrid:Microgrid-v0", has Gymnasium import this module."""

from collections import deque
from dataclasses import dataclass
from enum import Enum

import gymnasium
import numpy as np
import pandas as pd
from gymnasium import spaces

HOURS_A_DAY = 24
DAYS_AN_EPISODE = 7
HOURS_AHEAD = 4  # for which the prices are known
PEAK_CHARGE = 0.5  # for each kW by which the episode's greatest import rises


def hourly_data(days=365):
    """A made-up year of a small site's load, its solar power, and the price of a kWh."""
    generator = np.random.default_rng(0)
    hour = np.arange(days * HOURS_A_DAY) % HOURS_A_DAY
    daylight = np.sin(np.pi * (hour - 6) / 12).clip(0)
    evening = np.exp(-((hour - 19) ** 2) / 8)
    return pd.DataFrame(
        {
            "hour": hour,
            "load": 3 + 4 * evening + generator.gamma(2, 0.4, len(hour)),
            "solar": 8 * daylight * generator.uniform(0.2, 1, days).repeat(HOURS_A_DAY),
            "price": 0.12 + 0.3 * evening + generator.uniform(0, 0.05, len(hour)),
        }
    )


class Order(Enum):
    IDLE = 0
    CHARGE = 1
    DISCHARGE = 2
    GENERATE = 3


@dataclass
class Battery:
    capacity: float = 20.0
    power: float = 4.0
    efficiency: float = 0.95
    energy: float = 0.0

    @property
    def level(self):
        return self.energy / self.capacity

    def charge(self):
        """Returns the energy that it takes."""
        taken = min(self.power, (self.capacity - self.energy) / self.efficiency)
        self.energy += taken * self.efficiency
        return taken

    def discharge(self, wanted):
        """Returns the energy that it gives."""
        given = float(np.clip(wanted, 0, min(self.power, self.energy * self.efficiency)))
        self.energy -= given / self.efficiency
        return given


class Diesel:
    def __init__(self, power, fuel_price, start_cost):
        self.power = power
        self.fuel_price = fuel_price
        self.start_cost = start_cost
        self.is_running = False

    def run(self, is_wanted):
        """Returns the energy that it makes in an hour, and the cost."""
        starts = is_wanted and not self.is_running
        self.is_running = is_wanted
        if not is_wanted:
            return 0.0, 0.0
        return self.power, self.power * self.fuel_price + (self.start_cost if starts else 0)


class Meter:
    def __init__(self):
        self.peak = 0.0
        self.recent = deque([0.0], maxlen=HOURS_A_DAY)

    def bill(self, energy, price):
        """The cost of an hour's import. An export earns half the price."""
        self.recent.append(energy)
        rise = max(0.0, energy - self.peak)
        self.peak += rise
        return energy * (price if energy > 0 else price / 2) + PEAK_CHARGE * rise


class Microgrid(gymnasium.Env):
    """Each hour of a week, a site uses its battery or its generator, and buys the rest of its load from the grid."""

    def __init__(self):
        self.data = hourly_data()
        self.observation_space = spaces.Box(-np.inf, np.inf, (8 + HOURS_AHEAD,), np.float32)
        self.action_space = spaces.Discrete(len(Order))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        days = len(self.data) // HOURS_A_DAY
        self.now = HOURS_A_DAY * int(self.np_random.integers(days - DAYS_AN_EPISODE - 1))
        self.end = self.now + HOURS_A_DAY * DAYS_AN_EPISODE
        self.battery = Battery(energy=self.np_random.uniform(0, 10))
        self.diesel = Diesel(power=3.0, fuel_price=0.25, start_cost=0.4)
        self.meter = Meter()
        return self.observe(), {}

    def observe(self):
        row = self.data.iloc[self.now]
        prices = self.data["price"].iloc[self.now : self.now + HOURS_AHEAD].to_numpy()
        angle = 2 * np.pi * row["hour"] / HOURS_A_DAY
        site = [np.sin(angle), np.cos(angle), row["load"] / 10, row["solar"] / 10]
        devices = [self.battery.level, self.diesel.is_running, self.meter.peak / 10, np.mean(self.meter.recent) / 10]
        return np.concatenate([site, devices, prices]).astype(np.float32)

    def step(self, action):
        order = Order(int(action))
        load = self.data.loc[self.now, "load"] * self.np_random.normal(1, 0.05)
        lacking = load - self.data.loc[self.now, "solar"]
        generated, fuel_cost = self.diesel.run(order is Order.GENERATE)
        lacking -= generated
        if order is Order.CHARGE:
            lacking += self.battery.charge()
        elif order is Order.DISCHARGE:
            lacking -= self.battery.discharge(lacking)
        grid_cost = self.meter.bill(lacking, self.data.loc[self.now, "price"])
        self.now += 1
        info = {"grid_cost": grid_cost, "fuel_cost": fuel_cost}
        return self.observe(), -(grid_cost + fuel_cost), False, self.now == self.end, info


gymnasium.register("Microgrid-v0", Microgrid)
