"""Add a fusion and a kernel from outside the package: x / sqrt(sum(x * x)) along rows, as one kernel."""

import numpy as np
import onnx.parser
from tvm import s_tir
from tvm.script import tirx as T

import relaxkit
from relaxkit.debug import check_kernel, explain
from relaxkit.passes import Match, Refusal, fusion, register_kernel


@fusion("unit_rows", anchors=["divide"])
def FuseUnitRows(graph, divide):
    """Says what is legal, for any target. relaxkit itself refuses if an intermediate is needed elsewhere."""
    x, root = divide.args
    if root.op != "sqrt" or (total := root.args[0]).op != "sum":
        return None
    squares = total.args[0]
    if squares.op != "multiply" or squares.args != [x, x]:
        return None
    axes = [x.axis(axis) for axis in total.attrs.axis or []]
    if axes != [len(x.shape) - 1] or not total.attrs.keepdims:
        raise Refusal(f"{total.name!r} is not a sum along the last axis that keeps it")
    return Match("unit_rows", [squares, total, root, divide])


def unit_rows(rows, width):
    """`rows` is a number or a symbolic dimension."""

    @T.prim_func(s_tir=True)
    def kernel(x: T.Buffer((rows, width), "float32"), out: T.Buffer((rows, width), "float32")):
        T.func_attr({"tirx.noalias": True})
        total = T.sblock_alloc_buffer((rows,), "float32")
        for i, k in T.grid(rows, width):
            with T.sblock("total"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    total[vi] = T.float32(0)
                total[vi] += x[vi, vk] * x[vi, vk]
        for i, j in T.grid(rows, width):
            with T.sblock("scale"):
                vi, vj = T.axis.remap("SS", [i, j])
                out[vi, vj] = x[vi, vj] / T.sqrt(total[vi])

    return kernel


def row_by_row(sch):
    """Scale each row while it is still in the cache."""
    row, column = sch.get_loops(sch.get_sblock("scale"))
    sch.compute_at(sch.get_sblock("total"), row)
    sch.vectorize(sch.split(column, [None, 8])[1])
    sch.parallel(row)


def unit_rows_kernel(rows, width):
    sch = s_tir.Schedule(unit_rows(rows, width))
    row_by_row(sch)
    # Without this mark, relaxkit would give the kernel its own general schedule.
    return sch.mod["main"].with_attr("tirx.is_scheduled", True)


@register_kernel("unit_rows")
def lower_unit_rows(site):
    """Says what pays on a CPU. After a refusal, TVM compiles the operators as usual."""
    site.require_dtype("float32")
    x = site.find("divide").args[0]
    if len(x.shape) != 2 or not isinstance(x.shape[1], int):
        raise Refusal("the kernel needs a matrix of fixed width")
    return site.call(unit_rows_kernel, *x.shape, args=[x])


def reference(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


check = check_kernel(unit_rows(5, 20), reference, row_by_row)
assert check, check

source = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17]>
    embed (float[batch, 64] x) => (float[batch, 64] y) <int64[1] last = {-1}> {
        squares = Mul(x, x)
        total = ReduceSum(squares, last)
        root = Sqrt(total)
        y = Div(x, root)
    }""")
report = explain(source, extra_passes=[FuseUnitRows()])
print(report)
assert [fused.kernels for fused in report.fusions] == [("unit_rows_kernel",)]

model = relaxkit.compile(source, extra_passes=[FuseUnitRows()])
x = np.random.default_rng(0).standard_normal((100, 64), np.float32)
np.testing.assert_allclose(model.run({"x": x})[0], reference(x), rtol=1e-5)
