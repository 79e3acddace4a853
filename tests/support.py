"""Small graphs, built through the pipeline and compared with an independent result."""

import dataclasses
import platform
import re

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
import tvm
from tvm import relax

import relaxkit
from relaxkit.passes.core.record import recording
from relaxkit.tir_kernels.cpu.machine import Machine

HOST = relaxkit.host_target()
AVX2 = tvm.target.Target({"kind": "llvm", "mcpu": "x86-64-v3"}) if platform.machine() == "x86_64" else None
SSE = tvm.target.Target({"kind": "llvm", "mcpu": "x86-64"}) if AVX2 else None
needs_avx2 = pytest.mark.skipif("avx2" not in Machine.of(HOST).features, reason="this CPU has no AVX2")
TARGETS = [pytest.param(HOST, id="host")]
if AVX2 and Machine.of(AVX2) != Machine.of(HOST):  # Otherwise the kernels are the same.
    TARGETS.append(pytest.param(AVX2, id="avx2", marks=needs_avx2))
ALL_TARGETS = [*TARGETS, pytest.param(SSE, id="sse", marks=needs_avx2)]


def rand(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def onnx_model(text, opset=20, **constants):
    """Parse a graph. Keywords become initializers; Python floats are float32."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1]>'
    model = onnx.parser.parse_model(f"{header} g {text}")
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def relax_module(body, **params):
    """main(**params) = body(*params) in one DataflowBlock. A parameter is a shape, or (shape, dtype)."""
    names, variables = {}, []
    for name, spec in params.items():
        shape, dtype = spec if spec and isinstance(spec[0], tuple) else (spec, "float32")
        dims = [names.setdefault(d, tvm.tirx.Var(d, "int64")) if isinstance(d, str) else d for d in shape]
        variables.append(relax.Var(name, relax.TensorType(dims, dtype)))
    builder = relax.BlockBuilder()
    with builder.function("main", variables):
        with builder.dataflow():
            result = builder.emit_output(body(builder.emit, *variables))
        builder.emit_func_output(result)
    return builder.get()


def calling_a_general_kernel():
    """3 * concat(x, x), of which a kernel for any length `n` computes a part."""
    vector = tvm.te.placeholder([tvm.tirx.Var("n", "int64")])
    double = tvm.te.create_prim_func([vector, tvm.te.compute(vector.shape, lambda i: vector[i] * 2)])

    def body(emit, x):
        joined = emit(relax.op.concat([x, x]))
        kernel = relax.BlockBuilder.current().add_func(double.without_attr("global_symbol"), "double")
        return emit(relax.call_tir(kernel, [joined], joined.ty)) + joined

    return relax_module(body, x=("m",))


def close(found, wanted, tolerance=1e-5):
    """Equal within a share of the largest value, with NaNs and infinities in the same places."""
    assert found.shape == wanted.shape and found.dtype == wanted.dtype
    scale = np.abs(wanted[np.isfinite(wanted)].astype(np.float64)).max(initial=0)
    np.testing.assert_allclose(found, wanted, rtol=0, atol=tolerance * scale)


def runner(executable):
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]

    def run(*arrays):
        result = main(*map(tvm.runtime.tensor, arrays))
        return [t.numpy() for t in ([result] if isinstance(result, tvm.runtime.Tensor) else result)]

    return run


@dataclasses.dataclass
class Built:
    """A program, and what the passes decided on the way."""

    run: object
    decisions: list

    def _details(self, outcome):
        return [decision.detail for decision in self.decisions if decision.outcome == outcome]

    @property
    def fused(self):
        """Names of the sub-functions, without their serial numbers."""
        return [re.sub(r"\d+$", "", name) for name in self._details("fused")]

    @property
    def kernels(self):
        return self._details("lowered")

    @property
    def reasons(self):
        return " | ".join(self._details("refused") + self._details("declined"))


def build(mod, target=HOST, **options):
    with recording() as decisions:
        executable = relax.build(mod, target, relax_pipeline=relaxkit.get_pipeline(target, **options))
    return Built(runner(executable), decisions)


def oracle(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [value.name for value in session.get_inputs()]
    return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))


def _compare(built, reference, feeds, tolerance):
    assert feeds
    for feed in feeds:
        for found, wanted in zip(built.run(*feed), reference(*feed), strict=True):
            close(found, wanted, tolerance)
    return built


def check_onnx(model, *feeds, tolerance=1e-5, **options):
    """Build once, and compare with ONNX Runtime on each feed, a list of the inputs."""
    return _compare(build(relaxkit.from_onnx(model), **options), oracle(model), feeds, tolerance)


def check_relax(mod, *feeds, tolerance=1e-5, **options):
    """Build once, and compare with stock TVM, which fuses nothing."""
    return _compare(build(mod, **options), runner(relax.build(mod, "llvm")), feeds, tolerance)


def apply(mod, *passes):
    """Run passes alone. Returns the module, which must be well formed, and their decisions."""
    with recording() as decisions:
        mod = tvm.transform.Sequential(list(passes))(mod)
    relax.analysis.well_formed(mod)
    return mod, Built(None, decisions)


def operators(mod):
    """What `main` calls, in order."""
    values = [binding.value for block in mod["main"].body.blocks for binding in block.bindings]
    calls = [value.op for value in values if isinstance(value, relax.Call)]
    return [op.name_hint if isinstance(op, tvm.ir.GlobalVar) else op.name.rpartition(".")[2] for op in calls]
