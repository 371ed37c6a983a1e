"""One function per `wsal-cli` command, with the result types that the CLI prints.

Invalid input raises `InputError`. Each name in `__init__.pyi` is imported on first use, so that a command loads only
its own dependencies and the base install works without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
