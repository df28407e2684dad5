# Sourced by the scripts beside it. All that they install goes into .venv and .tools.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

fail() {
  echo "$1" >&2
  exit 1
}

# install demo|dev: puts those packages in .venv, and .venv on the PATH.
install() {
  local python=${PYTHON:-python3} wanted
  if [ ! -x .venv/bin/pip ]; then
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
      fail "modelshelf needs Python 3.11 or newer: set PYTHON to one"
    "$python" -m venv .venv
  fi
  wanted=$(cat pyproject.toml scripts/requirements-*.txt | cksum)
  if [ "$(cat ".venv/installed-$1" 2>/dev/null)" != "$wanted" ]; then
    echo "Installing into .venv; with torch, that takes a few minutes." >&2
    .venv/bin/pip install --quiet --requirement "scripts/requirements-$1.txt"
    echo "$wanted" >".venv/installed-$1"
  fi
  PATH=$PWD/.venv/bin:$PATH
}

# Sets MINIO to the server's program, from conda-forge unless it is set already.
install_minio() {
  [ -z "${MINIO:-}" ] || return 0
  MINIO=$PWD/.tools/minio/bin/minio
  [ ! -x "$MINIO" ] || return 0
  local conda
  conda=$(command -v micromamba || command -v mamba || command -v conda) ||
    fail "MinIO comes from conda-forge: install micromamba, or set MINIO to a minio program"
  "$conda" create --quiet --yes --prefix "$PWD/.tools/minio" \
    --override-channels --channel conda-forge minio-server
}
