"""Tables as people save them give the same logs, or a message that names the file, the row and the column."""

import gzip
import re
import tomllib
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
import torch

from metamodel import MetamodelError
from metamodel.config import ColumnSettings
from metamodel.data import table_logs
from metamodel.data.doubts import noting_doubts
from metamodel.data.tables import Table
from metamodel.run.sources import read_own

COLUMNS = ColumnSettings(("yaw_rate", "current_*"), ("wheel",), task="terrain", episode="run", time="time")
STEPS = 12


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def frame():
    """Two tasks of two episodes."""
    rows, names = np.arange(4 * STEPS), ["yaw_rate", "current_2", "current_10", "wheel"]
    labels = {"terrain": np.repeat(["ice", "snow"], 2 * STEPS), "run": rows // STEPS % 2, "time": rows % STEPS / 4}
    numbers = np.random.default_rng(0).normal(size=(4, len(rows))).round(3)
    return pd.DataFrame(labels | dict(zip(names, numbers, strict=True)))


def saved(text, name="logs.csv"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes((text if isinstance(text, str) else csv(text)).encode())
    return Path(name)


def csv(frame, **options):
    return frame.to_csv(index=False, **{"lineterminator": "\n"} | options)


def read(data, columns=COLUMNS, **changes):
    return read_own(data, replace(columns, **changes), allow_pickle=False)


def assert_holds(own, frame):
    values = torch.tensor(frame[["yaw_rate", "current_2", "current_10", "wheel"]].to_numpy()).float().view(4, STEPS, 4)
    rows = own.logs.data
    assert torch.equal(torch.cat([rows.obs, rows.action], dim=1), values[:, :-1].flatten(0, 1))
    assert torch.equal(rows.next_obs, values[:, 1:, :3].flatten(0, 1))
    assert own.logs.episodes[1].tolist() == [STEPS - 1] * 4 and own.logs.task_count == 2


def with_cell(frame, row, column, value):
    frame = frame.astype(object)
    frame.loc[row, column] = value
    return frame


def as_parquet(frame):
    duckdb.connect().from_df(frame).write_parquet("logs.parquet")
    return Path("logs.parquet")


def compressed(frame):
    Path("logs.csv.gz").write_bytes(gzip.compress(csv(frame).encode()))
    return Path("logs.csv.gz")


def a_file_a_run(frame):
    return {saved(part, f"logs/run {run}.csv").parent for run, part in frame.groupby("run")}.pop()


FORMS = {
    "a data frame": lambda frame: frame,
    "parquet": as_parquet,
    "gzip": compressed,
    "tabs": lambda frame: saved(csv(frame, sep="\t"), "logs.TSV"),
    "a spreadsheet's export": lambda frame: saved(
        "\ufeff" + csv(frame, sep=";", lineterminator=";\r\n") + ";;;;;;;\r\n"
    ),
    "spaces and blank lines": lambda frame: saved(csv(frame).replace(",", ", ").replace("\n", "\n  \r\n", 3)),
    "other spellings": lambda frame: saved(frame.rename(columns=lambda name: name.replace("_", " ").title() + " ")),
    "columns in reverse": lambda frame: saved(frame[frame.columns[::-1]]),
    "a name like a pattern": lambda frame: saved(frame, "it's [1]/a*.csv"),
    "interleaved rows": lambda frame: saved(frame.sort_values("time", kind="stable")),
    "dates": lambda frame: saved(frame.assign(time=pd.to_datetime(frame.time + 1.7e9, unit="s"))),
    "no action in a last row": lambda frame: saved(with_cell(frame, STEPS - 1, "wheel", None)),
    "a whole number with a point": lambda frame: saved(with_cell(frame, 3, "run", "0.0")),
    "tasks spread over files": a_file_a_run,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_logs(frame, form):
    with noting_doubts() as doubts:
        own = read(FORMS[form](frame))
    assert_holds(own, frame)
    assert own.names == ["ice", "snow"] and not own.logs.has_rewards and doubts == []


def test_without_a_task_column_each_table_is_a_task(frame):
    parts = {name: part.drop(columns="terrain") for name, part in frame.groupby("terrain")}
    for name, part in parts.items():
        saved(part, f"logs/{name}.csv")
    assert_holds(own := read(Path("logs"), task=""), frame)
    assert own.names == ["ice", "snow"] and own.columns.obs == ("yaw_rate", "current_2", "current_10")
    assert_holds(read(list(parts.values()), task=""), frame)


def test_exogenous_columns_come_last_and_one_task_will_do(frame):
    own = read(frame[:STEPS], obs=("current_*",), exogenous=("yaw*",))
    assert own.logs.exogenous == 1 and own.columns.exogenous == ("yaw_rate",) and own.names == ["ice"]
    assert own.logs.data.obs[:, 2].tolist() == pytest.approx(frame.yaw_rate[: STEPS - 1].tolist())
    assert own.logs.data.next_obs[:-1, 2].tolist() == pytest.approx(frame.yaw_rate[1 : STEPS - 1].tolist())


def test_a_gap_or_a_reset_in_time_ends_an_episode(frame):
    assert_holds(read(frame, episode=""), frame)
    assert_holds(read(frame.assign(time=frame.time + 10 * frame.run), episode=""), frame)
    with noting_doubts() as doubts:
        logs = read(saved(frame.drop(5))).logs
    assert logs.episodes[1].tolist()[:3] == [4, 5, 11] and doubts == [
        "logs.csv: row 7: a gap in time cuts an episode in two"
    ]


@pytest.mark.filterwarnings("ignore::metamodel.data.doubts.ReadingWarning")
def test_rewards_belong_to_their_rows_action_and_a_termination_to_the_last_step(frame):
    frame = frame.assign(**{"pay [0]": np.arange(len(frame)), "fell": frame.index == STEPS - 1})
    rows = read(saved(frame), reward="pay [0]", terminated="fell", episode="").logs.data
    assert rows.reward[:STEPS].tolist() == [*range(STEPS - 1), STEPS]
    assert rows.terminated.nonzero().tolist() == [[STEPS - 2]]


def with_summary(frame, how):
    numbers = frame.iloc[:, 3:]
    return pd.concat([frame, frame[-1:].assign(time=frame.time.max() + 0.25, **numbers.agg(how).round(3))])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f: with_cell(f, 4, "current_2", "n/a"), "logs.csv: row 6, column 'current_2' holds 'n/a'"),
        (lambda f: with_cell(f, 4, "wheel", None), "logs.csv: row 6, column 'wheel' is empty"),
        (lambda f: with_cell(f, 4, "wheel", 1e39), "row 6, column 'wheel' holds '1e+39'"),
        (lambda f: with_cell(f, 4, "run", None), "row 6, column 'run' is empty"),
        (lambda f: with_cell(f, 4, "terrain", "ic"), "row 6 starts the task 'ic', which has only that row"),
        (lambda f: with_cell(f, slice(STEPS - 1), "terrain", "Ice"), "the task 'ice', which looks like 'Ice'"),
        (lambda f: csv(f, sep=";", decimal=","), "row 2, column 'yaw_rate' holds '0,126'"),
        (lambda f: csv(f).replace("0.126", "0,126"), "row 2 has more cells than"),
        (lambda f: csv(pd.concat([f] * 500)) + "ice,0,9,1,2,3,4,5\n", "row 24002 has more cells than"),
        (lambda f: with_summary(f, "sum"), "row 50 holds the totals"),
        (lambda f: with_summary(f, "mean"), "row 50 holds the averages"),
        (lambda f: pd.concat([with_summary(f[:STEPS], "sum"), f[STEPS:]]), "row 14 holds the totals"),
        (lambda f: "Our report\n" + csv(f), "which must hold the column names, has 'Our report'"),
        (lambda f: f.rename(columns={"current_2": "Yaw Rate", "yaw_rate": "YawRate"}), "4 and 5 are both called"),
        (lambda f: f[::-1], "'time' does not rise"),
        (lambda f: f[:0], "has no rows of data"),
        (lambda f: "", "logs.csv is empty"),
    ],
)
def test_a_bad_table_is_explained(frame, change, cause):
    with pytest.raises(MetamodelError, match=re.escape(cause)):
        read(saved(change(frame)))


