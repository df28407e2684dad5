# Sourced by the scripts beside it. All that they install goes into .venv and .tools, but for
# Debian's packages.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

fail() {
  echo "$1" >&2
  exit 1
}

# install demo|dev|outside: puts those packages in .venv, and .venv on the PATH.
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

# install_apart NAME PACKAGE...: for packages that pin other versions than .venv has.
install_apart() {
  local home=.tools/$1 wanted
  wanted=$({ echo "$@"; cat pyproject.toml; } | cksum)
  [ "$(cat "$home/installed" 2>/dev/null)" != "$wanted" ] || return 0
  python -m venv "$home"
  "$home/bin/pip" install --quiet "${@:2}"
  echo "$wanted" >"$home/installed"
}

# With the libraries that the tests save their models with. OpenTelemetry's packages are pinned
# because they fit only those of their own release, which pip cannot always find.
install_mlserver() {
  install_apart mlserver mlserver{,-sklearn,-lightgbm}==1.7.1 uvloop==0.21.0 \
    opentelemetry-instrumentation-{fastapi,grpc}==0.65b0 \
    opentelemetry-{sdk,exporter-otlp-proto-grpc}==1.44.0 \
    $(grep -ohE '^(scikit-learn|lightgbm|pandas|xgboost-cpu)==[0-9.]+' scripts/requirements-{demo,dev}.txt)
  .tools/mlserver/bin/pip install --quiet --no-deps mlserver-xgboost==1.7.1 # It would bring CUDA.
}

# install_program VARIABLE PROGRAM PACKAGE...: sets the variable to the program's path, from
# conda-forge unless it is set already.
install_program() {
  [ -z "${!1:-}" ] || return 0
  local prefix=$PWD/.tools/$2 conda
  export "$1=$prefix/bin/$2"
  [ ! -x "${!1}" ] || return 0
  conda=$(command -v micromamba || command -v mamba || command -v conda) ||
    fail "$2 comes from conda-forge: install micromamba, or set $1 to that program"
  "$conda" create --quiet --yes --prefix "$prefix" --override-channels --channel conda-forge "${@:3}"
}

# install_on_path PROGRAM PACKAGE...: the same, with the program and its fellows first on the PATH.
install_on_path() {
  local FOUND=
  install_program FOUND "$@"
  PATH=$(dirname "$FOUND"):$PATH
}

# install_from_debian PROGRAM: from the package of that name, unless the machine has it.
install_from_debian() {
  ! command -v "$1" >/dev/null || return 0
  command -v apt-get >/dev/null || fail "the tests need $1: install it"
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "$1" >/dev/null
}

# install_node_program VARIABLE PROGRAM PACKAGE: the same, from npm.
install_node_program() {
  [ -z "${!1:-}" ] || return 0
  command -v npm >/dev/null || install_on_path npm nodejs
  export "$1=$PWD/.tools/$2/node_modules/.bin/$2"
  [ -x "${!1}" ] || npm install --silent --no-audit --no-fund --prefix "$PWD/.tools/$2" "$3"
}
