import numpy as np
import pytest
import tvm
from tvm import relax

import relaxkit
from relaxkit.tir_kernels.script import SUBROUTINE
from tests.support import HOST, check_onnx, check_relax, onnx_model, operators, rand, relax_module


def model():
    return relax_module(
        lambda _, x: relax.op.nn.relu(relax.op.matmul(x, relax.const(rand(7, 9)))), x=("n", 7)
    )


def test_a_fusion_can_be_switched_off():
    assert check_relax(model(), [rand(3, 7)]).fused == ["fused_linear_relu"]
    assert check_relax(model(), [rand(3, 7)], disable=["FuseLinear"]).fused == []


def test_a_users_pass_runs_before_the_fusions():
    seen = []

    @tvm.transform.module_pass(opt_level=0)
    def look(mod, _):
        seen.extend(operators(mod))
        return mod

    relaxkit.get_pipeline(HOST, extra_passes=[look])(model())
    assert seen == ["matmul", "relu"]


def test_subroutines_stay_private():
    functions = relaxkit.get_pipeline(HOST)(model()).functions.values()
    subroutines = [func for func in functions if SUBROUTINE in func.attrs]
    assert subroutines and not any("global_symbol" in func.attrs for func in subroutines)


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (HOST, {"disable": ["FuseLiner"]}, "cannot disable 'FuseLiner'.*FuseLinear"),
        (HOST, {"precision": "int4"}, "precision must be one of float32"),
        (HOST, {"extra_passes": [relaxkit.passes.FuseFMA]}, "must be called"),
        ("opencl", {}, "llvm and cuda"),
        ("nonsense", {}, "not a TVM target"),
    ],
)
def test_bad_options_are_named(target, options, message):
    with pytest.raises(relaxkit.RelaxkitError, match=message):
        relaxkit.get_pipeline(target, **options)


def test_a_misspelt_anchor_is_named():
    with pytest.raises(relaxkit.RelaxkitError, match="'rleu' is not a Relax operator"):
        relaxkit.passes.fusion("mine", ["nn.relu", "rleu"])


def test_a_shape_is_built_once_unless_a_branch_built_it():
    def count(text):
        graph = onnx_model(f"(float[N,4] x, bool c) => (float[N,4] y) {{ {text} }}")
        check_onnx(graph, *([rand(n, 4), np.array(c)] for n in (1, 3) for c in (False, True)))
        return relaxkit.get_pipeline(HOST)(relaxkit.from_onnx(graph)).script().count("make_shape")

    once = count("y = Softmax(x)")
    assert count("a = Softmax(x)  b = Softmax(a)  y = Softmax(b)") == once
    branches = (
        "then_branch = t () => (float[N,4] p) { p = Softmax(x) }, "
        "else_branch = e () => (float[N,4] q) { q = Neg(x) }"
    )
    assert count(f"a = If<{branches}>(c)  y = Softmax(a)") == 4 * once
