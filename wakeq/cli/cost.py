"""`wakeq cost`."""

from typing import Annotated, Any

import typer

from wakeq.cli.shared import AsJson


def _figure(meaning: str, least: float = 0, most: float = 10**12) -> Any:
    return typer.Option(min=least, max=most, metavar="N", help=meaning)


def cost(
    listeners: Annotated[int, _figure("Pairs of a process and a queue.", 1)] = 10,
    threads: Annotated[int, _figure("Polling threads in each, without triggers.", 1)] = 1,
    idle_hours: Annotated[float, _figure("Hours a day with no work.", 0, 24)] = 22,
    items: Annotated[int, _figure("Items a day.")] = 1000,
    items_per_message: Annotated[int, _figure("Above 1 for packs.", 1, 1000)] = 1,
    interval: Annotated[float, _figure("Seconds between polls.", 0.001)] = 1,
    max_interval: Annotated[float, _figure("The same, once backed off.", 0.001)] = 60,
    trigger_delay: Annotated[float, _figure("Assumed seconds for a trigger to arrive.")] = 0.05,
    storage_price: Annotated[float, _figure("Dollars for 10,000 storage requests.")] = 0.004,
    bus_base: Annotated[float, _figure("Dollars a month for Service Bus; 0 if paid.")] = 9.81,
    bus_included: Annotated[float, _figure("Millions of operations in that.")] = 13,
    bus_price: Annotated[float, _figure("Dollars for each million beyond.")] = 0.80,
    as_json: AsJson = False,
) -> None:
    """Compare the cost and delay of polling and of triggers.

    A month is 30 days. The default prices are from July 2024, in US dollars: pass your own.
    """
    from wakeq.cli import output
    from wakeq.cli.cost_model import Prices, Workload, estimates, verdict

    if items and idle_hours == 24:
        raise typer.BadParameter("--idle-hours 24 leaves no time for items: pass --items 0")
    backed_off = max(interval, max_interval)
    load = Workload(listeners, threads, idle_hours, items / items_per_message)
    prices = Prices(storage_price, bus_base, bus_included, bus_price)
    ways = estimates(load, prices, interval, backed_off, trigger_delay)
    if as_json:
        output.print_json({"estimates": ways, "verdict": verdict(ways)})
        return
    rows: list[list[str | int]] = [
        ["Idle requests a day", *(way.idle_requests_per_day for way in ways)],
        ["Storage while idle", *(f"${way.idle_cost:,.2f}" for way in ways)],
        ["Storage while busy", *(f"${way.busy_cost:,.2f}" for way in ways)],
        ["Service Bus", *(f"${way.bus_cost:,.2f}" for way in ways)],
        ["Total a month", *(f"${way.total:,.2f}" for way in ways)],
        ["Mean wake-up", *(f"{way.mean_delay:.3g} s" for way in ways)],
        ["Longest wake-up", *(f"{way.longest_delay:.3g} s" for way in ways)],
    ]
    headings = ["", *(f">{way.name.capitalize()}" for way in ways)]
    output.console().print(output.table(headings, rows), "", verdict(ways), sep="\n")
