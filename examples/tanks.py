"""A fleet of electrically heated tanks, simulated. `python examples/tanks.py FOLDER` writes their logs.

A command from 0 to 1 reaches the heater some steps late. The heater's own warmth is not measured, the thermometer is
noisy, and the tank loses heat to a room whose temperature wanders.
"""

import sys
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

Controller = Callable[[float, float, float], float]  # (temperature, ambient, goal) -> command
LIMIT = 60.0  # degrees Celsius
GOALS = np.repeat([48.0, 59.0, 44.0, 55.0], 60)  # of a trial, which gives no notice of a change


class Unit(NamedTuple):
    power: float  # degrees above the room that full heat would reach, if losses were linear
    heater_lag: float  # steps
    tank_lag: float
    delay: int


IN_RANGE = Unit(95, 4, 26, 3), Unit(122, 5, 19, 2), Unit(108, 3.5, 22, 4)
OUT_OF_RANGE = Unit(165, 3, 12, 3), Unit(80, 8, 38, 4), Unit(115, 5, 20, 6)  # quick, slow, and late


def holding_heat(temperature: float, ambient: float) -> float:
    return (temperature - ambient) + 0.004 * (temperature - ambient) ** 2


def run(unit: Unit, controller: Controller, goals: np.ndarray = GOALS, seed: int = 0) -> dict[str, np.ndarray]:
    """From rest at 42 degrees. Each column has a row a step; `true` is the temperature after it, with no noise."""
    rng, steps = np.random.default_rng(seed), len(goals)
    draught = np.convolve(0.3 * rng.normal(size=steps), 0.97 ** np.arange(steps))[:steps]
    room = 12 + 6 * np.sin(np.arange(steps) / 30 + rng.uniform(0, 2 * np.pi)) + draught
    temperature, rows = 42.0, []
    heat = holding_heat(temperature, room[0])
    on_their_way = deque([heat / unit.power] * unit.delay)
    for ambient, goal in zip(room, goals, strict=True):
        reading = temperature + 0.15 * rng.normal()
        on_their_way.append(command := float(np.clip(controller(reading, ambient, goal), 0, 1)))
        heat += (unit.power * on_their_way.popleft() - heat) / unit.heater_lag
        temperature += (heat - holding_heat(temperature, ambient)) / unit.tank_lag
        rows.append((reading, ambient, command, temperature))
    return dict(zip(("temperature", "ambient", "heater", "true"), np.array(rows).T, strict=True))


def pi_controller(gain: float = 0.03, integral_time: float = 25.0) -> Controller:
    """With feed-forward for an average unit, and no wind-up."""
    integral = 0.0

    def control(temperature: float, ambient: float, goal: float) -> float:
        nonlocal integral
        command = holding_heat(goal, ambient) / 108 + gain * (goal - temperature) + integral
        if 0 < command < 1:
            integral += gain * (goal - temperature) / integral_time
        return command

    return control


def logged(unit: Unit, seed: int, steps: int = 300) -> dict[str, np.ndarray]:
    """Everyday use: a slack PI controller, set points that change, and an operator who keeps nudging the heater."""
    rng, slack, nudge = np.random.default_rng([seed, 1]), pi_controller(0.012, 40), 0.0

    def control(temperature: float, ambient: float, goal: float) -> float:
        nonlocal nudge
        nudge = rng.uniform(-0.25, 0.25) if rng.random() < 0.25 else nudge
        return slack(temperature, ambient, goal) + nudge

    return run(unit, control, np.repeat(rng.uniform(36, 60, steps // 50 + 1), 50)[:steps], seed)


def write_logs(folder: Path, units: int = 12, runs: int = 6) -> None:
    rng = np.random.default_rng(1)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(units):
        unit = Unit(rng.uniform(85, 130), rng.uniform(3, 6), rng.uniform(15, 30), int(rng.integers(2, 5)))
        lines = ["run,time,temperature,ambient,heater"]
        for index in range(runs):
            log = logged(unit, 10_000 + runs * number + index)
            rows = enumerate(zip(log["temperature"], log["ambient"], log["heater"], strict=True))
            lines += [f"{index},{time},{a:.3f},{b:.3f},{c:.4f}" for time, (a, b, c) in rows]
        (folder / f"tank{number}.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")


if __name__ == "__main__":
    write_logs(Path(sys.argv[1]))
