"""Runs transactions on PostgreSQL while publishers are killed, and checks what arrives.

`python -m tests.outbox.kills` runs 10,000 of them, with the outbox's own delays.
"""

import argparse
import contextlib
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter, defaultdict

import sqlalchemy as sa
from sqlalchemy.orm import Session

from tests.support.azurite import Azurite
from tests.support.postgres import Postgres
from tests.support.processes import Processes, attend, record
from tests.support.proxy import Proxy
from tests.support.standin import StandIn
from tests.support.waiting import wait_until
from wakeq import Delivery, Listener, Queue
from wakeq.outbox import core, relay
from wakeq.sqlalchemy import Outbox

PHASES = ["before", "during", "just after", "after"]
PUBLISHERS = 2

orders = Queue("orders", int)
table = sa.Table("orders", sa.MetaData(), sa.Column("n", sa.Integer, primary_key=True))


def _shorten_delays():
    core.REMINDER_DELAY = relay.REMINDER_DELAY = 3
    relay._COMMIT_TIME, relay._GRACE = 2, 0.2
    relay._REMINDER_TIMEOUT = 30  # A busy machine must not pass for an outage.


def listen(url, quick):
    if quick:
        _shorten_delays()
    engine, app = sa.create_engine(url), Listener(max_idle=0.5)
    sa.event.listen(engine, "before_cursor_execute", lambda *_: record("query"))
    Outbox(engine).attach(app)

    @app.on(orders)
    async def handle(n: int, delivery: Delivery):
        record("handled", [n, delivery.id, time.monotonic()])

    attend(app)
    app.run()


def publish(url, quick, numbers, phase, seed):
    """Run a transaction for each number, and die in the last, unless `phase` is None."""
    if quick:
        _shorten_delays()
    engine, rng = sa.create_engine(url), random.Random(seed)
    sa.event.listen(engine, "before_cursor_execute", lambda *_: phase or record("query"))
    real_commit, is_last = engine.dialect.do_commit, False

    def die():
        record("killed", time.monotonic())
        os.kill(os.getpid(), signal.SIGKILL)

    def commit(connection):
        fatal = is_last and threading.current_thread() is threading.main_thread()
        if fatal and phase == "during":
            threading.Timer(rng.uniform(0, 0.001), die).start()
        real_commit(connection)
        if fatal and phase == "just after":
            die()

    engine.dialect.do_commit = commit
    outbox = Outbox(engine)
    for n in numbers:
        is_last = n == numbers[-1]
        with Session(engine) as session:
            session.execute(table.insert(), {"n": n})
            outbox.publish(session, orders, n)
            if is_last and phase == "before":
                die()
            session.rollback() if n % 10 == 0 else session.commit()
    if phase:
        time.sleep(rng.uniform(0, 0.05))
        die()
    record("done")
    os.read(0, 1)  # It stays, to show that an idle publisher asks for nothing.


def run(url, folder, transactions, kills, *, quick, idle, seed=0, requests=lambda: 0):
    """Gives the figures. The WAKEQ_* variables name the storage and the bus."""
    engine, rng = sa.create_engine(url, poolclass=sa.NullPool), random.Random(seed)
    outbox = Outbox(engine)
    outbox.create_table()
    table.create(engine)
    # No share ends on a number that is rolled back, so each kill meets a commit.
    ends = sorted(rng.sample([n for n in range(2, transactions) if n % 10 != 1], kills))
    shares = [range(a, b) for a, b in zip([0, *ends], [*ends, transactions], strict=True)]
    phases = [PHASES[n % len(PHASES)] for n in range(kills)]

    def column(of):
        with engine.connect() as connection:
            return set(connection.scalars(sa.select(of)))

    with Processes(folder) as processes:
        listeners = [processes.start(listen, url=url, quick=quick) for _ in range(2)]
        for listener in listeners:
            listener.wait_for("query")  # Its link is up, and it has read the table.
        publishers = []
        # The share that ends with no kill goes first, so that its reminders help no later one.
        for share, phase in [(shares[-1], None), *zip(shares, phases, strict=False)]:
            wait_until(lambda: sum(child.running for child, _ in publishers[1:]) < PUBLISHERS, 120)
            arguments = {"numbers": list(share), "phase": phase, "seed": rng.random()}
            publishers.append((processes.start(publish, url=url, quick=quick, **arguments), share))
        publishers[0][0].wait_for("done")
        killed_at = {}
        for child, share in publishers[1:]:
            assert child.wait() == -signal.SIGKILL, child.log
            killed_at |= dict.fromkeys(share, child.records("killed")[0])
        wait_until(lambda: not column(outbox.table.c.id), 60)
        committed = column(table.c.n)
        wait_until(lambda: committed <= {n for n, _, _ in processes.records("handled")}, 60)
        before = None
        if idle:
            time.sleep(core.REMINDER_DELAY)
            wait_until(lambda: all(each.is_asleep() for each in listeners), 60)
            before = requests(), len(processes.records("query"))
            time.sleep(idle)
        after = requests(), len(processes.records("query"))
        handled = processes.records("handled")

    first, ids = {}, defaultdict(set)
    for n, item_id, at in handled:
        first[n] = min(at, first.get(n, at))
        ids[n].add(item_id)
    late = [first[n] - at for n, at in killed_at.items() if n in first and first[n] > at]
    figures = {
        "transactions": transactions,
        "kills": dict(Counter(phases)),
        "committed": len(committed),
        "missing": len(committed - first.keys()),
        "never committed, yet arrived": len(first.keys() - committed),
        "with a changed id": sum(len(each) > 1 for each in ids.values()),
        "repeats": len(handled) - len(first),
        "arrived after their publisher's kill": len(late),
        "longest wait after a kill": round(max(late, default=0), 1),
    }
    if before:
        figures |= {"idle requests": after[0] - before[0], "idle queries": after[1] - before[1]}
    return figures


def check(figures):
    for name in ("missing", "never committed, yet arrived", "with a changed id"):
        assert figures[name] == 0, figures
    assert figures["arrived after their publisher's kill"] > 0, figures
    assert not figures.get("idle requests") and not figures.get("idle queries"), figures


def main():
    parser = argparse.ArgumentParser("python -m tests.outbox.kills", description=__doc__)
    parser.add_argument("--transactions", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=40)
    parser.add_argument("--idle", type=float, default=60, help="seconds to watch at the end")
    parser.add_argument("--seed", type=int, default=0)
    options = vars(parser.parse_args())
    with contextlib.ExitStack() as stack:
        postgres, folder, azurite, bus = map(
            stack.enter_context,
            [Postgres(durable=True), tempfile.TemporaryDirectory(), Azurite(), StandIn()],
        )
        proxy = stack.enter_context(Proxy(azurite))
        os.environ.update(
            bus.env, WAKEQ_STORAGE=proxy.connection_string, WAKEQ_BUS=bus.connection_string
        )
        url = postgres.new_database()
        figures = run(url, folder, quick=False, requests=proxy.requests, **options)
    for name, value in figures.items():
        print(f"{name}: {value}")
    check(figures)
    assert figures["longest wait after a kill"] <= 30


if __name__ == "__main__":
    from tests.outbox import kills  # A child process finds its program by the module's name.

    kills.main()
