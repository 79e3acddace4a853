"""An embedding table is held packed if its format is narrow, or if it is a model's output layer too."""

from relaxkit.passes.core.graph import Expr, require
from relaxkit.passes.core.views import Traced, whole
from relaxkit.passes.lower.cpu.linear import constant_matrix
from relaxkit.passes.lower.cpu.precision import exact_format, integer_format
from relaxkit.passes.lower.site import Site
from relaxkit.passes.patterns.quantized import Scaled, is_row_lookup
from relaxkit.tir_kernels.cpu.embedding import packed_lookup
from relaxkit.tir_kernels.cpu.machine import Machine


def lower_tied_embedding(site: Site) -> Expr:
    node, machine = site.call_node, Machine.of(site.target)
    require(is_row_lookup(node), "it is not a checked lookup of float32 rows")
    table, indices = node.args
    if scaled := Scaled.read(site.graph, table, transposed=True):
        fmt, matrix = integer_format(machine, scaled)
    else:
        require(table.op == "constant", "the general schedule serves a plain lookup")
        fmt = exact_format(machine, table.array)
        tied = site.precision == "float32" and any(user.op == "function" for user in table.users)
        require(tied or fmt.word != "float32", "the general schedule serves a plain lookup")
        matrix = constant_matrix(Traced(table, whole(table).swap_last_axes(), (node,)))
    # The same bytes as the linear layer's weights, so the program holds them once.
    spec = fmt, *table.shape, indices.shape, indices.dtype
    return site.call(packed_lookup, *spec, args=[fmt.pack(matrix), indices])
