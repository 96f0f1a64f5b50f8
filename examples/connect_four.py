"""Train connect four by self-play, then play against it in the terminal.

    python examples/connect_four.py [--steps 1200000] [--agent connect-four.zip] [--second]

The agent is trained only if its file doesn't exist yet. This needs the pettingzoo extra.
"""

import argparse
from pathlib import Path

import pettingzoo
from torch import nn

import rollick

GAME = "classic/connect_four-v3"


def train(steps, path):
    model = rollick.PPO(
        "MlpPolicy",
        GAME,
        n_envs=32,
        n_steps=128,
        batch_size=256,
        n_epochs=4,
        gamma=0.8,  # a win soon counts for much more than one later, which makes threats easier to learn
        gae_lambda=0.7,
        ent_coef=0.02,
        learning_rate=rollick.LinearSchedule(1e-3),
        normalize="obs",
        policy_kwargs={"net_arch": [256, 256], "activation_fn": nn.ReLU},
        pool_size=8,
        pool_every=100_000,
        pool_share=0.75,
        seed=0,
    )
    with model:
        model.learn(steps, progress_bar=True).save(path)
    print("Against a random player:", rollick.match(model, "random", GAME, n_games=200, seed=0), sep="\n")


def show(board):
    """`board` is `[rows, columns, 2]` as the person sees it: their own discs, and the agent's."""
    print()
    for row in board:
        print(" ".join("X" if mine else "O" if theirs else "." for mine, theirs in row))
    print("1 2 3 4 5 6 7")


def ask(mask):
    open_columns = [str(column + 1) for column, legal in enumerate(mask) if legal]
    while (answer := input("You are X. Column: ").strip()) not in open_columns:
        print("Choose one of", ", ".join(open_columns))
    return int(answer) - 1


def play(model, seat):
    env = pettingzoo.make("aec", GAME)
    env.reset()
    person = env.possible_agents[seat]
    for agent in env.agent_iter():
        obs, reward, terminated, truncated, _ = env.last()
        if agent == person:
            show(obs["observation"])
        if terminated or truncated:
            if agent == person:
                print("You win." if reward > 0 else "You lose." if reward < 0 else "A draw.")
            env.step(None)
        elif agent == person:
            env.step(ask(obs["action_mask"]))
        else:
            env.step(int(model.predict(obs, deterministic=True)[0]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_200_000)
    parser.add_argument("--agent", type=Path, default=Path("connect-four.zip"))
    parser.add_argument("--second", action="store_true", help="let the agent move first")
    arguments = parser.parse_args()
    if not arguments.agent.exists():
        train(arguments.steps, arguments.agent)
    try:
        play(rollick.load(arguments.agent), int(arguments.second))
    except (EOFError, KeyboardInterrupt):
        print("\nGoodbye.")
