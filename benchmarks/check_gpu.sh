#!/usr/bin/env bash
# On a machine with a CUDA device: test every GPU path against the oracle, then benchmark it.
# Arguments are passed to run.py, for example --vectors embeddings.npy.
set -euo pipefail
cd "$(dirname "$0")/.."

python -c "import torch, triton; assert torch.cuda.is_available(), 'PyTorch detects no CUDA device'"
python -m pytest -n 8 -k "torch or triton or cuda or test_devices or test_gpu_bounds" \
    tests/engine/test_{search_oracle,devices}.py tests/kernels/test_{error,gpu}_bounds.py \
    tests/vectors/test_tensor_{formulas,gradients}.py
COSTHETA_TRITON=1 python benchmarks/run.py gpu gpu_sizes gpu_hard tensors "$@"
