"""Game rooms with no locks: each has a fiber, and pauses it while its state loads."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from listener.fibers import PoolFiber

network = ThreadPoolExecutor()
joined = threading.Semaphore(0)


def fetch_players(room: str) -> list[str]:
    time.sleep(0.1)  # Stands for an HTTP call.
    return ["host"]


class Room:
    def __init__(self, name: str) -> None:
        self.name = name
        self.players: list[str] = []  # Only tasks on the fiber touch this.
        self.fiber = PoolFiber()
        self.fiber.enqueue(self.load)

    def load(self) -> None:
        # Joins queue up from here on, and the room holds no pool thread while it waits.
        self.fiber.pause(timeout=30)
        reply = network.submit(fetch_players, self.name)
        reply.add_done_callback(lambda _: self.fiber.resume(lambda: self.loaded(reply.result())))

    def loaded(self, players: list[str]) -> None:
        self.players = players
        self.say(f"loaded, with {', '.join(players)} inside")

    def join(self, player: str) -> None:
        try:
            self.say(f"{player} joins {', '.join(self.players)}")
            self.players.append(player)
        finally:
            joined.release()

    def say(self, news: str) -> None:
        print(f"{self.name}: {news}\n", end="")  # One write, since rooms run in parallel.


if __name__ == "__main__":
    rooms = [Room(name) for name in ("lobby", "arena", "garden")]
    joins = [(room, player) for player in ("red", "blue") for room in rooms]
    for room, player in joins:
        room.fiber.enqueue(room.join, player)
    for _ in joins:
        joined.acquire()
