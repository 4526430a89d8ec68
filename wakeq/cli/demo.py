"""`wakeq demo`."""

from wakeq.cli.shared import AsJson


def demo(as_json: AsJson = False) -> None:
    """Watch a listener sleep, wake, drain and sleep again.

    It runs a real listener and a real publisher, each in its own process, on the embedded store
    in a temporary folder. It needs no settings, and takes under 20 seconds.
    """
    from wakeq.cli.demo_show import run_demo

    run_demo(as_json=as_json)
