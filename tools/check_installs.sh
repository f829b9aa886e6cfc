#!/usr/bin/env bash
# Installs the last commit in each supported way, with a small menu, into a new environment, and runs
# the demo outside the checkout. Usage: tools/check_installs.sh [CASE...]
#
#   TORCH_ENV   a virtual environment with torch, to copy by hard links instead of installing torch
#   CPU_PYTHON  a Python that has a CPU-only torch, for the case cpu_torch
#   CONDA_CUDA  the prefix of conda-forge's cuda-nvcc, for the case conda_toolkit
#   PYTHON      the Python for new environments (default: python3)
set -euo pipefail
ALL=(isolated not_isolated editable with_uv wheel sdist from_git submodule other_torch no_toolkit
  conda_toolkit cpu_torch no_torch)
root=$(cd "$(dirname "$0")/.." && pwd)
work=${WORK:-$(mktemp -d)}
python=${PYTHON:-python3}
export CUTLASS_OPS_KERNELS=direct PIP_DISABLE_PIP_VERSION_CHECK=1
export TORCH_CUDA_ARCH_LIST=${TORCH_CUDA_ARCH_LIST:-9.0}

with_torch() {
  if [[ -z ${TORCH_ENV:-} ]]; then
    TORCH_ENV=$work/torch
    [[ -d $TORCH_ENV ]] || "$python" -m venv "$TORCH_ENV"
    "$TORCH_ENV/bin/pip" install torch numpy
  fi
  "$TORCH_ENV/bin/python" -m venv --without-pip "$work/env"
  cp -al "$TORCH_ENV"/lib/python*/site-packages/. "$work"/env/lib/python*/site-packages/
  pip uninstall --yes cutlass_ops nvidia-cutlass ninja uv
}

pip() { "$work/env/bin/python" -m pip "$@"; }

demo() {
  cp "$root/examples/train.py" "$work"
  (cd "$work" && env/bin/python train.py && env/bin/python -m cutlass_ops info)
  "$work/env/bin/python" -I -m cutlass_ops flags | grep -o -- '-I[^ ]*' | cut -c3- | xargs ls |
    grep -c -x -e cutlass_ops -e LICENSE.txt | grep -x 2
}

isolated() { with_torch; pip install .; demo; }
editable() { with_torch; pip install -e .; demo; }
from_git() { with_torch; pip install "git+file://$work/source"; demo; }
no_torch() { "$python" -m venv "$work/env"; pip install .; demo; }

not_isolated() {
  with_torch
  pip install 'setuptools>=77' ninja
  pip install --no-build-isolation .
  demo
}

with_uv() {
  with_torch
  pip install uv
  local before
  before=$(pip freeze | grep '^torch[= ]')
  VIRTUAL_ENV=$work/env uv pip install .
  [[ $(pip freeze | grep '^torch[= ]') == "$before" ]]
  demo
}

conda_toolkit() {
  with_torch
  CUDA_HOME=${CONDA_CUDA:?names no toolkit from conda-forge} pip install -v . 2>"$work/error.txt"
  grep -- "-I$CONDA_CUDA/targets/" "$work/error.txt"
  demo
}

wheel() {
  with_torch
  pip wheel --no-deps -w "$work/dist" .
  "$work/env/bin/python" -m zipfile -l "$work"/dist/*.whl | grep -c 'dist-info/.*LICENSE' | grep -x 2
  pip install "$work"/dist/*.whl
  grep '^Requires-Dist: torch==' "$work"/env/lib/python*/site-packages/cutlass_ops-*/METADATA
  demo
}

sdist() {
  with_torch
  pip install build
  "$work/env/bin/python" -m build --sdist -o "$work/dist" .
  pip install "$work"/dist/*.tar.gz
  demo
}

# NVIDIA's package holds the submodule's files.
submodule() {
  with_torch
  pip install --no-deps --target "$work/dist" nvidia-cutlass==4.2.0.0
  cp -r "$work/dist/cutlass_library/source/." third_party/cutlass
  touch third_party/cutlass/include/from_the_submodule.h
  pip install .
  ls "$work"/env/lib/python*/site-packages/cutlass_ops/_cutlass/from_the_submodule.h
  demo
}

other_torch() {
  with_torch
  pip install .
  local version=("$work"/env/lib/python*/site-packages/torch/version.py)
  sed -i "s/^__version__ = .*/__version__ = '9.9.9'/" "${version[0]}"
  (cd "$work" && ! env/bin/python -c 'import cutlass_ops' 2>error.txt)
  grep 'built with torch .*, but this is torch 9.9.9.*pip install' "$work/error.txt"
}

# Hides the toolkit behind empty mounts, which last only as long as this case.
no_toolkit() {
  with_torch
  unshare --map-root-user --mount bash -euc '
    for folder in /usr/local/cuda*/; do [[ ! -d $folder ]] || mount -t tmpfs none "$folder"; done
    if nvcc=$(command -v nvcc); then mount --bind /dev/null "$nvcc"; fi
    unset CUDA_HOME CUDA_PATH
    if "$0/env/bin/python" -m pip install . 2>"$0/error.txt"; then exit 1; fi
    grep "none was found.*pip install .cuda-toolkit" "$0/error.txt"
    make demo build VENV="$0/env"' "$work"
  demo
}

cpu_torch() {
  "${CPU_PYTHON:?names no Python with a CPU-only torch}" -m venv --system-site-packages "$work/env"
  pip install .
  demo
  (cd "$work" && env/bin/python -m cutlass_ops info | grep 'the CPU only')
}

failures=0
for case in "${@:-${ALL[@]}}"; do
  rm -rf "$work"/{env,source,dist}
  git clone --quiet "$root" "$work/source"
  set +e
  (set -e; cd "$work/source"; PATH=$work/env/bin:$PATH; "$case") >"$work/$case.log" 2>&1
  status=$?
  set -e
  if ((status)); then failures=$((failures + 1)); fi
  echo "$case: $( ((status)) && echo "FAILED, see $work/$case.log" || echo passed)"
done
exit "$failures"
