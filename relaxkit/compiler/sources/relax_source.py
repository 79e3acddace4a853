"""Relax modules as sources."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax
from tvm.ir import GenericConst

from relaxkit.base import tensors
from relaxkit.base.errors import RelaxkitError
from relaxkit.compiler.calling import is_weight
from relaxkit.compiler.sources.source import Source
from relaxkit.passes.core.modules import relax_functions
from relaxkit.passes.lower.lift import is_transform
from relaxkit.storage.ledger import Ledger
from relaxkit.storage.weights import Named

Params = Mapping[str, Any] | Sequence[Any]

_NAMED = "relaxkit.tensor"


def _map_constants(module: tvm.IRModule, change: Callable[[GenericConst], Any]) -> tvm.IRModule:
    changed = module.clone()
    for var, function in relax_functions(module).items():
        changed[var] = tvm_ffi.structural_map(function, (GenericConst, change))
    return changed


def with_entry(module: tvm.IRModule, entry: str | None = None, params: Params | None = None) -> tvm.IRModule:
    """The module with its entry named "main", and `params` bound to that function's weights."""
    functions = {var.name_hint: f for var, f in relax_functions(module).items()}
    public = [name for name, f in functions.items() if "global_symbol" in f.attrs] or list(functions)
    # `nn.Module.export_tvm` adds `_initialize_effect`.
    choices = sorted(name for name in public if not is_transform(name) and not name.startswith("_"))
    if entry is None:
        entry = choices[0] if len(choices) == 1 and "main" not in functions else "main"
    if entry not in functions:
        advice = f": choose one of {', '.join(choices)} with entry=" if choices else ""
        raise RelaxkitError(f"the module has no Relax function named {entry}{advice}")
    if entry == "main" and params is None and not any(map(is_transform, functions)):
        return module
    # A model has one function to call. The others stay if it calls them.
    module, main = module.clone(), relax.utils.copy_with_new_vars(functions[entry])
    for name, function in functions.items():
        module[name] = function.without_attr("global_symbol")
    if entry != "main" and "main" in module:
        if any(
            var.name_hint == "main" for f in functions.values() for var in relax.analysis.all_global_vars(f)
        ):
            raise RelaxkitError(f"{entry} cannot be the entry of a module that calls a function named main")
        del module["main"]
    module["main"] = (main if params is None else _bound(main, params)).with_attr("global_symbol", "main")
    return relax.transform.DeadCodeElimination(["main"])(module)


def _bound(main: relax.Function, params: Params) -> relax.Function:
    weights = list(main.params)[int(main.attrs.get("num_input", 0)) :]
    if isinstance(params, Mapping):
        named = {param.name: param for param in main.params}
        if unknown := [name for name in params if name not in named]:
            raise RelaxkitError(f"params names {unknown[0]!r}, and the parameters are {list(named)}")
        values = {named[name]: _constant(name, named[name].ty, value) for name, value in params.items()}
    elif len(weights) == 1 and isinstance(weights[0].ty, relax.TupleType):
        values = {weights[0]: _constant(weights[0].name, weights[0].ty, params)}
    elif "num_input" not in main.attrs:
        raise RelaxkitError("the function has no num_input to say which are weights: give params by name")
    elif len(params) != len(weights):
        raise RelaxkitError(f"the function takes {len(weights)} weights, and params holds {len(params)}")
    else:
        values = {w: _constant(w.name, w.ty, value) for w, value in zip(weights, params, strict=True)}
    return main.bind_params(values).without_attr("num_input")


def _constant(name: str, ty: Any, value: Any) -> Any:
    """A copy, so that the model does not change with the caller's array."""
    if isinstance(ty, relax.TupleType):
        if len(value) != len(ty.fields):
            raise RelaxkitError(f"{name} takes {len(ty.fields)} weights, and params holds {len(value)}")
        return relax.Tuple([_constant(f"{name}[{i}]", ty.fields[i], item) for i, item in enumerate(value)])
    array = value.numpy() if isinstance(value, tvm.runtime.Tensor) else np.asarray(value)
    constant = relax.const(tvm.runtime.tensor(array))
    if relax.analysis.type_base_check(ty, constant.ty) == relax.analysis.BaseCheckResult.FAIL_L0:
        raise RelaxkitError(f"the weight {name} is {ty}, and params holds {array.dtype} {array.shape}")
    return constant


def take_apart(module: tvm.IRModule) -> Source:
    module, ledger = with_entry(module), Ledger({})

    def by_name(constant: GenericConst) -> GenericConst:
        if not is_weight(constant):
            return constant
        return GenericConst([_NAMED, ledger.describe(constant.value)["name"]], constant.ty)

    graph = tvm.ir.save_json(_map_constants(module, by_name)).encode()
    return Source("relax", graph, ledger.stored, whole=module)


def put_together(source: Source, ledger: Ledger | None = None) -> tvm.IRModule:
    ledger = ledger or Ledger(source.tensors)

    def by_value(constant: GenericConst) -> GenericConst:
        if not isinstance(constant.value, tvm_ffi.Array) or list(constant.value)[:1] != [_NAMED]:
            return constant
        shape = [int(size) for size in constant.ty.shape.values]
        # As bytes, since TVM has types that NumPy lacks.
        data = ledger.constant(
            Named(name := str(constant.value[1]), "uint8", [source.tensors[name].size])
        ).value
        return GenericConst(tensors.reinterpret(data, shape, str(constant.ty.dtype.dtype)), constant.ty)

    if source.whole is not None:
        return source.whole
    try:
        return _map_constants(tvm.ir.load_json(source.graph.decode()), by_value)
    except (RuntimeError, ValueError, TypeError) as error:
        raise RelaxkitError(f"TVM {tvm.__version__} cannot read the stored Relax module: {error}") from error
