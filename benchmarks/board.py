"""A cheap environment with a small image. Its id, "board:Board-v0", has Gymnasium import this module."""

import gymnasium
import numpy as np
from gymnasium import spaces

SIZE = 10
PLAYER, FOOD, TRAP, TRAIL = range(4)
_MOVES = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1))


class Board(gymnasium.Env):
    """A player walks to the food and avoids the trap, on a board that wraps around. Either ends the episode."""

    def __init__(self):
        self.observation_space = spaces.Box(0, 1, (SIZE, SIZE, 4), np.float32)
        self.action_space = spaces.Discrete(len(_MOVES))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.board = np.zeros(self.observation_space.shape, np.float32)
        cells = [divmod(int(cell), SIZE) for cell in self.np_random.choice(SIZE * SIZE, 3, replace=False)]
        for (row, column), plane in zip(cells, (PLAYER, FOOD, TRAP), strict=True):
            self.board[row, column, plane] = 1
        self.row, self.column = cells[0]
        return self.board.copy(), {}

    def step(self, action):
        self.board[self.row, self.column, PLAYER] = 0
        self.board[self.row, self.column, TRAIL] = 1
        down, right = _MOVES[action]
        self.row = (self.row + down) % SIZE
        self.column = (self.column + right) % SIZE
        cell = self.board[self.row, self.column]
        cell[PLAYER] = 1
        reward = float(cell[FOOD] - cell[TRAP])
        return self.board.copy(), reward, reward != 0, False, {}


gymnasium.register("Board-v0", Board, max_episode_steps=100)
