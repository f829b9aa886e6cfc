"""Compiles the kernels alone, with no torch: python -m builder CUDA_MAJOR ARCH_LIST FOLDER."""

import os
import sys
from pathlib import Path

from . import kernels, targets, toolkit

if len(sys.argv) != 4:
    sys.exit(__doc__)
cuda = toolkit.find(sys.argv[1])
chosen = targets.choose(sys.argv[2], [], cuda.archs)
rows = kernels.chosen_rows(os.environ.get("CUTLASS_OPS_KERNELS", ""), chosen)
kernels.build(rows, chosen, cuda, Path(sys.argv[3]).resolve())
