"""The command line. It imports nothing slow until a command runs."""

import sys
from collections.abc import Sequence

import tyro

from .errors import MetamodelError
from .flags import COMMANDS


def main(arguments: Sequence[str] | None = None) -> None:
    command = tyro.extras.subcommand_cli_from_dict(
        dict(COMMANDS),
        prog="metamodel",
        description="Model-based offline meta-reinforcement learning.",
        args=arguments,
        config=(tyro.conf.FlagCreatePairsOff, tyro.conf.DisallowNone),
    )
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
