#!/usr/bin/env bash
# pack.sh WHEEL ARCHIVE: packs what a GPU machine without Rust or a network needs.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT

bundle=$staging/offramp-gpu-bundle
mkdir -p "$bundle/tests"
cp "$1" "$root"/benches/gpu/{run.sh,llama.py} "$bundle"
cp -r "$root"/tests/{*.py,deepspeed_checkpoints} "$bundle/tests"
rm -f "$bundle/tests/test_card.py" # It starts the simulated card, which stays behind.
tar -czf "$2" -C "$staging" offramp-gpu-bundle
du -h "$2"
