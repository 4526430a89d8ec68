"""Scales worker processes from zero, on the same triggers as a listener.

A `scout` watches each queue and keeps its `ledger`. The `policy` turns that into a wish, the
`governor` holds it to the limits, and the `agent` has the `fleet` pass it on to one of the
`targets`.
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
