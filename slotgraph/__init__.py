"""slotgraph: a static-graph compiler and executor for CTR and text-matching models.

The public names are listed in __init__.pyi. Each is imported when it is first used, since a reader script
starts once for every file.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
