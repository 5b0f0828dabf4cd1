"""Users' datasets, written as their own tools write them, are read or refused."""

import json
import re
import subprocess
import sys
import unicodedata
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from metamodel.data.arrays import logs_from_arrays
from metamodel.data.doubts import ReadingWarning
from metamodel.data.minari_io import export_minari
from metamodel.data.reading import read_logs
from metamodel.errors import MetamodelError

pytestmark = pytest.mark.filterwarnings("ignore::metamodel.data.doubts.ReadingWarning")

COLUMNS = ("obs", "action", "reward", "next_obs")
LIMIT = 10


def episodes(*lengths, seed=0, width=3):
    """One task, in which episodes shorter than the time limit were terminated."""
    random = np.random.default_rng(seed)
    states = [random.normal(size=(length + 1, width)) * np.logspace(-6, 6, width) for length in lengths]
    ends, rows = np.cumsum(lengths) - 1, np.arange(sum(lengths))
    return {
        "obs": np.concatenate([episode[:-1] for episode in states]),
        "action": random.uniform(-40, 40, (len(rows), 2)),
        "reward": random.normal(size=len(rows)),
        "next_obs": np.concatenate([episode[1:] for episode in states]),
        "terminated": np.isin(rows, ends[np.less(lengths, LIMIT)]),
        "truncated": np.isin(rows, ends[np.equal(lengths, LIMIT)]),
    }


def split(task):
    stops = np.flatnonzero(task["terminated"] | task["truncated"]) + 1
    return [{name: task[name][a:b] for name in task} for a, b in zip([0, *stops], stops, strict=False)]


def d4rl_keys(task):
    theirs = ("observations", "actions", "rewards", "next_observations", "terminals", "timeouts")
    return {key: task[name] for key, name in zip(theirs, (*COLUMNS, "terminated", "truncated"), strict=True)}


def write_npz(path, task):
    np.savez_compressed(f"{path}.npz", **d4rl_keys(task), infos=np.array([{}], dtype=object))


def write_hdf5(path, task):
    with h5py.File(f"{path}.hdf5", "w") as file:
        file.update(d4rl_keys(task) | {"infos/qpos": task["obs"], "metadata/algorithm": "SAC"})


def write_unicorn(path, task, terminals=None, arrange=lambda array: array):
    path.mkdir()
    done = task["terminated"] | task["truncated"] if terminals is None else terminals
    arrays = [task["obs"], task["action"], task["reward"][:, None], task["next_obs"], done[:, None].astype(float)]
    for stem, array in zip(("obs", "actions", "rewards", "next_obs", "terminals"), arrays, strict=True):
        np.save(path / stem, arrange(array))


def write_focal(path, task):
    path.mkdir()
    for index, episode in enumerate(split(task)):
        rows = np.array(list(zip(*(episode[name] for name in COLUMNS), strict=True)), dtype=object)
        np.save(path / f"trj_evalsample{index % 2}_step{5000 * (1 + index // 2)}.npy", rows)


def write_minari(path, task, action_space=None):
    minari = pytest.importorskip("minari")
    path.mkdir(parents=True)
    spaces = Box(-np.inf, np.inf, task["obs"].shape[1:], float), action_space or Box(-40, 40, (2,), float)
    storage = minari.dataset.minari_storage.MinariStorage.new(path / "data", *spaces)
    storage.update_episodes(
        minari.data_collector.EpisodeBuffer(
            observations=np.vstack([episode["obs"], episode["next_obs"][-1]]),
            actions=episode["action"],
            rewards=episode["reward"],
            terminations=episode["terminated"],
            truncations=episode["truncated"],
        )
        for episode in split(task)
    )


every_layout = pytest.mark.parametrize("write", [write_npz, write_hdf5, write_unicorn, write_focal, write_minari])


def assert_holds(logs, tasks):
    assert logs.offsets.diff().tolist() == [len(task["obs"]) for task in tasks]
    for name, column in logs.data._asdict().items():
        expected = np.concatenate([task[name] for task in tasks])
        np.testing.assert_array_equal(
            column.numpy(), expected.astype(bool if name not in COLUMNS else "f4"), name, strict=True
        )


def refusal(path, **options):
    with pytest.raises(MetamodelError) as caught:
        read_logs(path, **{"allow_pickle": True} | options)
    return str(caught.value)


@pytest.fixture
def folder(tmp_path):
    path = tmp_path / "mes données [v2]"
    path.mkdir()
    return path


