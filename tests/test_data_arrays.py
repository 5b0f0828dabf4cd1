"""Arrays from Python become checked transitions."""

import re

import numpy as np
import pytest
import torch

from metamodel.data import arrays
from metamodel.data.arrays import as_transitions, logs_from_arrays
from metamodel.errors import MetamodelError

pytestmark = pytest.mark.filterwarnings("ignore::metamodel.data.doubts.ReadingWarning")


def walk(rows=10, width=3):
    states = np.arange((rows + 1) * width, dtype=float).reshape(-1, width)
    return {"obs": states[:-1].copy(), "action": np.ones((rows, 2)), "reward": np.arange(rows), "next_obs": states[1:]}


def unrewarded():
    return {key: column for key, column in walk().items() if key != "reward"}


def flags(*set_rows, rows=10):
    return np.isin(np.arange(rows), set_rows)


def where(flag):
    return flag.nonzero()[:, 0].tolist()


def poked(shape, value):
    array = np.zeros(shape)
    array[4] = value
    return array


def read_only(array):
    array = array.astype(np.float32)
    array.flags.writeable = False
    return array


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "convert",
    [
        lambda array: array.astype(np.uint8),
        lambda array: array.astype(">f4"),
        lambda array: array.astype(np.float32)[::-1].copy()[::-1],
        lambda array: array.reshape(len(array), -1),
        lambda array: array.tolist(),
        lambda array: torch.tensor(array, dtype=torch.bfloat16),
        lambda array: list(torch.tensor(array, dtype=torch.float64, requires_grad=True)),
        read_only,
    ],
    ids=["integers", "big-endian", "reversed", "reward column", "lists", "bfloat16", "tensors with grad", "read-only"],
)
def test_any_numeric_input_gives_the_same_rows(convert):
    given = walk()
    rows = as_transitions("the context", **{name: convert(array) for name, array in given.items()})
    for name, array in given.items():
        torch.testing.assert_close(getattr(rows, name), torch.tensor(array, dtype=torch.float32))
    assert rows.terminated.dtype == rows.truncated.dtype == torch.bool
    assert (where(rows.terminated), where(rows.truncated)) == ([], [9])


def test_a_context_may_be_one_row():
    rows = as_transitions("the context", **walk(rows=1))
    assert rows.obs.shape == (1, 3) and rows.truncated.tolist() == [True]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"obs": poked((10, 3), [0, 0, np.nan])}, "obs holds NaN at row 4, column 2"),
        ({"reward": poked(10, -np.inf)}, "reward holds infinity at row 4"),
        ({"action": poked((10, 2), 1e300)}, "action holds 1e+300, too large for float32, at row 4"),
        ({"action": np.ones((9, 2))}, "obs has 10, action has 9"),
        ({"truncated": np.zeros(11)}, "truncated has 11"),
        ({"next_obs": np.ones((10, 4))}, "obs has 3 columns, but next_obs has 4"),
        ({"obs": np.ones((0, 3))}, "obs is empty"),
        ({"obs": np.ones((10, 8, 8))}, "obs must have shape [rows, columns], not [10, 8, 8]"),
        ({"reward": np.ones((10, 2))}, "reward must have shape [rows] or [rows, 1], not [10, 2]"),
        ({"reward": ["1"] * 10}, "reward must be an array of real numbers, not of text"),
        ({"reward": np.ones(10, complex)}, "not of complex128"),
        ({"action": None}, "action must be an array of real numbers"),
        ({"action": [[1, 2]] * 9 + [[1]]}, "action has rows of different widths"),
        ({"terminated": poked(10, 0.5)}, "terminated must hold only 0 and 1, but holds 0.5 at row 4"),
        ({"terminated": poked(10, np.nan)}, "holds NaN at row 4"),
    ],
)
def test_bad_arrays_are_refused_with_source_and_cause(change, cause):
    with pytest.raises(MetamodelError, match=f"^the context: .*{re.escape(cause)}"):
        as_transitions("the context", **walk() | change)


def test_without_time_limit_flags_a_jump_ends_an_episode():
    given = walk()
    given["obs"][[3, 7], 1] += 0.01
    rows = as_transitions("log", **given, terminated=flags(6))
    assert (where(rows.terminated), where(rows.truncated)) == ([6], [2, 9])


def test_given_flags_are_trusted_and_left_unchanged():
    given = walk()
    given["obs"] += 0.01  # a sensor read twice
    truncated = flags(2, 5)
    rows = as_transitions("log", **given, terminated=flags(5), truncated=truncated)
    assert (where(rows.terminated), where(rows.truncated)) == ([5], [2, 9])
    assert np.array_equal(truncated, flags(2, 5))


def test_exogenous_inputs_follow_the_observations_and_never_cross_an_episodes_end():
    task = walk() | {"exogenous": 100 + np.arange(10)}
    task["obs"][4] += 0.01
    logs = logs_from_arrays([task])
    assert logs.exogenous == 1 and where(logs.data.truncated) == [3, 9]
    assert logs.data.obs[:, 3].tolist() == [*range(100, 110)]
    assert logs.data.next_obs[:, 3].tolist() == [101, 102, 103, 103, 105, 106, 107, 108, 109, 109]


def test_tasks_may_differ_in_length_and_spelling():
    theirs = dict(zip(("observations", "actions", "rewards", "next_observations"), walk(12).values(), strict=True))
    logs = logs_from_arrays([walk(), theirs | {"terminals": flags(3, rows=12), "infos": object()}])
    assert logs.offsets.tolist() == [0, 10, 22]
    assert logs.task(1).reward.tolist() == list(range(12))
    assert logs.episodes[1].tolist() == [10, 4, 8]


def test_missing_next_obs_is_never_taken_from_the_next_episode():
    task = walk(14) | {"terminals": flags(3, rows=14), "timeouts": flags(8, rows=14)}
    del task["next_obs"]
    rows = logs_from_arrays([task, task]).task(1)
    assert rows.reward.tolist() == [0, 1, 2 + 3, 4, 5, 6, 7, 9, 10, 11, 12]  # the reward that ended it stays
    assert torch.equal(rows.next_obs, rows.obs + 3)
    assert (where(rows.terminated), where(rows.truncated)) == ([2], [6, 10])


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        ([], "holds no tasks"),
        ([walk(), walk() | {"exogenous": np.ones(10)}], "data[1]: exogenous has 1 columns, but 0 in data[0]"),
        (walk(), "a list with one dict of arrays a task"),
        ([walk(), walk(7)], "data[1]: a task needs at least 8 transitions, and this has 7"),
        ([walk(), walk(width=4)], "data[1]: obs has 4 columns, but 3 in data[0]"),
        ([walk(), walk() | {"action": np.ones(10)}], "data[1]: action has 1 columns, but 2 in data[0]"),
        ([walk(), walk() | {"rewards": np.ones(10)}], "data[1]: reward and rewards name the same array"),
        ([walk(), unrewarded()], "data[1]: missing reward or rewards, which data[0] has"),
        ([walk(), {"obs": 0, "action": 0, "reward": 0}], "data[1]: missing next_obs or next_observations"),
    ],
)
def test_bad_task_lists_are_refused(tasks, message):
    with pytest.raises(MetamodelError, match=re.escape(message)):
        logs_from_arrays(tasks)


def test_the_size_limit_holds_for_arrays(monkeypatch):
    monkeypatch.setattr(arrays, "MAX_NUMBERS", 200)
    assert logs_from_arrays([walk(), walk()]).task_count == 2
    with pytest.raises(MetamodelError, match="too large"):
        logs_from_arrays([walk(), walk(), walk()])
