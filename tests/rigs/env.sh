# Shared by the engine rigs' scripts, which set `rig` to their own folder first.
cache=${GLOWPLUG_CACHE:-$HOME/.cache/glowplug}
home=$cache/${rig##*/}
venv=$home/venv
stamp_file=$home/installed

# The exit code 3 tells the tests that this machine cannot run the rig.
unsupported() { echo "$*" >&2; exit 3; }

# Ends the script if the rig was installed from these very files. Otherwise makes an empty environment.
begin_install() {
  [ "$(uname -sm)" = "Linux x86_64" ] || unsupported "The engine rigs need Linux on x86-64."
  mkdir -p "$home"
  exec 9>"$home/lock"
  flock 9
  stamp=$(cat "$@" | sha256sum)
  [ "$stamp" != "$(cat "$stamp_file" 2>/dev/null)" ] || exit 0
  echo "Installing the ${rig##*/} rig in $home"
  rm -rf "$venv" "$stamp_file"
  tools=$rig/../../../.venv/bin
  "$tools/uv" venv -q --python "$tools/python" "$venv"
}

pip_install() { "$tools/uv" pip install -q --system-certs --python "$venv/bin/python" -c "$rig/constraints.txt" "$@"; }

end_install() { echo "$stamp" >"$stamp_file"; }

# need PACKAGE TEST...: install the Debian package unless the test passes.
need() {
  package=$1; shift
  ! "$@" >/dev/null 2>&1 || return 0
  [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null || unsupported "Install $package, then try again."
  apt-get -qq update
  DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 install --no-install-recommends "$package"
}

keep_to_loopback() {
  export VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo
  export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1
}
