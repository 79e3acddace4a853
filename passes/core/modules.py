"""Defining a pass as one function, and reading a module's functions."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec

import tvm
from tvm import relax, tirx

Settings = ParamSpec("Settings")


def _factory(kind: Callable[..., tvm.transform.Pass], transform: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(transform)
    def make(*args: object, **kwargs: object) -> tvm.transform.Pass:
        signature.bind(*args, **kwargs)  # A wrong setting fails here, not when the pass runs.
        return kind(lambda ir, *_: transform(ir, *args, **kwargs), opt_level=0, name=transform.__name__)

    signature = inspect.Signature(list(inspect.signature(transform).parameters.values())[1:])
    make.__signature__ = signature  # type: ignore[attr-defined]
    return make


def module_pass(
    transform: Callable[Concatenate[tvm.IRModule, Settings], tvm.IRModule],
) -> Callable[Settings, tvm.transform.Pass]:
    """Turn `Name(mod, *settings)` into `Name(*settings)`, a pass that runs at every level of optimization."""
    return _factory(tvm.transform.module_pass, transform)


def kernel_pass(
    transform: Callable[Concatenate[tirx.PrimFunc, Settings], tirx.PrimFunc],
) -> Callable[Settings, tvm.transform.Pass]:
    """As `module_pass`, for a change to each PrimFunc."""
    return _factory(tirx.transform.prim_func_pass, transform)


def relax_functions(mod: tvm.IRModule) -> dict[tvm.ir.GlobalVar, relax.Function]:
    return {var: func for var, func in mod.functions_items() if isinstance(func, relax.Function)}


def prim_funcs(mod: tvm.IRModule) -> dict[tvm.ir.GlobalVar, tirx.PrimFunc]:
    return {var: func for var, func in mod.functions_items() if isinstance(func, tirx.PrimFunc)}


def with_body(func: relax.Function, body: relax.Expr) -> relax.Function:
    return relax.Function(func.params, body, func.ret_ty, func.is_pure, func.attrs)