@every_layout
def test_every_layout_reads_exactly_despite_stray_files(folder, write):
    tasks = {"tâche 2": episodes(10, 4, 10, 7), "tâche 10": episodes(9, seed=1), "tâche 11": episodes(3, 10, seed=2)}
    for name in reversed(tasks):
        write(folder / name, tasks[name])
    (folder / "goal_plots").mkdir()
    np.savez(folder / "normaliser.npz", mean=np.zeros(3))
    np.save(folder / "rewards.npy", np.zeros(3))
    for place in [folder, *folder.glob("*/")]:
        for stray in ("notes.txt", ".DS_Store", "._tâche 2.npz", "._trj_evalsample0_step5000.npy"):
            (place / stray).write_text("stray")
    (folder / ".backup").mkdir()
    write(folder / ".backup" / "old", episodes(10))

    logs, names = read_logs(folder, allow_pickle=write is write_focal)
    assert names == list(tasks)
    assert_holds(logs, tasks.values())


@pytest.mark.parametrize(
    "names",
    [
        ["goal_-1.5_0.2", "goal_-0.5_-2.0", "goal_-0.5_1.2", "goal_2.62_0", "goal_2.7_0", "goal_10.0_0"],
        ["1", "task-2", "Task-9", "task-10"],
        ["ez", "éa", unicodedata.normalize("NFD", "éb")],
    ],
)
def test_task_order_goes_by_value_and_not_by_listing(folder, names, monkeypatch):
    for name in names:
        write_npz(folder / name, episodes(10))
    assert read_logs(folder)[1] == names
    glob = Path.glob
    monkeypatch.setattr(Path, "glob", lambda path, pattern: list(glob(path, pattern))[::-1])
    assert read_logs(folder)[1] == names


@every_layout
def test_bad_tasks_are_refused_by_name(folder, write):
    with_nan = episodes(10)
    with_nan["reward"][3:] = np.nan
    cases = {
        "holds NaN at row 3": with_nan,
        "obs has 4 columns, but 3 in": episodes(10, width=4),
        "at least 8 transitions": episodes(7),
    }
    for index, (cause, task) in enumerate(cases.items()):
        (case := folder / str(index)).mkdir()
        write(case / "a", episodes(10))
        write(case / "b", task)
        assert re.match(f"{re.escape(str(case / 'b'))}.*{cause}", refusal(case))


@every_layout
@pytest.mark.parametrize("flaw", [np.nan, 65535])
def test_one_bad_reading_costs_two_steps_and_ends_no_task(folder, write, flaw):
    task = episodes(10, 10, 10)
    task["next_obs"][14, 1] = task["obs"][15, 1] = flaw
    write(folder / "a", task)
    with pytest.warns(ReadingWarning, match="[45], column 1"):
        logs = read_logs(folder, allow_pickle=True)[0]
    task["truncated"][13] = True
    assert_holds(logs, [{name: np.delete(column, [14, 15], axis=0) for name, column in task.items()}])


@every_layout
def test_a_single_task_is_read_from_its_own_path_or_the_folder_above(folder, write):
    write(folder / "only", episodes(10, 10))
    for path in (folder, next(folder.iterdir())):
        logs, names = read_logs(path, allow_pickle=True)
        assert_holds(logs, [episodes(10, 10)])
        assert names == ["only"]


def test_files_may_hold_exogenous_inputs(folder):
    task, weather = episodes(10), np.arange(20.0).reshape(10, 2)
    np.savez(folder / "a", **task, exogenous=weather)
    logs = read_logs(folder)[0]
    assert logs.exogenous == 2 and logs.data.obs[:, 3:].tolist() == weather.tolist()
    np.savez(folder / "b", **task)
    assert "b.npz: exogenous has 0 columns, but 2 in" in refusal(folder)


@every_layout
@pytest.mark.parametrize("kept", [0, 0.7])
def test_a_cut_file_is_refused_by_name(folder, write, kept):
    write(folder / "a", episodes(10))
    write(folder / "b", episodes(10))
    files = [path for path in [*folder.glob("b.*"), *folder.glob("b/**/*")] if path.is_file()]
    cut = max(files, key=lambda path: path.stat().st_size)
    cut.write_bytes(cut.read_bytes()[: int(kept * cut.stat().st_size)])
    assert f"cannot read {folder / 'b'}" in refusal(folder)


