"""Finds the families of scenarios, which are the modules in this folder, and runs their seeds."""

import importlib
import pkgutil

from tests.simulation.world import World

FAMILIES = {
    module.name: importlib.import_module(f"{__name__}.{module.name}").FAMILY
    for module in pkgutil.iter_modules(__path__)
}


def simulate(family, seed):
    return World(family, seed).run(FAMILIES[family])
