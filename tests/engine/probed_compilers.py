"""Runs on the pretend GPU: builds one kernel with each compiler, and checks that the probe names it."""

import cutlass.cute as cute
import flashinfer
import probe
import tilelang
import tilelang.language as tl
import torch
from vllm.third_party import deep_gemm


def empty(*shape, dtype=torch.float32):
    return torch.empty(*shape, device="cuda", dtype=dtype)


def with_inductor():
    torch.compile(lambda x: x.sin() + 1)(empty(99))


def with_flashinfer():
    flashinfer.sampling.sampling_from_probs(empty(2, 99))


def with_tilelang():
    @tl.prim_func
    def fill(out: tl.Tensor((128,), "float32")):
        with tl.Kernel(1, threads=128):
            for i in tl.Parallel(128):
                out[i] = 1

    tilelang.compile(fill, target="cuda")(empty(128))


def with_deep_gemm():
    matrix = empty(128, 512, dtype=torch.float8_e4m3fn)
    deep_gemm.fp8_gemm_nt(
        (matrix, empty(128, 4)), (matrix, empty(1, 4)), empty(128, 128, dtype=torch.bfloat16)
    )


def with_cute():
    @cute.jit
    def greet():
        cute.printf("hello")

    cute.compile(greet)


for build, key, name in [
    (with_inductor, "driver_loads", "triton_poi_fused"),
    (with_flashinfer, "libraries", "sampling.so"),
    (with_tilelang, "driver_loads", "fill_kernel"),
    (with_cute, "compiles", "CuTe DSL"),
    (with_deep_gemm, "driver_loads", "sm90_fp8_gemm"),
]:
    before = len(probe.Probe().probe_read()[key])
    build()
    new = probe.Probe().probe_read()[key][before:]
    assert any(name in each for each in new), (build.__name__, new)
