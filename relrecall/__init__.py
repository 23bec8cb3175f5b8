"""See how a language model recalls facts and relations. Only the names exported here are public."""

from importlib.metadata import version

import lazy_loader

# Each name of `__init__.pyi` is imported on first use, so that `relrecall --help` does not wait for torch.
__getattr__, _, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "blocks"]
__version__ = version(__name__)


def __dir__() -> list[str]:
    return list(_names)
