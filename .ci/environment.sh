# environment NAME [EXTRAS [PIP_ARGUMENT...]]
# Print the path of a virtual environment in the checkout that has the checkout installed.
# It is made, or brought up to date, whenever what it should hold has changed.
environment() {
    local root home extras=${2:-} wanted
    root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
    home=$root/$1
    wanted="$home $* $(cat "$root/pyproject.toml" "$root/.ci/requirements.txt" | cksum)"
    if [[ ! -f $home/.installed || $(<"$home/.installed") != "$wanted" ]]; then
        echo "Setting up $1 ..." >&2
        "${PYTHON:-python3}" -m venv "$home" >&2 || return
        "$home/bin/python" -m pip install --quiet --editable "$root$extras" "${@:3}" >&2 || return
        echo "$wanted" >"$home/.installed"
    fi
    echo "$home"
}
