"""Relax modules as sources."""

from collections.abc import Callable
from typing import Any

import tvm
import tvm_ffi
from tvm import relax
from tvm.ir import GenericConst

from relaxkit.base import tensors
from relaxkit.base.errors import RelaxkitError
from relaxkit.compiler.calling import is_weight
from relaxkit.compiler.sources.origins import Source
from relaxkit.storage.recipes import Ledger

_NAMED = "relaxkit.tensor"


def _map_constants(module: tvm.IRModule, change: Callable[[GenericConst], Any]) -> tvm.IRModule:
    changed = module.clone()
    for var, function in module.functions_items():
        if isinstance(function, relax.Function):
            changed[var] = tvm_ffi.structural_map(function, (GenericConst, change))
    return changed


def take_apart(module: tvm.IRModule) -> Source:
    ledger = Ledger({})

    def by_name(constant: GenericConst) -> GenericConst:
        if not is_weight(constant):
            return constant
        return GenericConst([_NAMED, ledger.describe(constant.value)["name"]], constant.ty)

    graph = tvm.ir.save_json(_map_constants(module, by_name)).encode()
    return Source("relax", graph, ledger.contents, whole=module)


def put_together(source: Source) -> tvm.IRModule:
    def by_value(constant: GenericConst) -> GenericConst:
        if not isinstance(constant.value, tvm_ffi.Array) or list(constant.value)[:1] != [_NAMED]:
            return constant
        data = tensors.borrow(source.tensors[constant.value[1]])
        shape = [int(size) for size in constant.ty.shape.values]
        return GenericConst(tensors.reinterpret(data, shape, str(constant.ty.dtype.dtype)), constant.ty)

    if source.whole is not None:
        return source.whole
    try:
        return _map_constants(tvm.ir.load_json(source.graph.decode()), by_value)
    except (RuntimeError, ValueError, TypeError) as error:
        raise RelaxkitError(f"TVM {tvm.__version__} cannot read the stored Relax module: {error}") from error
