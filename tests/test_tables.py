"""Tables as people save them give the same logs, or a message that names the file, the row and the column."""

import gzip
import re
import time
import tomllib
from dataclasses import replace
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
import torch

from metamodel import MetamodelError
from metamodel.config import ColumnSettings, Config
from metamodel.data import cells
from metamodel.data.doubts import noting_doubts
from metamodel.run.sources import read_new, read_own, run_config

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


def saved(text, name="logs.csv", encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes((text if isinstance(text, str) else csv(text)).encode(encoding))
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


def partitioned(frame):
    duckdb.connect().from_df(frame).write_parquet("logs", partition_by=["terrain", "run"])
    return Path("logs")


def linked(frame):
    Path("logs").mkdir()
    Path("logs/all.csv.gz").symlink_to(compressed(frame).rename("9f86").resolve())
    Path("logs/again").symlink_to(".")
    return Path("logs")


def dated(spelling):
    """Across midnight, from the 1st of February to the 2nd."""
    start = pd.Timestamp("2024-02-01 23:59:58")
    return lambda f: saved(f.assign(time=(start + pd.to_timedelta(f.time, unit="s")).dt.strftime(spelling)))


def below_header(frame, line):
    return csv(frame).replace("\n", f"\n{line}\n", 1)


FORMS = {
    "decimal commas": lambda frame: saved(csv(frame, sep=";", decimal=",")),
    "quoted decimal commas": lambda frame: saved(csv(frame, decimal=",")),
    "a title and comments": lambda frame: saved('"Wheel" test; day 2\n# time, in s\nrate,4\n\n' + csv(frame)),
    "sep=": lambda frame: saved("sep=|\r\n" + csv(frame, sep="|")),
    "units": lambda frame: saved(below_header(frame, ",,s,1/s,A,A,1")),
    "a comment among the rows": lambda frame: saved(below_header(frame, "# warm, at last")),
    "NumPy's spaces": lambda frame: saved("# " + csv(frame, sep=" "), "logs.txt"),
    "UTF-16": lambda frame: saved(csv(frame, sep="\t"), encoding="utf-16"),
    "Windows-1252": lambda frame: saved(frame.assign(**{"°C": "tiède"}), encoding="cp1252"),
    "old line ends": lambda frame: saved(csv(frame, lineterminator="\r").rstrip()),
    "a note of two lines": lambda frame: saved(frame.assign(note='a bump,\n5" high')),
    "days first": dated("%d.%m.%Y %H:%M:%S.%f"),
    "months first": dated("%m/%d/%Y %I:%M:%S.%f %p"),
    "a clock": lambda frame: saved(frame.assign(time=frame.time.map("10:00:{:05.2f}".format))),
    "a frame of dates": lambda frame: frame.assign(time=pd.to_datetime(frame.time, unit="s", utc=True)),
    "a frame of categories and objects": lambda frame: frame.astype({"terrain": "category", "wheel": object}),
    "partitioned parquet": partitioned,
    "links": linked,
    "a link as the run's data": lambda frame: Path(run_config({"data": str(linked(frame) / "all.csv.gz")}).data),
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
    "a label with another kind of space": lambda frame: saved(with_cell(frame, 3, "terrain", "\u200bice\xa0")),
    "CR CR LF": lambda frame: saved(csv(frame, lineterminator="\r\r\n")),
    "a month's name": dated("%b %d, %Y %H:%M:%S,%f"),
    "a zone": dated("%Y-%m-%dT%H:%M:%S.%f+02:00"),
    "seconds since midnight": lambda frame: saved(below_header(frame.assign(time=frame.time + 45356), ",,s,,,,")),
    "a frame with periods and bins": lambda f: f.assign(day=pd.Period("2024"), bin=pd.cut(f.wheel, 3)),
    "a whole number with a point": lambda frame: saved(with_cell(frame, 3, "run", "0.0")),
    "tasks spread over files": a_file_a_run,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_logs(frame, form):
    with noting_doubts() as doubts:
        own = read(FORMS[form](frame))
    assert_holds(own, frame)
    assert own.names == ["ice", "snow"] and not own.logs.has_rewards and doubts == []
    assert own.time_step == 0.25


@pytest.mark.parametrize(("separator", "name"), [(",", "logs.csv"), ("   ", "logs/all.dat"), ("\t  ", "logs.txt")])
@pytest.mark.parametrize("above", ["", "# rig 4\n", "t r time a b c w\n", "0 1 2 3 4 5 6\n"])
def test_columns_are_named_by_number_with_a_header_or_none(frame, separator, name, above):
    text = above.replace(" ", " " if "#" in above else separator) + csv(frame, header=False).replace(",", separator)
    task, episode, time, *obs, action = (str(place + (not above.startswith("0"))) for place in range(7))
    columns = ColumnSettings(tuple(obs), (action,), task=task, episode=episode, time=time)
    assert_holds(read(Path(saved(text, name).parts[0]), columns), frame)


def test_a_short_last_cell_without_a_line_end_is_kept(frame):
    frame = with_cell(frame[[*frame.columns.drop("yaw_rate"), "yaw_rate"]], 47, "yaw_rate", 2)
    with noting_doubts():
        assert read(saved(csv(frame).rstrip())).logs.data.next_obs[-1, 0] == 2


def test_any_row_may_show_the_decimal_mark(frame):
    long = pd.concat([frame.assign(run=frame.run + 2 * copy) for copy in range(100)], ignore_index=True)
    logs = read(saved(csv(with_cell(whole(long, 920, "1,070"), 4700, "wheel", "0,5"), sep=";"))).logs
    assert logs.data.action[1].item() == pytest.approx(1.07)


def test_a_label_is_the_same_with_any_space_and_may_be_a_word_for_totals(frame):
    labels = ["black ice", "black\xa0ice"] * STEPS + ["mean"] * 2 * STEPS
    own = read(saved(frame.assign(terrain=labels)[:-2]))
    assert own.names == ["black ice", "mean"] and own.logs.episodes[1].tolist() == [11, 11, 11, 9]


def test_files_in_other_units_are_refused(frame):
    saved(below_header(frame[:24], ",,s,1/s,[A],A,1"), "logs/a.csv")
    saved(below_header(frame[24:], ",,s,,A,A,1"), "logs/b.csv")
    assert_holds(read(Path("logs")), frame)
    saved(below_header(frame[24:], ",,s,1/s,mA,A,1"), "logs/b.csv")
    with pytest.raises(MetamodelError, match=r"b\.csv: 'current_2' is in mA, but in A in logs.a\.csv"):
        read(Path("logs"))


def test_no_folder_of_logs_is_skipped(frame):
    saved(frame[:24], "logs/a/ice.csv"), saved("name\nice\n", "logs/meta/tasks.csv")
    saved(frame[24:].add_prefix("my "), "logs/b/snow.csv")
    with pytest.raises(MetamodelError, match=r"snow\.csv has no column 'yaw_rate'"):
        read(Path("logs"))
    saved(frame[24:], "logs/b/snow.csv")
    assert_holds(read(Path("logs")), frame)
    saved(frame, "logs/more.csv")
    with pytest.raises(MetamodelError, match="holds logs both itself and in folders"):
        read(Path("logs"))


def test_each_folder_is_a_task_and_one_of_other_tables_is_passed_over(frame):
    for (terrain, run), part in frame.groupby(["terrain", "run"]):
        saved(part.drop(columns=["terrain", "run"]), f"logs/{terrain}/{run}.csv")
    saved("name,mass\nice,3\n", "logs/about.csv")
    with noting_doubts() as doubts:
        assert_holds(own := read(Path("logs"), task="", episode=""), frame)
    assert own.names == ["ice", "snow"] and "about.csv: it has none" in doubts[0]


@pytest.mark.parametrize("store", [as_parquet, lambda frame: frame])
def test_a_column_of_lists_is_as_many_columns(frame, store):
    lists = frame.assign(**{"observation.state": frame.iloc[:, 3:6].to_numpy().tolist()})
    assert_holds(own := read(store(lists), obs=("observation.state",)), frame)
    assert_holds(read(store(lists), own.columns), frame)
    lists["observation.state"][7].pop()
    with pytest.raises(MetamodelError, match=r"row 7, column 'observation\.state' holds 2 values"):
        read(store(lists), obs=("observation.state",))


@pytest.mark.parametrize("store", [saved, lambda frame: frame])
def test_names_that_differ_only_in_case_are_two_columns(frame, store):
    frame = frame.rename(columns={"yaw_rate": "v", "current_2": "V"})
    assert read(store(frame), obs=("V",)).logs.data.obs[0].item() == pytest.approx(frame.V[0])
    with pytest.raises(MetamodelError, match="'v' and 'V' are one column"):
        read(store(frame.drop(columns="V")), obs=("v", "V"))


def test_parquet_keeps_names_that_differ_only_in_case(frame):
    whole = as_parquet(frame.rename(columns={"yaw_rate": "volts", "current_2": "QQQQQ"})).read_bytes()
    Path("logs.parquet").write_bytes(whole.replace(b"QQQQQ", b"VOLTS"))  # DuckDB would not write both
    assert read(Path("logs.parquet"), obs=("VOLTS",)).logs.data.obs[0].item() == pytest.approx(frame.current_2[0])


def test_a_frames_late_fraction_is_not_rounded(frame):
    long = pd.concat([frame.assign(run=frame.run + 2 * copy, wheel=1) for copy in range(100)], ignore_index=True)
    assert 0.5 in read(with_cell(long, 4321, "wheel", 0.5)).logs.data.action


@pytest.mark.skipif(not hasattr(time, "tzset"), reason="sets the time zone")
def test_a_time_with_no_zone_ignores_the_machines_daylight_saving(frame):
    hourly = frame.assign(time=pd.Timestamp("2024-11-02 22:00") + pd.to_timedelta(4 * frame.time, unit="h"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "EST5EDT,M3.2.0,M11.1.0")
        time.tzset()
        own = read(saved(hourly))
    time.tzset()
    assert_holds(own, frame)


@pytest.mark.parametrize(("written", "mark"), [("1,234.5", "."), ("1.234,5", ","), ("1 234,5", ",")])
def test_thousands_may_be_marked(frame, written, mark):
    rows = read(saved(csv(frame.assign(wheel=written), sep=";", decimal=mark))).logs.data
    assert rows.action.unique().tolist() == [1234.5]


def with_line(frame, row, line):
    lines = csv(frame).splitlines(keepends=True)
    return "".join([*lines[: row + 1], line, *lines[row + 1 :]])


@pytest.mark.parametrize(
    ("change", "lost", "said"),
    [
        (lambda f: with_cell(f, 4, "current_2", "n/a"), [3, 4], "row 6, column 'current_2': a value is missing"),
        (lambda f: with_cell(f, 4, "run", None), [3, 4], "row 6, column 'run'"),
        (lambda f: with_cell(f, 4, "wheel", 1e39), [4], "row 6, column 'wheel'"),
        (lambda f: with_cell(f, 4, "yaw_rate", 65535), [3, 4], "row 6, column 'yaw_rate': 65535 is a glitch"),
        (lambda f: csv(f)[:-15], [43], "row 49: an incomplete last line"),
        (lambda f: csv(f)[:-4], [], "row 49: the file may be cut off"),
        (lambda f: with_summary(f, "sum"), [], "row 50: a summary is left out"),
        (lambda f: with_summary(f, "mean"), [], "row 50: a summary"),
        (lambda f: with_cell(with_summary(f, "sum").reset_index(drop=True), 48, "wheel", None), [], "row 50: a summ"),
        (lambda f: pd.concat([with_summary(f[:STEPS], "sum"), f[STEPS:]]), [], "row 14: a summary"),
        (lambda f: csv(f) + "\nTotal,24,,1,2,3,4\nMax,1,3,1,2,3,4\n", [], "row 51 and 1 more: a summary"),
        (lambda f: csv(f) + ",,Totaal,1,2,3,4\n", [], "row 50: a summary"),
        (lambda f: csv(f) + "\0" * 200_000, [], "row 50: a line is overwritten"),
        (lambda f: with_line(f, STEPS, "ice,0,3\n\ufeff" + csv(f[:0])), [], "row 15: the header is repeated"),
        (lambda f: f.loc[f.index.repeat(2)], [], "row 3 and 1 more: a row that repeats"),
    ],
)
def test_a_flaw_costs_only_its_rows(frame, change, lost, said):
    with noting_doubts() as doubts:
        rows = read(saved(change(frame))).logs.data
    clean = read(frame).logs.data.rows(~np.isin(range(44), lost))
    assert all(map(torch.equal, rows[:4], clean[:4])) and said in doubts[0]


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


def test_a_burst_at_a_higher_rate_is_left_out(frame):
    steps = np.where((frame.index > 20) & (frame.index <= 25), 0.5, 1)
    with noting_doubts():
        logs = read(frame.assign(time=steps.cumsum()), task="", episode="").logs
    assert logs.episodes[1].tolist() == [20, 22]


@pytest.mark.parametrize("name", ["Ã©µ°", "kÅk", "kΩk"])
def test_valid_utf_8_is_never_taken_for_another_encoding(frame, name):
    assert read(saved(frame.assign(terrain=name)[:STEPS])).names == [name]


def test_jitter_in_time_is_no_other_rate(frame):
    jitter = np.random.default_rng(0).uniform(-0.05, 0.05, len(frame))
    assert_holds(read(frame.assign(time=frame.time + jitter)), frame)


def test_new_logs_must_be_at_the_models_rate(frame):
    config = Config(columns=COLUMNS)
    assert read_new(saved(frame), config, False, time_step=0.26)[1] == ["ice", "snow"]
    with pytest.raises(MetamodelError, match=r"time step of 0\.25, but the model learned at 0\.1"):
        read_new(saved(frame), config, False, time_step=0.1)


def test_a_sparse_reward_in_an_episodes_last_row_is_kept(frame):
    rows = read(frame.assign(pay=10 * (frame.index == STEPS - 1)), reward="pay").logs.data
    assert rows.reward.sum() == rows.reward[STEPS - 2] == 10


def test_rewards_belong_to_their_rows_action_and_a_termination_to_the_last_step(frame):
    frame = frame.assign(**{"pay [0]": np.arange(len(frame)), "fell": frame.index == STEPS - 1})
    rows = read(saved(frame), reward="pay [0]", terminated="fell", episode="").logs.data
    assert rows.reward[:STEPS].tolist() == [*range(STEPS - 2), (STEPS - 2) + (STEPS - 1), STEPS]
    assert rows.terminated.nonzero().tolist() == [[STEPS - 2]]


def whole(frame, even, odd):
    """With no fraction but in the wheel's column, which has these two values in turn."""
    return frame.assign(time=frame.index).round().convert_dtypes().assign(wheel=[even, odd] * (len(frame) // 2))


def with_summary(frame, how):
    numbers = frame.iloc[:, 3:]
    return pd.concat([frame, frame[-1:].assign(time=frame.time.max() + 0.25, **numbers.agg(how).round(3))])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda f: with_cell(f, 4, "current_2", "y"), "logs.csv: row 6, column 'current_2' holds 'y'"),
        (lambda f: with_cell(f, 4, "wheel", "true"), "row 6, column 'wheel' holds 'true'"),
        (lambda f: with_cell(f, 4, "wheel", "1_0"), "row 6, column 'wheel' holds '1_0'"),
        (lambda f: with_cell(f, 4, "wheel", "1,234"), "row 6, column 'wheel' holds '1,234'"),
        (lambda f: with_cell(f, 4, "wheel", "1.234,5"), "row 6, column 'wheel' holds '1.234,5'"),
        (lambda f: with_cell(f, 4, "time", "noon"), "row 6, column 'time' holds 'noon'"),
        (lambda f: with_cell(f, slice(4, None), "yaw_rate", None), "row 6, column 'yaw_rate' has no value"),
        (lambda f: f.assign(yaw_rate=f.yaw_rate / 10 + 5.8e6), "column 'yaw_rate' lies near 5800000"),
        (lambda f: with_line(f, 4, "ice,0,1,2,3,4\n"), "row 6 has fewer cells"),
        (lambda f: csv(f).replace("time", "time,mode"), "row 2 has fewer cells"),
        (lambda f: csv(f).replace("snow", '"snow', 1), "row 26 has a stray quote"),
        (lambda f: csv(f.assign(note=f.index)).replace(",6\n", ',"6\n').replace(",7\n", ',7"\n'), "row 8 has a stray"),
        (lambda f: f.assign(time=f.time.where(f.terrain == "ice", 4 * f.time)), "is 1 from logs.csv: row 26, but 0.25"),
        (lambda f: f.assign(time=f.time.where(f.index < 36, f.time / 2)), "different rates"),
        (lambda f: with_cell(f, 4, "terrain", "ic"), "row 6 starts the task 'ic', which has only that row"),
        (lambda f: with_cell(f, slice(STEPS - 1), "terrain", "Ice"), "the task 'ice', which looks like 'Ice'"),
        (lambda f: csv(f).replace("0.126", "0,126"), "row 2 has more cells than"),
        (lambda f: csv(pd.concat([f] * 10)) + "ice,0,9,1,2,3,4,5\n", "row 482 has more cells than"),
        (lambda f: csv(with_cell(f, 4, "wheel", "y"), lineterminator="\r\r\n"), "row 6, column 'wheel' holds 'y'"),
        (lambda f: csv(whole(f, 920, "1.070"), sep=";"), "row 3, column 'wheel' holds '1.070', whose '.' may mark"),
        (lambda f: csv(whole(f, "1.013", "1.070"), sep="\t"), "holds '1.013', whose '.' may mark thousands"),
        (lambda f: csv(whole(f, 920, "1,070"), sep=";"), "holds '1,070', whose ',' may mark thousands"),
        (lambda f: csv(f.assign(wheel="1.070"), sep=";", decimal=","), "holds '1.070', whose '.' may mark"),
        (lambda f: f.assign(time=45356.25 + f.index / 1440), "start at 45356.25, which may be a date"),
        (lambda f: f.assign(time=45356 + f.index), "start at 45356, which may be a date"),
        (lambda f: f.assign(time=20240319140500 + f.index), "which may be a date written as a number"),
        (lambda f: f.assign(time=[f"01/{row % 12 + 1}/2024" for row in f.index]), "the day or the month first"),
        (lambda f: f.assign(time=[f"14:{row:02}" for row in f.index]), "row 2, column 'time' holds '14:00'"),
        (lambda f: f.drop(columns="wheel"), "A model needs an action"),
        (lambda f: f.rename(columns={"current_2": "Yaw Rate", "yaw_rate": "YawRate"}), "4 and 5 are both called"),
        (lambda f: f[::-1], "'time' does not rise"),
        (lambda f: f[:0], "has no rows of data"),
        (lambda f: "", "logs.csv is empty"),
    ],
)
def test_a_bad_table_is_explained(frame, change, cause):
    with pytest.raises(MetamodelError, match=re.escape(cause)):
        read(saved(change(frame)))


def test_a_table_needs_an_action(frame):
    with pytest.raises(MetamodelError, match="At least one action is needed"):
        read(frame, action=())


def test_a_column_has_one_role(frame):
    with pytest.raises(MetamodelError, match=r"'wheel' is in columns\.obs and in columns\.action"):
        read(frame, obs=("*e*l",))


def test_without_columns_a_section_is_suggested_that_can_be_used(frame):
    path = saved(frame.rename(columns={"terrain": "Task", "wheel": "action 1"}))
    with pytest.raises(MetamodelError, match="'yaw_rate', 'current_2'") as error:
        read(path, ColumnSettings())
    assert_holds(read(path, ColumnSettings(**tomllib.loads(str(error.value).split("\n\n")[1])["columns"])), frame)


def test_a_bad_checksum_is_refused(frame):
    content = bytearray(compressed(frame).read_bytes())
    content[-6] ^= 1
    Path("logs.csv.gz").write_bytes(content)
    with pytest.raises(MetamodelError, match="CRC check failed"):
        read(Path("logs.csv.gz"))


def test_thousands_of_columns_are_read_or_briefly_described():
    wide = pd.DataFrame(np.eye(10, 3000, dtype=int), columns=["u", *(f"x{index}" for index in range(2999))])
    assert read(saved(wide), ColumnSettings(("x*",), ("u",))).logs.widths == (2999, 1)
    with pytest.raises(MetamodelError, match=r'(?s)and 2,960 more.*obs = \["x\*"\]'):
        read(Path("logs.csv"), ColumnSettings())


@pytest.mark.parametrize("store", [saved, as_parquet])
def test_too_large_a_table_is_refused_before_its_cells_are_read(frame, monkeypatch, store):
    monkeypatch.setattr("metamodel.data.arrays.MAX_NUMBERS", 100)
    monkeypatch.setattr("metamodel.data.tables.numbers", lambda *_: pytest.fail("it was read"))
    with pytest.raises(MetamodelError, match="too large"):
        read(store(frame))


def test_no_extension_is_ever_fetched_or_loaded():
    query = "select value from duckdb_settings() where name like 'auto%_known_extensions'"
    assert cells.database().execute(query).fetchall() == [("false",)] * 2
