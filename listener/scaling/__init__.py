"""Scales worker processes from zero, on the same triggers as a listener.

1. A `monitor` watches each queue, with an `alarm` for its timers and an `estimate` of its backlog.
2. The `policy` says how many instances that backlog needs.
3. The `limiter` applies the minimum, the maximum and the cooldown.
4. The `driver` asks one of the `targets` for that number, and tries again if it fails.

`agent` runs these steps in a loop.
"""

from listener.scaling.agent import Agent
from listener.scaling.kubernetes import KubernetesDeployment
from listener.scaling.policy import Backlog, DrainPolicy, Policy
from listener.scaling.targets import Callback, LocalProcesses, Target

__all__ = [
    "Agent",
    "Backlog",
    "Callback",
    "DrainPolicy",
    "KubernetesDeployment",
    "LocalProcesses",
    "Policy",
    "Target",
]
