#!/usr/bin/env bash
# conda.sh PREFIX SPEC...: install conda-forge packages in PREFIX, unless they are there. Needs no root.
set -euo pipefail
rig=$(dirname "$(realpath "$0")")
prefix=$1; shift
mkdir -p "$(dirname "$prefix")"; exec 9>"$prefix.lock"; flock 9
[[ $(cat "$prefix/.specs" 2>/dev/null) != "$*" ]] || exit 0
echo "Installing $* from conda-forge" >&2
"$rig/../../../.venv/bin/python" "$rig/conda_install.py" "$prefix" "$@"
echo "$*" >"$prefix/.specs"
