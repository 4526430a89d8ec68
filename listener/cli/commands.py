"""The table of commands, and the entry point."""

import typer

from listener.cli.run import run
from listener.cli.shared import reporting_failures, with_settings

cli = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@cli.callback()
def wakeq() -> None:
    """Consume Azure Storage Queues without polling them."""


cli.command()(with_settings(run))


def main() -> None:
    with reporting_failures():
        cli(prog_name="wakeq")
