#!/bin/sh
# Installs the official CUDA vLLM and builds the pretend GPU. Needs no GPU, driver or CUDA toolkit.
set -eu
rig=$(dirname "$(readlink -f "$0")")
. "$rig/../env.sh"
need g++ g++ --version

# The packages take minutes, and only constraints.txt decides them.
(
  stamp_file=$home/packages
  begin_install "$rig/constraints.txt"
  pip_install vllm nvidia-cuda-crt pytest
  end_install
)

# The rest takes seconds. Each file is moved into place, since an engine may be running on the old one.
exec 9>"$home/lock"
flock 9
stamp_file=$home/built
stamp=$(cat "$rig/constraints.txt" "$rig/fakecuda.c" "$rig/make_model.py" | sha256sum)
[ "$stamp" != "$(cat "$stamp_file" 2>/dev/null)" ] || exit 0

toolkit=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/nvidia/cu13
lib=$home/state/lib
cuda=$home/state/cuda
new=$home/new
mkdir -p "$lib" "$cuda/lib64" "$new" "$cache/models/llama"
gcc -O2 -Wall -shared -fPIC -I"$toolkit/include" -Wl,-soname,libcuda.so.1 -o "$new/libcuda.so.1" "$rig/fakecuda.c"
mv "$new/libcuda.so.1" "$lib"
for name in libcuda.so libnvidia-ml.so.1; do ln -sf libcuda.so.1 "$lib/$name"; done
# A toolkit layout over the wheels, for FlashInfer's build of its sampler.
for dir in bin include nvvm; do ln -sfn "$toolkit/$dir" "$cuda/$dir"; done
ln -sf "$toolkit/lib/libcudart.so.13" "$cuda/lib64/libcudart.so"
ln -sf "$lib/libcuda.so.1" "$cuda/lib64/libcuda.so"

"$venv/bin/python" "$rig/make_model.py" "$new/llama" 4
mv "$new"/llama/* "$cache/models/llama"
end_install