def test_paths_that_hold_no_one_dataset_are_refused(folder):
    assert "does not exist" in refusal(folder / "absent")
    assert "holds no tasks" in refusal(folder)
    write_npz(folder / "a", episodes(10))
    write_hdf5(folder / "a", episodes(10))
    assert "two files for one task" in refusal(folder)
    write_unicorn(folder / "b", episodes(10))
    write_focal(folder / "c", episodes(10))
    assert "mixes layouts: b and c" in refusal(folder)


def test_missing_and_mismatched_arrays_are_refused_by_name(folder):
    write_npz(folder / "a", episodes(10))
    np.savez(folder / "b.npz", observations=np.ones((10, 3)), rewards=np.ones(10), terminals=np.zeros(10))
    assert f"{folder / 'b.npz'}: missing action or actions" in refusal(folder)
    write_npz(folder / "b", episodes(10) | {"reward": np.ones(9)})
    assert re.search(r"b\.npz: .* rewards has 9", refusal(folder))

    write_unicorn(folder / "goal_1.0", episodes(10))
    write_unicorn(folder / "goal_2.0", episodes(10) | {"reward": np.ones(9)})
    assert f"{folder / 'goal_2.0' / 'rewards.npy'} has shape [9, 1]" in refusal(folder)
    (folder / "goal_2.0" / "rewards.npy").unlink()
    assert "goal_2.0: missing rewards.npy" in refusal(folder)
    (folder / "goal_0.5").mkdir()
    assert "goal_0.5: missing obs.npy" in refusal(folder)


def test_files_without_next_observations_end_each_episode_a_row_sooner(folder):
    task = episodes(10, 4, 10)
    for name in "ab":
        np.savez(folder / name, **{key: array for key, array in d4rl_keys(task).items() if "next" not in key})
    kept = ~(task["terminated"] | task["truncated"])
    expected = {name: (array if name in COLUMNS else np.roll(array, -1))[kept] for name, array in task.items()}
    expected["reward"][11] = np.float32(task["reward"][12]) + np.float32(task["reward"][13])
    assert_holds(read_logs(folder)[0], [expected, expected])


@pytest.mark.parametrize("released_columns", [(1, 0), (0, 3), (1, 2)])
def test_released_columns_are_dropped_only_where_present(folder, released_columns):
    task = episodes(10)
    wide = {name: np.pad(task[name], [(0, 0), released_columns]) for name in ("obs", "next_obs")}
    write_unicorn(folder / "ours", task)
    write_unicorn(folder / "released", task | wide)
    assert_holds(read_logs(folder, obs_size=3, released_columns=released_columns)[0], [task, task])
    message = refusal(folder, obs_size=5, released_columns=released_columns)
    assert "ours: obs has 3 columns, but the environment has 5" in message


def test_unicorn_arrays_may_lie_as_steps_by_episodes(folder):
    tasks = [episodes(10, 10, 10, seed=seed) for seed in range(2)]
    for index, task in enumerate(tasks):
        write_unicorn(folder / str(index), task, np.zeros(30), lambda array: array.reshape(3, 10, -1).swapaxes(0, 1))
    assert_holds(read_logs(folder)[0], tasks)


def test_unicorn_terminals_end_nothing_while_the_episode_goes_on(folder):
    task = episodes(10, 10)
    write_unicorn(folder / "never in the goal", task, np.zeros(20))
    write_unicorn(folder / "stays in the goal", task, np.arange(20) % 10 >= 6)
    assert_holds(read_logs(folder)[0], [task, task])


def test_unicorn_terminals_stand_when_no_time_limit_shows(folder):
    tasks = [episodes(5, 9), episodes(8, 3)]
    scattered = {name: array[::2] for name, array in episodes(5, 9, 7).items()}
    (folder / "rows").mkdir()
    for index, task in enumerate(tasks):
        write_unicorn(folder / str(index), task)
        write_unicorn(folder / "rows" / str(index), scattered)
    assert_holds(read_logs(folder)[0], tasks)
    assert read_logs(folder / "rows")[0].task(0).terminated.tolist() == scattered["terminated"].tolist()


def test_shuffled_rows_are_joined_into_their_episodes(folder):
    task = episodes(5, 10)
    write_npz(folder / "a", {name: array[np.r_[0:15:2, 13:0:-2]] for name, array in task.items()})
    assert_holds(read_logs(folder)[0], [task])


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("write", [write_npz, write_unicorn, write_focal])
def test_only_focal_files_are_unpickled_and_only_when_asked(folder, write):
    mark = folder.parent / "unpickled"
    for name in "ab":
        write(folder / name, episodes(10) | {"reward": np.array([LeavesAMark(mark)] * 10)})
    message = refusal(folder, allow_pickle=False)
    assert not mark.exists()
    assert ("--allow-pickle" in message) == (write is write_focal)
    refusal(folder, allow_pickle=True)
    assert mark.exists() == (write is write_focal)


