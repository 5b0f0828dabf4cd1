"""Put rows in the order of time, which shows in each one's starting where another ends."""

import numpy as np

from .doubts import doubt


def jumps(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """[rows] whether the log goes on from another state than this row reached, or not at all."""
    reached, following = next_obs[:-1], obs[1:]
    return np.append(((reached != following) & ~(np.isnan(reached) & np.isnan(following))).any(axis=1), True)


def in_time_order(source: str, columns: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """MACAW's buffers store each episode from its last step to its first, and a replay buffer may be shuffled."""
    obs, next_obs = columns["obs"], columns["next_obs"]
    forward, backward = (~jumps(obs, next_obs)).sum(), ~jumps(obs[::-1], next_obs[::-1])[-2::-1]
    if backward.sum() > max(2 * forward, len(obs) / 2):
        doubt(source, "each episode is stored backwards, and has been turned round")
        episodes = np.split(np.arange(len(obs)), np.flatnonzero(~backward) + 1)
        order = np.concatenate([rows[::-1] for rows in episodes])
    elif forward < len(obs) / 4:
        order = chained_order(obs, next_obs)
        if jumps(obs[order], next_obs[order]).mean() >= 0.5:
            return columns
        doubt(source, "the rows are out of order, and have been joined into episodes")
    else:
        return columns
    columns = {name: column[order] for name, column in columns.items()}
    if "truncated" in columns:  # a sample of a buffer has gaps that no flag marks
        columns["truncated"] |= jumps(columns["obs"], columns["next_obs"])
    return columns


def chained_order(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """The rows, so that each is followed by the one that starts where it ends, if there is one."""
    if jumps(obs, next_obs).mean() < 0.5:
        return np.arange(len(obs))
    starting_at = {reading.tobytes(): row for row, reading in enumerate(obs)}
    following = [starting_at.get(reading.tobytes()) for reading in next_obs]
    followers = set(following)
    order: dict[int, None] = {}
    for first in sorted(range(len(obs)), key=followers.__contains__):
        row: int | None = first
        while row is not None and row not in order:
            order[row] = None
            row = following[row]
    return np.array(list(order))
