# shellcheck shell=bash
# Sourced by the other scripts.

PATH=$PATH:/usr/sbin:/sbin

# Takes COMMAND:PACKAGE pairs, and installs the Debian package of each command that is missing.
need() {
    local pair missing=() elevate=()
    for pair in "$@"; do
        command -v "${pair%%:*}" >/dev/null || missing+=("${pair#*:}")
    done
    ((${#missing[@]})) || return 0
    if ! command -v apt-get >/dev/null; then
        echo "Install the equivalent of these Debian packages, then run this again: ${missing[*]}" >&2
        return 1
    fi
    ((EUID == 0)) || elevate=(sudo)
    "${elevate[@]}" apt-get update -qq
    "${elevate[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
    # Debian starts what it installs. The scripts start their own, on loopback.
    [[ -d /run/systemd/system ]] || return 0
    for pair in etcd-server:etcd prometheus:prometheus openssh-server:ssh postgresql:postgresql; do
        [[ " ${missing[*]} " != *" ${pair%:*} "* ]] || "${elevate[@]}" systemctl disable --now --quiet "${pair#*:}"
    done
}

# Installs the tools in a requirements file into a Python environment of their own. Takes its directory and the file.
need_python_tools() {
    need python3:python3
    python3 -c 'import ensurepip' 2>/dev/null || need python3-venv:python3-venv
    [[ -x $1/bin/pip ]] || python3 -m venv "$1"
    "$1/bin/pip" install --quiet --disable-pip-version-check -r "$2"
}
