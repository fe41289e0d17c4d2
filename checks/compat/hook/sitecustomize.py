"""Holds a process to the source tree in COMPAT_SOURCES. Python imports this at start-up, in children too.

The working tree is installed in the environment. Without this, a slip in PYTHONPATH would compare it with itself.
"""

import os
import sys
from importlib.machinery import PathFinder


class OneTreeFinder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        # A submodule is looked for inside its package, so it is enough to check the packages.
        if "." in name or name.partition("_")[0] != "octavo":
            return None
        spec = PathFinder.find_spec(name)
        if spec is None:
            return None
        source = os.path.dirname(spec.submodule_search_locations[0])
        if source not in os.environ["COMPAT_SOURCES"].split(os.pathsep):
            raise ImportError(f"{name} would come from {source}, which is in the wrong tree")
        if witness := os.environ.get("COMPAT_WITNESS"):
            with open(witness, "a") as file:
                file.write(f"{os.getpid()} {source}\n")
        return spec


sys.meta_path.insert(0, OneTreeFinder)
