#!/bin/sh
# Runs a program on the pretend GPU: run.sh vllm serve ... | run.sh python ...
set -eu
rig=$(dirname "$(readlink -f "$0")")
. "$rig/../env.sh"
keep_to_loopback
# Compiling vLLM and torch to bytecode at every start would double its time.
unset PYTHONDONTWRITEBYTECODE
state=$home/state
lib=$state/lib
export VLLM_CACHE_ROOT="${VLLM_CACHE_ROOT:-$state/vllm}" TRITON_CACHE_DIR="${TRITON_CACHE_DIR:-$state/triton}"
export TORCHINDUCTOR_CACHE_DIR="${TORCHINDUCTOR_CACHE_DIR:-$state/inductor}"
export FLASHINFER_WORKSPACE_BASE="$state" FLASHINFER_NO_DOWNLOAD=1 XDG_CACHE_HOME="$state/cache"
export CUDA_HOME="$state/cuda" MAX_JOBS=2 TORCHINDUCTOR_COMPILE_THREADS=1
export PATH="$venv/bin:$PATH" PYTHONPATH="$rig/plugins${PYTHONPATH:+:$PYTHONPATH}"
export TRITON_LIBCUDA_PATH="$lib" LD_LIBRARY_PATH="$lib${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"
LD_PRELOAD=$lib/libcuda.so.1 exec "$@"
