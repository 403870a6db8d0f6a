#!/usr/bin/env bash
# Runs the CUDA tests and the benchmark from an unpacked bundle. It installs nothing.
# With --smoke it runs their CPU stand-ins instead, to test the bundle itself.
set -uo pipefail
cd "$(dirname "$0")"
python=${PYTHON:-python3}
export PYTHONPATH=$PWD/site HF_HUB_OFFLINE=1

cases=cuda
if [[ ${1:-} == --smoke ]]; then
    cases=mirrored
elif ! "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    echo "PyTorch finds no CUDA device" >&2
    exit 1
fi

status=0
"$python" -m zipfile --extract offramp-*.whl site || exit
# 220 s here and 80 s for each of three contenders keep the whole under 8 minutes.
timeout 220 "$python" -m pytest tests -q --tb=short -k "$cases" || status=1
"$python" llama.py "$@" || status=1
exit $status
