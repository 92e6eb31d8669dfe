#!/bin/sh
# Build .venv from requirements.lock, or do nothing if it is up to date: `make setup`.
set -eu
cd -P "$(dirname "$0")/.."

venv=$PWD/.venv
finished=$venv/setup.finished
unfinished=$venv/setup.unfinished
log=$venv/setup.log

say() { printf '%s\n' "$@" >&2; }
fail() { say "$@"; exit 1; }

# coincurve, which libp2p pins, has no wheel for Python 3.14.
is_supported() {
    "$1" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))' 2>/dev/null
}

has_venv_module() { "$1" -c 'import ensurepip, venv' 2>/dev/null; }

identify() { "$1" -c 'import sys; print(sys.base_prefix, sys.version)' 2>/dev/null; }

fingerprint() { { pwd; cat requirements.lock pyproject.toml scripts/setup.sh; } | cksum; }

# A folder that was moved or copied holds scripts that still name the old path.
venv_is_usable() {
    [ ! -e "$unfinished" ] && [ -x "$venv/bin/python" ] &&
        grep -qF "$venv/" "$venv/bin/pip" 2>/dev/null &&
        is_supported "$venv/bin/python" &&
        { [ -z "${PYTHON:-}" ] || [ "$(identify "$PYTHON")" = "$(identify "$venv/bin/python")" ]; }
}

find_python() {
    if [ -n "${PYTHON:-}" ]; then set -- "$PYTHON"; else set -- python3 python3.13 python3.12 python3.11 python; fi
    incomplete=
    for candidate; do
        is_supported "$candidate" || continue
        if has_venv_module "$candidate"; then
            printf '%s\n' "$candidate"
            return
        fi
        incomplete=$candidate
    done
    if [ -n "$incomplete" ]; then
        version=$("$incomplete" -c 'import sys; print("%d.%d" % sys.version_info[:2])')
        fail "$incomplete cannot make virtual environments. On Debian or Ubuntu, run:" \
            "    sudo apt-get install python$version-venv"
    fi
    fail "peertune needs Python 3.11, 3.12 or 3.13, and found none (tried: $*)." \
        "Install one, or name it: make setup PYTHON=/path/to/python3.13"
}

explain_failure() {
    say "" "Set-up failed. The end of $log:" ""
    tail -n 15 "$log" >&2
    say ""
    if grep -q "No space left on device" "$log"; then
        say "The disk is full. torch with CUDA needs about 10 GB while it installs."
    elif grep -q "Retrying (Retry" "$log"; then
        say "pip could not reach its package index. Check the network, then run make again."
    elif grep -q "No matching distribution found for torch" "$log"; then
        say "torch needs Linux with glibc 2.28 or later, or a recent macOS on Apple silicon."
    elif grep -qE "Failed building wheel|metadata-generation-failed" "$log"; then
        say "A package has no wheel for this machine, and could not be compiled. Run:"
        case $(uname -s) in
        Darwin) say "    xcode-select --install; brew install gmp" ;;
        *) say "    sudo apt-get install build-essential python3-dev libgmp-dev" ;;
        esac
    fi
    exit 1
}

pip_install() {
    "$venv/bin/python" -m pip install --disable-pip-version-check --no-input --progress-bar off \
        --no-compile "$@" >>"$log" 2>&1 || explain_failure
}

# A GPU build of torch brings its own Triton, which must stay. Triton is built only for Linux.
triton_for_tests() {
    [ "$(uname -s)" = Linux ] || return 0
    grep -qi '^Requires-Dist:.*triton' "$venv"/lib/*/site-packages/torch-*.dist-info/METADATA ||
        grep -o 'triton==[0-9.]*' pyproject.toml
}

# pip would do this on one core. Some packages ship files that are not meant to compile.
# What is seldom imported, such as most of transformers' models, is compiled when it first is.
seldom='/site-packages/(.*/tests/|transformers/models/(?!auto/)|openai/|torch/testing/|fontTools/|mypyc?/)'
compile() { "$venv/bin/python" -m compileall -qq -x "$seldom" "$@" || true; }

if venv_is_usable; then
    [ "$(cat "$finished" 2>/dev/null)" != "$(fingerprint)" ] || exit 0
    say "Updating .venv (log: .venv/setup.log)"
else
    python=$(find_python)
    # The interpreter outside any active environment, since that may be the one being replaced.
    python=$("$python" -c 'import sys; print(sys._base_executable)')
    say "Creating .venv with $("$python" -V). This takes a few minutes, once (log: .venv/setup.log)"
    "$python" -m venv --clear "$venv"
fi

# An interrupted pip can leave half a package that looks installed, so the next run starts afresh.
rm -f "$finished"
: >"$unfinished"
: >"$log"
wanted=$(fingerprint)

say "[1/3] torch (several GB where it comes with CUDA)"
pip_install --constraint requirements.lock torch
compile "$venv"/lib/*/site-packages/torch "$venv"/lib/*/site-packages/sympy &
say "[2/3] the other pinned packages"
pip_install --no-deps --requirement requirements.lock $(triton_for_tests)
say "[3/3] peertune"
pip_install --no-deps --no-build-isolation --editable .
wait
compile -j 0 "$venv/lib" bootstrap contracts node protocol

printf '%s\n' "$wanted" >"$finished"
rm "$unfinished"
