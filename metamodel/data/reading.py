"""Read a user's dataset, in whichever known layout it lies."""

from collections.abc import Callable
from pathlib import Path

from ..config import ColumnSettings
from ..errors import MetamodelError
from . import d4rl, focal, minari_io, unicorn
from .arrays import check_size, exogenous_width, gather, without_flaws
from .columns import unnamed_columns
from .doubts import doubt
from .endings import mark_terminations
from .logs import Logs, Transitions
from .stored import StoredTask, blaming, count_numbers
from .table_files import open_tables


def read_logs(
    path: Path,
    allow_pickle: bool = False,
    obs_size: int | None = None,
    released_columns: tuple[int, int] = (0, 0),
) -> tuple[Logs, list[str]]:
    """The logs and their tasks' names, in natural order.

    With `obs_size`, observations must be that wide, or wider by `released_columns` (leading, trailing), which go.
    """
    with blaming(path):
        tasks, mend_flags = _find_tasks(path, allow_pickle)
    exogenous = exogenous_width({str(task.path): task.shapes for task in tasks})
    obs_size = None if exogenous else obs_size  # no environment has such inputs, so nothing is narrowed to fit one
    check_size(str(path), sum(count_numbers(task.shapes) for task in tasks))
    loaded = ((str(task.path), _narrowed(task.path, task.load(), obs_size, released_columns)) for task in tasks)
    logs = gather(loaded, sum(task.rows for task in tasks), exogenous)
    if mend_flags:
        mend_flags(path, logs)
    return without_flaws(logs, [str(task.path) for task in tasks]), [task.name for task in tasks]


def _find_tasks(path: Path, allow_pickle: bool) -> tuple[list[StoredTask], Callable[[Path, Logs], None] | None]:
    """Also the layout's rule for telling time limits from terminations, if its files do not."""
    if not path.exists():
        raise MetamodelError(f"{path} does not exist")
    layouts = [
        (unicorn.find_tasks(path), unicorn.mend_flags),
        (focal.find_tasks(path, allow_pickle), mark_terminations),
        (minari_io.find_tasks(path), None),
    ]
    found = [(tasks, rule) for tasks, rule in layouts if tasks]
    if len(found) > 1:
        raise MetamodelError(f"{path} mixes layouts: {found[0][0][0].name} and {found[1][0][0].name} differ")
    if found:
        return found[0]
    if tasks := d4rl.find_tasks(path):
        return tasks, None
    if tables := open_tables(path, ColumnSettings()):
        raise unnamed_columns(tables[0].source, tables[0].headers)
    if not path.is_dir():
        raise MetamodelError(f"{path} is not a .csv, .tsv or .parquet table, nor a .npz or HDF5 file of transitions")
    raise MetamodelError(
        f"{path} holds no tasks. Each task must be a folder with obs.npy (UNICORN/CORRO) or trj_*.npy (FOCAL/CSRO), "
        "a Minari dataset, a .npz or HDF5 file with observations and actions, or a .csv, .tsv or .parquet table"
    )


def _narrowed(path: Path, task: Transitions, obs_size: int | None, released_columns: tuple[int, int]) -> Transitions:
    width = task.obs.shape[1]
    if obs_size is None or width == obs_size:
        return task
    released_size = obs_size + sum(released_columns)
    if width != released_size:
        also = f" ({released_size} in UNICORN's released code)" if released_size != obs_size else ""
        raise MetamodelError(f"{path}: obs has {width} columns, but the environment has {obs_size}{also}")
    doubt(
        path, f"obs is {width} wide, as in UNICORN's released code, so its {width - obs_size} extra columns are dropped"
    )
    kept = slice(released_columns[0], released_columns[0] + obs_size)
    return task._replace(obs=task.obs[:, kept], next_obs=task.next_obs[:, kept])
