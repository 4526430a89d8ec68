"""The table of commands, and the entry point."""

import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from wakeq._import_names import check_import_names
from wakeq.cli import dead, queues
from wakeq.cli.agent import agent
from wakeq.cli.cost import cost
from wakeq.cli.demo import demo
from wakeq.cli.doctor import doctor
from wakeq.cli.provision import provision
from wakeq.cli.publish import notify, publish
from wakeq.cli.run import run
from wakeq.cli.shared import reporting_failures, with_settings
from wakeq.cli.top import top


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with reporting_failures():
        check_import_names()
        sys.exit(_commands()(prog_name="wakeq", standalone_mode=False))


def _commands() -> typer.Typer:
    # Rich's help takes several times as long to appear as the plain one.
    cli = typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    cli.callback(invoke_without_command=True)(_wakeq)
    cli.command()(demo)
    _add(cli, run, agent, publish, notify, queues.peek, queues.purge, queues.clear_orphans)
    _add(cli, top, doctor, provision)
    cli.command()(cost)

    letters = typer.Typer(help="List, show, redrive or purge dead letters.")
    letters.command("list")(with_settings(dead.list_letters))
    _add(letters, dead.show, dead.redrive, dead.purge)
    cli.add_typer(letters, name="dead")
    return cli


def _add(group: typer.Typer, *commands: Callable[..., None]) -> None:
    for command in commands:
        group.command()(with_settings(command))


def _wakeq(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Consume Azure Storage Queues without polling them. To see how, try `wakeq demo`."""
    if version:
        from importlib import metadata

        typer.echo(f"wakeq {metadata.version('wakeq')}")
        raise typer.Exit
    if not context.invoked_subcommand:
        typer.echo(context.get_help(), err=True)
        raise typer.Exit(2)
