"""`wakeq provision`."""

from typing import Annotated

import typer

from wakeq.cli.shared import AppSpec, AsJson, load_app


def provision(
    spec: AppSpec,
    subscriptions: Annotated[
        list[str] | None,
        typer.Option(
            "--subscription",
            help="Create this subscription; repeat for each replica.  [default: the listener's]",
        ),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print it all, and create nothing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Create what create=False needs, and print the least roles.

    Run it with rights to manage storage and the bus. It can be run again: it keeps what exists,
    and sets each subscription's filters to the listener's present queues.
    """
    import asyncio

    from wakeq.cli import output
    from wakeq.cli.estate import Estate

    estate = Estate(load_app(spec), subscriptions or [])
    if not dry_run:
        asyncio.run(estate.create())
    entities, roles = estate.entities(), estate.roles()
    if as_json:
        output.print_json({"created": not dry_run, "entities": entities, "roles": roles})
        return
    console = output.console()
    rows = [(kind, ", ".join(names)) for kind, names in entities.items() if names]
    console.print(output.table(["Needed" if dry_run else "Ready", "Names"], rows), "")
    grants = [(role.who, role.role, ", ".join(role.on), role.why) for role in roles]
    console.print(output.table(["Identity", "Least role in Azure", "On", "For"], grants))
