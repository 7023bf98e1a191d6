"""How each kind of layer is lowered: which kernel, which tile and which packed weights."""

import pkgutil
from importlib import import_module

for _family in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_family.name}")
