"""A language model's embedding table is often its output layer too. It is then held once, packed."""

from relaxkit.base import weight_transforms
from relaxkit.base.weights import derive
from relaxkit.passes.core.graph import Expr, require
from relaxkit.passes.core.views import Traced, whole
from relaxkit.passes.lower.cpu.linear import constant_matrix
from relaxkit.passes.lower.site import Site
from relaxkit.tir_kernels.cpu.arithmetic import Arithmetic
from relaxkit.tir_kernels.cpu.embedding import packed_lookup
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.cpu.micro import Tile


def lower_tied_embedding(site: Site) -> Expr:
    node = site.call_node
    table, indices = node.args[0], node.args[-1]
    tied = table.op == "constant" and any(user.op == "function" for user in table.users)
    require(tied and site.precision == "float32", "the general schedule serves a plain lookup")
    rows = (
        len(node.args) == 2 and len(table.shape) == 2 and node.attrs.axis == 0 and node.attrs.mode == "fast"
    )
    require(rows and table.dtype == "float32", "it is not a checked lookup of float32 rows")
    # The same bytes as the linear layer's weights, so the program holds them once.
    width = Tile.fitting(Arithmetic(Machine.of(site.target)), table.shape[0]).width
    matrix = constant_matrix(Traced(table, whole(table).swap_last_axes(), (node,)))
    packed = derive(weight_transforms.interleave_panels, matrix, width=width)
    return site.call(packed_lookup, *table.shape, width, indices.shape, indices.dtype, args=[packed, indices])
