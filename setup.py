import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).resolve().parent / "csrc"))
from builder.environment import ANY_TORCH, exact_torch, find_users_torch

if "sdist" in sys.argv:
    setup(install_requires=[ANY_TORCH])
elif find_users_torch():
    requirement = exact_torch()
    from builder.extension import Build, extension

    setup(install_requires=[requirement], ext_modules=[extension()], cmdclass={"build_ext": Build})
else:
    sys.exit("cutlass_ops: torch is not installed. Run `pip install torch` first.")
