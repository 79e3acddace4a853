"""What nvcc makes of the kernels; and the timing script, as far as it can be judged without timing."""

import json

import pytest

from benchmarks import cuda_resources, cuda_speed, timing
from benchmarks.cuda_resources import ARCHITECTURES, KERNELS, usages
from relaxkit.tir_kernels.cuda.builder import Kernel, store
from relaxkit.tir_kernels.cuda.threads import launch, loop, registers


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize("name", KERNELS)
def test_nvcc_compiles_each_kernel_without_spills(nvcc, name, arch):
    found = list(usages(KERNELS[name](), arch))
    assert found
    assert all(usage.registers > 0 and usage.local_bytes == 0 for usage in found), found


def test_local_memory_is_noticed(nvcc):
    with Kernel() as kernel:
        x, out = kernel.input("x", (256,), "int32"), kernel.output("out", (256,), "int32")
        with launch(1, 32) as (_, thread):
            table = registers("table", 256, "int32")
            with loop(256) as i:
                store(table, i, x[i])
            store(out, thread, table[x[thread]])
    (usage,) = usages(kernel.module, "sm_80")
    assert usage.local_bytes >= 1024


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("model", ["minilm", "distilgpt2", "vit", "resnet50"])
def test_nvcc_compiles_the_suite_without_spills(nvcc, model, precision):
    assert cuda_resources.model_rows(model, precision)[0]["Spilled (bytes)"] == 0


@pytest.mark.parametrize("only", [["softmax", "2 rows"], pytest.param([""], marks=pytest.mark.slow)])
def test_the_timing_script_checks_results_and_reports(gpu, only, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "RESULTS", tmp_path)
    cuda_speed.main([*only, "--side=64", "--no-models", "--queue=1", "--rounds=1", "--seconds=0"])
    rows = json.loads((tmp_path / "cuda-speed.json").read_text())["rows"]
    assert len(rows) >= 3
    assert all(row["× dlight"] > 0 for row in rows)
