"""Import pycox, also where it is installed read-only. The package imports it from here alone."""

import os
from pathlib import Path

try:
    import pycox
except OSError:
    # pycox makes its data folder on import, inside site-packages unless told otherwise.
    os.environ.setdefault("PYCOX_DATA_DIR", str(Path.home() / ".cache" / "pycox"))
    import pycox

__all__ = ["pycox"]
