"""Python imports this as it starts. It may be any Python that the program runs, even one without armlet."""

import os
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec

if __name__ == "sitecustomize":
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    if find_spec("armlet"):
        import armlet

        armlet.install()
    hidden = PathFinder.find_spec(__name__)  # the environment's own, which this one stands in front of
    if hidden and hidden.loader:
        sys.modules[__name__] = module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules[__name__])
