#!/bin/sh
# Create .venv with the Python in .python-version, unless a working one exists. Run in the repository root.
set -u
version=$(cat .python-version)

# Run the interpreter: a pyenv shim can be on PATH and still fail.
has_required_version() {
    [ "$("$1" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null)" = "$version" ]
}

create_venv() {
    has_required_version "$1" && "$1" -c 'import ensurepip' 2>/dev/null && rm -rf .venv && "$1" -m venv .venv
}

# Outside the repository, where .python-version cannot point a pyenv shim at a missing version.
install_uv() (
    cd "$temporary_directory" && "$1" -m venv --clear . && bin/python -m pip install uv
) >/dev/null 2>&1

# Call the function $1 with each executable named $2 on PATH, until one call succeeds.
search_path() (
    IFS=:
    set -f
    for directory in $PATH; do
        [ -x "$directory/$2" ] && "$1" "$directory/$2" && return
    done
    return 1
)

create_venv_with_uv() {
    "$1" python install --no-bin "$version" >/dev/null 2>&1 &&
        create_venv "$("$1" python find --system --managed-python "$version" 2>/dev/null)"
}

# bin/pip is missing if creation was interrupted, and fails if the repository has moved.
[ -f .venv/pyvenv.cfg ] && has_required_version .venv/bin/python && .venv/bin/pip --version >/dev/null 2>&1 && exit

create_venv "${PYTHON:-}" && exit
search_path create_venv "python$version" && exit
search_path create_venv python3 && exit
search_path create_venv_with_uv uv && exit

temporary_directory=$(mktemp -d) || exit
trap 'rm -rf "$temporary_directory"' EXIT
search_path install_uv python3 && create_venv_with_uv "$temporary_directory/bin/uv" && exit

echo "Python $version was not found, and uv could not download it: install Python $version with its venv module." >&2
exit 1