def test_too_much_data_is_refused_from_its_headers(folder):
    for name in "ab":
        with h5py.File(folder / f"{name}.h5", "w") as file:
            for key, width in {"observations": 100, "actions": 8, "rewards": 1, "timeouts": 1}.items():
                file.create_dataset(key, (10**11, width), "f4", chunks=True)  # never written, so it takes no disk
    assert "too large: 168,000.0 GB as float32, and the limit is 8 GB" in refusal(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_reading_does_not_hold_the_data_twice(folder):
    obs = np.ones((25_000, 40), np.float32)
    for index in range(16):
        np.savez(folder / str(index), obs=obs, action=obs[:, :4], reward=obs[:, 0], next_obs=obs)
    script = """
import pathlib, re, sys
from metamodel.data.reading import read_logs
memory = lambda field: 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = memory("VmRSS")
logs, _ = read_logs(pathlib.Path(sys.argv[1]))
print((memory("VmHWM") - before) / sum(column.nbytes for column in logs.data))
"""
    assert float(subprocess.check_output([sys.executable, "-c", script, folder])) < 1.5


def test_an_export_round_trips_and_opens_in_minari(folder, tmp_path, monkeypatch):
    minari = pytest.importorskip("minari")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("MINARI_DATASETS_PATH", raising=False)
    tasks = [episodes(10, 1 + seed % 9, seed=seed) for seed in range(11)]
    export_minari(logs_from_arrays([episodes(10)] * 12), folder / "minari", "my.module:Arm", -1, 1)
    export_minari(logs_from_arrays(tasks), folder / "minari", "my.module:Arm", [-40, -50], [40, 50])
    logs, names = read_logs(folder / "minari")
    assert_holds(logs, tasks)
    assert not (tmp_path / ".minari").exists()

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(folder / "minari"))
    assert set(minari.list_local_datasets()) == set(names)
    dataset = minari.load_dataset("my_module_Arm-task2-v0")
    assert (dataset.total_episodes, dataset.total_steps) == (2, 13)
    assert dataset.action_space.high.tolist() == [40, 50]
    assert dataset[1].observations.shape == (4, 3)
    assert dataset[1].terminations.tolist() == [False, False, True]


def test_an_export_keeps_transitions_across_a_gap_in_the_log(folder):
    pytest.importorskip("minari")
    logs = logs_from_arrays([episodes(10, 10) | {"truncated": np.zeros(20)}] * 2)
    export_minari(logs, folder, "gaps", -40, 40)
    assert torch.equal(read_logs(folder)[0].data.next_obs, logs.data.next_obs)


def test_an_export_goes_to_a_relative_path_and_is_read_from_it(folder, monkeypatch):
    pytest.importorskip("minari")
    monkeypatch.chdir(folder)
    tasks = [episodes(10, seed=seed) for seed in range(2)]
    export_minari(logs_from_arrays(tasks), Path("data/minari"), "arm", -40, 40)
    assert_holds(read_logs(Path("data/minari"))[0], tasks)


def test_minari_datasets_may_lie_in_namespaces(folder):
    names = ["lab/arm/heavy-v0", "light-v0"]
    for name in names:
        write_minari(folder / name, episodes(10))
    assert read_logs(folder)[1] == names


def test_minari_datasets_need_stated_flat_spaces(folder):
    write_minari(folder / "a-v0", episodes(10) | {"action": np.zeros(10, int)}, Discrete(2))
    assert "actions must be a flat Box, not Discrete(2)" in refusal(folder)
    path = folder / "a-v0" / "data" / "metadata.json"
    path.write_text(
        json.dumps({key: value for key, value in json.loads(path.read_text()).items() if "space" not in key})
    )
    assert "missing observation_space" in refusal(folder)


def test_without_minari_the_message_says_how_to_install_it(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "minari", None)
    (folder / "a-v0" / "data").mkdir(parents=True)
    (folder / "a-v0" / "data" / "metadata.json").write_text("{}")
    assert "pip install 'minari" in refusal(folder)
    with pytest.raises(MetamodelError, match="pip install 'minari"):
        export_minari(logs_from_arrays([episodes(10)] * 2), folder, "arm", -1, 1)
