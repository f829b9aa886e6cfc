"""Keeps `torch.compile` from reusing a graph that another build of this package left on disk.

Its key has the names of our composite ops, but its graph has the private ops that they ran then.
"""

import hashlib
from pathlib import Path

from torch._inductor import config

from .._native import native


def _digest() -> str:
    digest = hashlib.sha256()
    for path in (*sorted(Path(__file__).parents[1].rglob("*.py")), Path(native.__file__)):
        digest.update(path.read_bytes())
    return digest.hexdigest()


# Every key includes this table. The entry names no function, so it makes none cacheable.
config.unsafe_marked_cacheable_functions["cutlass_ops"] = _digest()
