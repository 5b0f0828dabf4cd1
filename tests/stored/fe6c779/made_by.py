"""Wrote this folder under release 0.3.0, with an empty cache. Never run it here again."""

import json
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import pandas as pd
import torch

import metamodel
from metamodel.cli import main
from metamodel.collect.dataset import cache_root
from metamodel.envs import MotorFault
from metamodel.run.folder import Run

TRAIN = ["train", "--config", "small.toml", "--workers", "0", "--out"]
PLANT_LIMITS = {"temperature": (None, 60.0), "heater": (0.1, 0.8)}
POINT_LIMITS = {"x": (None, 0.5), "action[1]": (-0.25, 0.5)}


def tracking(obs, action, next_obs, goal):
    return -(next_obs - goal).square().sum(-1)


def homing(obs, action, next_obs):
    return -next_obs.square().sum(-1)


def stop_in(stage):
    save = Run.save

    def save_and_stop(run, name, tensors, facts):
        save(run, name, tensors, facts)
        if name == stage and next(saves) == 3:
            raise KeyboardInterrupt

    saves = iter(range(1, 100))
    with (
        patch.object(Run, "save", save_and_stop),
        patch("metamodel.train.rounds.SAVE_INTERVAL", 0),
        suppress(SystemExit),
    ):
        main([*TRAIN, f"stopped-in-{stage}"])


def tank(power, control, steps, seed):
    """A heater that acts a step late, in a room whose temperature swings."""
    rng, temperature, pending, rows = np.random.default_rng(seed), 45.0, 0.4, []
    for ambient in 15 + 5 * np.sin(np.arange(steps) / 9 + seed):
        heater = control(temperature, ambient, rng)
        rows.append((temperature, ambient, heater))
        temperature, pending = temperature + (power * pending + ambient - temperature) / 10, heater
    return pd.DataFrame(rows, columns=["temperature", "ambient", "heater"])


def at_random(temperature, ambient, rng):
    return rng.uniform()


def play_point(agent, steps, seed):
    env = MotorFault(gym.make("metamodel/point_goal-v0", task=(-0.3, 0.3)), {1: -1})
    obs, rng = env.reset(seed=seed)[0], np.random.default_rng(seed)
    for _ in range(steps):
        action = np.clip(agent.act(obs) + rng.normal(size=2), -1, 1)
        next_obs, reward, *_ = env.step(action)
        agent.observe(obs, action, reward, obs := next_obs)


def play_tank(agent, steps, seed):
    last = []

    def control(temperature, ambient, rng):
        if last:
            agent.observe(*last, None, [temperature])
        last[:] = [temperature], agent.act([temperature], goal=[50.0], exogenous=[ambient])
        return last[1][0]

    tank(90, control, steps + 1, seed)


def predicted(dynamics, **question):
    return {"question": question, "mean": dynamics.rollout(**question).mean.tolist()}


def stored(name, agent, play, question, reward=None, limits=None, **aim):
    """After an episode, a round of learning, another of each, and some steps more."""
    for seed in (0, 1):
        play(agent, 20, seed)
        agent.learn()
        agent.reset()
    agent.policy  # noqa: B018 - it learns one for its own reward
    play(agent, 7, 2)
    agent.save(path := f"agents/{name}.safetensors")
    agent = metamodel.load_agent(path, reward)
    agent.act(question["obs"], **aim)
    state = agent.dynamics.state(question["obs"], aim.get("exogenous"), question.get("past"))
    action = agent.policy(*(torch.as_tensor(x) for x in (state, aim.get("goal")) if x is not None))
    answers = predicted(agent.dynamics, **question) | {"policy": action.tolist()}
    return answers | {"planner": agent.planner, "rows": agent.experience.size, "limits": limits or {}, "aim": aim}


main([*TRAIN, "finished"])
main(["collect", "--config", "small.toml", "--workers", "0", "--out", "dataset"])
stop_in("policy")
stop_in("imagination")
plant = metamodel.train(
    "plant",
    data=[tank(power, at_random, 150, power) for power in (60, 68, 76, 84)],
    columns={"obs": ["temperature"], "action": ["heater"], "exogenous": ["ambient"]},
    preset="smoke",
    model={"history": 2, "updates": 300, "width": 16, "depth": 1, "encoder_width": 16},
    policy={"learner": {"width": 16}},
    adapt={"memory_rows": 300},
)

point, log = metamodel.load("finished"), tank(90, at_random, 41, 0)
now, then = log.iloc[:-1], log.iloc[1:]
context = {"obs": now.temperature, "action": now.heater, "next_obs": then.temperature, "exogenous": now.ambient}
context = {name: column.tolist() for name, column in context.items()}
of_point = {"obs": [0.2, -0.3], "actions": [[0.5, -0.5]] * 3}
of_tank = {"obs": [47.0], "actions": [[0.9], [0.1], [0.5]], "exogenous": [[12.0], [14.0], [16.0]]}
of_tank["past"] = {"obs": [[46.0], [45.0]], "action": [[0.6], [0.2]], "exogenous": [[10.0], [11.0]]}

Path("agents").mkdir()
homer = point.agent(planner="guided", reward=homing, limits=POINT_LIMITS)
controller = plant.agent(plant.condition(**context), reward=tracking, limits=PLANT_LIMITS)
answers = {
    "plant": predicted(plant.condition(), **of_tank),
    "plant in context": predicted(plant.condition(**context), **of_tank) | {"context": context},
    "agents": {
        "learned-reward": stored("learned-reward", point.agent(), play_point, of_point),
        "homing": stored("homing", homer, play_point, of_point, homing, POINT_LIMITS),
        "tracking": stored(
            "tracking", controller, play_tank, of_tank, tracking, PLANT_LIMITS, goal=[50.0], exogenous=[15.0]
        ),
    },
}
Path("answers.json").write_text(json.dumps(answers) + "\n")
for path in [*Path().glob("*/.lock"), *Path().glob("*/report.html")]:
    path.unlink()
for path in Path().glob("*/log.txt"):
    path.write_text(path.read_text().replace(str(cache_root()), "cache"))
