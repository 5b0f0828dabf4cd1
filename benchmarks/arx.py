"""The control engineer's peer: an ARX model of one unit's rows, under MPC with a bias estimate and a soft limit."""

import numpy as np
from scipy.optimize import lsq_linear

OUTPUTS, COMMANDS, HORIZON = 4, 7, 25  # past values in the model, and steps in a plan
RIDGE, BIAS_RATE = 1e-3, 0.1
MOVE_WEIGHT, LIMIT_WEIGHT, MARGIN = 1.0, 30.0, 0.5


class Arx:
    """y' = w . (the last outputs, the last commands, the exogenous input, 1), for one of each."""

    def __init__(self, output: np.ndarray, command: np.ndarray, exogenous: np.ndarray) -> None:
        steps = np.arange(COMMANDS, len(output) - 1)
        x = np.array([self._inputs(output[: t + 1], command[: t + 1], exogenous[t]) for t in steps])
        self.weights = np.linalg.solve(x.T @ x + RIDGE * np.eye(x.shape[1]), x.T @ output[steps + 1])

    def rollout(
        self, outputs: np.ndarray, commands: np.ndarray, plan: np.ndarray, exogenous: np.ndarray, bias: float = 0.0
    ) -> np.ndarray:
        """The output after each step of `plan`. `outputs` end with the present one, and `commands` before it."""
        for command, outside in zip(plan, exogenous, strict=True):
            commands = np.append(commands, command)
            outputs = np.append(outputs, self._inputs(outputs, commands, outside) @ self.weights + bias)
        return outputs[-len(plan) :]

    def resting_command(self, output: float, exogenous: float) -> float:
        change = self._inputs(np.full(OUTPUTS, output), np.zeros(COMMANDS), exogenous) @ self.weights - output
        return float(np.clip(-change / self.weights[OUTPUTS : OUTPUTS + COMMANDS].sum(), 0, 1))

    @staticmethod
    def _inputs(outputs: np.ndarray, commands: np.ndarray, exogenous: float) -> np.ndarray:
        return np.concatenate([outputs[-OUTPUTS:], commands[-COMMANDS:], [exogenous, 1]])


class ArxController:
    """For commands from 0 to 1, and an upper limit."""

    def __init__(self, model: Arx, limit: float) -> None:
        self.model, self.limit, self.bias, self.expected = model, limit, 0.0, None
        self.outputs = self.commands = np.zeros(0)
        zeros = np.zeros(HORIZON)
        paths = [model.rollout(zeros, zeros, plan, zeros) for plan in (zeros, *np.eye(HORIZON))]
        self.response = (np.array(paths[1:]) - paths[0]).T

    def __call__(self, output: float, exogenous: float, goal: float) -> float:
        if self.expected is None:
            self.outputs = np.full(OUTPUTS, output)
            self.commands = np.full(COMMANDS, self.model.resting_command(output, exogenous))
        else:
            self.bias += BIAS_RATE * (output - self.expected)
        self.outputs = np.append(self.outputs[1:], output)
        identity, outside = np.eye(HORIZON), np.full(HORIZON, exogenous)
        free = self.model.rollout(self.outputs, self.commands, 0 * outside, outside, self.bias)

        # The unknowns are the plan, and for each step how far it stays under the limit.
        moves = MOVE_WEIGHT * (identity - np.eye(HORIZON, k=-1))
        matrix = np.block(
            [
                [self.response, 0 * identity],
                [moves, 0 * identity],
                [LIMIT_WEIGHT * self.response, LIMIT_WEIGHT * identity],
            ]
        )
        targets = (
            goal - free,
            MOVE_WEIGHT * self.commands[-1] * identity[0],
            LIMIT_WEIGHT * (self.limit - MARGIN - free),
        )
        command = lsq_linear(matrix, np.concatenate(targets), (0, np.repeat([1, np.inf], HORIZON)), "bvls").x[0]
        self.expected = free[0] + self.response[0, 0] * command
        self.commands = np.append(self.commands[1:], command)
        return float(command)
