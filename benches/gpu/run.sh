#!/usr/bin/env bash
# Runs the CUDA tests and the race from an unpacked bundle. It installs nothing. See --help.
set -euo pipefail
here=$(dirname "$(realpath "$0")")
python=${PYTHON:-python3}

rm -rf "$here/site"
"$python" -m zipfile --extract "$here"/offramp-*.whl "$here/site"
export PYTHONPATH=$here/site:$here${PYTHONPATH:+:$PYTHONPATH}
exec "$python" -m bundle "$@"
