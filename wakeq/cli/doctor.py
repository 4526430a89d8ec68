"""`wakeq doctor`."""

from typing import Annotated

import typer

from wakeq.cli.shared import AsJson, load_app


def doctor(
    spec: Annotated[
        str | None,
        typer.Argument(metavar="MODULE:APP", help="Use the settings in this listener's code."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Check settings and rights, and name each failure's fix.

    It sends a real item and its trigger through a scratch queue, and then deletes that queue.
    """
    import asyncio

    from rich.text import Text

    from triggers._runtime.text import printable
    from wakeq.cli import output
    from wakeq.cli.checkup import Checkup, Finding

    console, colours = output.console(), {"ok": "green", "failed": "red", "skipped": "yellow"}

    def show(finding: Finding) -> None:
        if not as_json:
            outcome = Text(f"{finding.outcome:8}", colours[finding.outcome])
            detail = printable(finding.detail)
            console.print(Text.assemble(outcome, f"{finding.check:11}{detail}"), soft_wrap=True)

    checkup = Checkup(load_app(spec)._options if spec else {}, show)
    asyncio.run(checkup.run())
    healthy = all(finding.outcome != "failed" for finding in checkup.findings)
    if as_json:
        output.print_json({"ok": healthy, "checks": checkup.findings})
    raise typer.Exit(0 if healthy else 1)
