# shellcheck shell=bash
# What both emulation scripts need. They source this file, which leaves them in the crate's folder.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

fail() {
    echo "$(basename "$0"): $*" >&2
    exit 1
}

# Each argument is NEED=PACKAGE, where NEED is a command or an absolute path.
require() {
    local pair need missing=()
    for pair in "$@"; do
        need=${pair%%=*}
        [[ $need == /* && -e $need ]] || command -v "$need" >/dev/null || missing+=("${pair#*=}")
    done
    ((${#missing[@]} == 0)) || fail "install these Debian packages first: ${missing[*]}"
}

# Prints a folder under cargo's target directory that is kept between runs.
cache_folder() {
    local target
    target=$(cargo metadata --format-version 1 --no-deps | grep -o '"target_directory":"[^"]*"' | cut -d '"' -f 4)
    mkdir -p "$target/emulate/$1"
    echo "$target/emulate/$1"
}

# Fails unless the tests' output in file $2 shows that instruction set $1 ran.
require_executed() {
    grep -q "executed $1" "$2" || fail "the tests never executed $1"
    echo "The tests passed on $1."
}
