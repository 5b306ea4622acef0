"""Lazy imports, for modules that a library imports and we normally never use."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec, module_from_spec
from types import ModuleType
from typing import Any


def defer(name: str) -> ModuleType:
    """Imports a module or a package, but runs its code only when one of its names is asked for.

    importlib's LazyLoader would run a package's `__init__` on the import of any submodule.
    """
    if name in sys.modules:
        return sys.modules[name]
    spec = find_spec(name)
    if spec is None or (loader := spec.loader) is None:
        raise ModuleNotFoundError(f"No module named {name!r}", name=name)
    module = sys.modules[name] = module_from_spec(spec)

    def load(attribute: str) -> Any:
        del vars(module)["__getattr__"]
        loader.exec_module(module)
        return getattr(module, attribute)

    vars(module)["__getattr__"] = load
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)
    return module


@contextmanager
def defer_callable(module: ModuleType, name: str) -> Iterator[None]:
    """Within the block, `from module import name` gives a stub that loads the real function when called."""
    if name in vars(module):
        yield
        return
    setattr(module, name, stand_in := lambda *args, **options: getattr(module, name)(*args, **options))
    try:
        yield
    finally:
        if vars(module)[name] is stand_in:  # otherwise the module has been loaded meanwhile
            delattr(module, name)
