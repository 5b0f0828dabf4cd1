"""The command line. It imports nothing slow until a command runs."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from io import TextIOWrapper
from pathlib import Path
from typing import Any

import tyro

from .errors import MetamodelError
from .flags import COMMANDS


def main(arguments: Sequence[str] | None = None) -> None:
    command: Any = tyro.extras.subcommand_cli_from_dict(
        dict(COMMANDS),
        prog="metamodel",
        description="Model-based offline meta-reinforcement learning.",
        args=arguments,
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )
    # The shell leaves the tilde in --out=~/runs.
    command = replace(command, **{key: x.expanduser() for key, x in vars(command).items() if isinstance(x, Path)})
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a table's ± must not end a run whose output is ASCII
    try:
        from . import commands
        from .envs.family import FamilyError

        try:
            getattr(commands, type(command).__name__.lower())(command)
        except (MetamodelError, FamilyError, OSError) as error:
            sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        print("interrupted; run the same command to go on from here", file=sys.stderr)
        sys.exit(130)
