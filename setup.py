import sys
from pathlib import Path

from setuptools import setup

sys.path.insert(0, str(Path(__file__).resolve().parent / "csrc"))
from builder.environment import find_users_torch

if find_users_torch():
    from builder.extension import Build, extension

    setup(ext_modules=[extension()], cmdclass={"build_ext": Build})
elif "sdist" in sys.argv:
    setup()
else:
    sys.exit("cutlass_ops: torch is not installed. Run `pip install torch` first.")
