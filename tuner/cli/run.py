"""`tuner run`: run any program with `tuner.patch()` in each of its Python processes."""

from argparse import Namespace

from tuner.program.process import become, command_line


def run_run(arguments: Namespace) -> None:
    become(command_line("run", arguments.program, arguments.is_module), arguments.db)
