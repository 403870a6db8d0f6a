#!/usr/bin/env bash
# pack.sh WHEEL ARCHIVE: packs what a GPU machine without Rust or a network needs.
set -euo pipefail
root=$(cd "$(dirname "$0")/../.." && pwd)
staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT

bundle=$staging/offramp-gpu-bundle
mkdir "$bundle"
cp -r "$1" "$root"/benches/gpu/{run.sh,pytest.ini,bundle} "$root/tests" "$bundle"
rm "$bundle"/tests/card/test_{bundle,card}.py # They need the checkout.
git -C "$root" describe --always --dirty >"$bundle/COMMIT" || echo unknown >"$bundle/COMMIT"
tar -czf "$2" -C "$staging" --exclude __pycache__ offramp-gpu-bundle
du -h "$2"