def test_a_column_has_one_role(frame):
    with pytest.raises(MetamodelError, match=r"'wheel' is in columns\.obs and in columns\.action"):
        read(frame, obs=("*e*l",))


def test_without_columns_a_section_is_suggested_that_can_be_used(frame):
    path = saved(frame.rename(columns={"terrain": "Task", "wheel": "action 1"}))
    with pytest.raises(MetamodelError, match="'yaw_rate', 'current_2'") as error:
        read(path, ColumnSettings())
    assert_holds(read(path, ColumnSettings(**tomllib.loads(str(error.value).split("\n\n")[1])["columns"])), frame)


def test_too_large_a_table_is_refused_before_it_is_read(frame, monkeypatch):
    monkeypatch.setattr("metamodel.data.arrays.MAX_NUMBERS", 100)
    monkeypatch.setattr(table_logs, "MAX_NUMBERS", 100)
    monkeypatch.setattr(Table, "read", lambda *_: pytest.fail("it was read"))
    with pytest.raises(MetamodelError, match="too large"):
        read(saved(frame))


def test_no_extension_is_ever_fetched_or_loaded(frame):
    query = "select value from duckdb_settings() where name like 'auto%_known_extensions'"
    assert Table.open(saved(frame)).cells.query("cells", query).fetchall() == [("false",)] * 2
