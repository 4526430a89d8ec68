"""What a family of scenarios must supply.

To add one, put a module in `families/` that names a subclass of `Family` as `FAMILY`. The command
and the test suite find it by themselves. `families/fairness.py` is a short example.
"""

from typing import ClassVar


class Family:
    """One instance is one run. It draws a scenario, gives it to the `World`, and checks it.

    The world checks by itself that sleeping listeners are idle, that every listener goes to sleep
    in the end, and that nothing raises an unexpected error. Report all else with `world.violate`.
    """

    seeds = range(25)
    """Those that the test suite runs."""
    broken_rules: ClassVar = {}
    """Functions that break the product with `patch(owner, name, value)`, each with the kind of
    violation in which one of `seeds` must then end."""

    def __init__(self, world, rng):
        """Call `world.add_listener`, `add_client` and `add_fault`. Use no randomness but `rng`."""
        self.world = world

    def unfinished(self):
        """The names of the work that is owed. Any that outlasts `timeout` is stranded."""
        raise NotImplementedError

    def timeout(self):
        """How long after the last fault and the last client's call all work must be done."""
        raise NotImplementedError

    def queues_with_work(self):
        """The names of the queues that hold promised work, for `World.check_sleepers`."""
        return ()

    def may_request_while_asleep(self, process, verb, name):
        """Whether something is due that excuses this request from a sleeping listener."""
        return False

    def on_listener_request(self, process, verb, name):
        """A listener makes a request of storage, whatever state it reports."""

    def check_at_end(self):
        """Called once the work is done and every listener has slept for a while."""

    # Each of these is called at the instant at which a request takes effect in storage.

    def on_put(self, queue, message_id, text):
        """A message has been stored. `queue` is the name of a shard, or of the dead letters."""

    def on_lease(self, process, message_id):
        """The answer may yet be lost."""

    def on_update(self, message_id, seconds, text):
        """`text` is None if it is unchanged."""

    def on_delete(self, message_id):
        """A process has deleted the message."""

    def on_expire(self, message_id):
        """Storage has dropped the message."""

    def on_commit(self, process, partition, writes):
        """Records have been written."""

    # This one is called when the answer arrives.

    def on_receive(self, process, message_id):
        """The process knows that it has leased the message."""
