"""`T` is `tvm.script.tirx`, but sizes have 64 bits, variables are on the stack, and parsing is quick.

TVM's parser compiles every node of every expression each time that it meets it, and reads the source of the
whole call stack for each macro. Kernels are parsed whenever a model is compiled, so this one remembers.
"""

import ast
import contextlib
import functools
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from types import CodeType, SimpleNamespace
from typing import Any

import tvm
from tvm import tirx
from tvm.script import tirx as stock
from tvm.script.ir_builder import IRBuilder
from tvm.script.parser.core import doc, utils
from tvm.script.parser.core.diagnostics import Source
from tvm.script.parser.core.evaluator import ExprEvaluator
from tvm.script.parser.core.parser import Parser
from tvm.tirx.script.parser.entry import TIRInline

from relaxkit.tir_kernels.dims import as_expr

# TVMScript gives these a meaning of its own.
_SPECIAL = ast.BoolOp | ast.Not | ast.Compare | ast.IfExp | ast.Slice


def registers(shape: Sequence[int], dtype: str = "float32") -> Any:
    """An array on the stack, which LLVM keeps in registers if every index is constant.

    On a CPU, TVM takes a buffer from the heap if its scope is local, or if it has 1 KiB or more.
    """
    words = -(-math.prod(shape) * tvm.DataType(dtype).itemsize // 8)
    return T.decl_buffer(shape, dtype, data=stock.tvm_stack_alloca("shape", words))


def variable(name: str, value: Any) -> Any:
    """What the statement `name = value` declares."""
    value = tirx.const(value, "float32") if isinstance(value, float) else as_expr(value)
    cell = (T.alloc_buffer if value.ty.is_scalar() else registers)([1], str(value.ty.dtype))
    stock.buffer_store(IRBuilder.name(name, cell), value, [0])
    return cell[0]


@functools.cache
def _read(code: CodeType) -> tuple[Source, doc.FunctionDef]:
    source = Source(code)
    return source, source.as_ast().body[0]


def _compiled(node: doc.AST) -> CodeType | None:
    """An expression's code, if it means what it does in Python."""
    if not hasattr(node, "compiled"):
        tree = doc.from_doc(node)
        is_plain = isinstance(tree, ast.expr) and not any(isinstance(n, _SPECIAL) for n in ast.walk(tree))
        is_plain = is_plain and not isinstance(tree, ast.Starred)
        node.compiled = compile(ast.unparse(tree), "<TVMScript>", "eval") if is_plain else None
    return node.compiled


class _Evaluator(ExprEvaluator):
    def _visit(self, node: Any) -> Any:
        if isinstance(node, doc.expr) and not isinstance(node, doc.Name | doc.Constant):
            if code := _compiled(node):
                return self._add_intermediate_result(eval(code, self.value_table))
        return super()._visit(node)

    def _eval_expr(self, node: Any) -> Any:
        if isinstance(node, doc.Name):
            return self.value_table[node.id] if node.id in self.value_table else eval(node.id, {})
        return node.value if isinstance(node, doc.Constant) else super()._eval_expr(node)


class _Parser(Parser):
    def eval_expr(self, node: Any, extra_vars: dict[str, Any] | None = None) -> Any:
        evaluator = _Evaluator(self, {**self.var_table.get(), TIRInline.parser_object_name: self})
        return evaluator._eval_expr(evaluator._visit(node))

    def eval_assign(self, target: Any, source: Any, bind_value: Any, allow_shadowing: bool = False) -> Any:
        def bind(parser: Parser, node: Any, name: str, value: Any) -> Any:
            is_number = isinstance(value, int | float) or tvm.ir.is_prim_expr(value)
            if is_number and not isinstance(value, tirx.Var):
                return variable(name, value)
            return bind_value(parser, node, name, value)

        return super().eval_assign(target, source, bind, allow_shadowing)

    def with_source_span(self, _: doc.AST) -> Any:
        return contextlib.nullcontext()

    def annotate_current_source_span(self, value: Any) -> Any:
        return value


class _Macro(TIRInline):
    def get_macro_def(self) -> doc.FunctionDef:
        return _read(self.func.__code__)[1]

    def _find_parser_def(self) -> Parser:
        frame: Any = sys._getframe()
        while self.parser_object_name not in frame.f_globals:
            frame = frame.f_back
        return frame.f_globals[self.parser_object_name]


def _inline(macro: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(macro)
    def expand(*args: Any, **kwargs: Any) -> None:
        _Macro(_read(macro.__code__)[0], utils.inspect_function_capture(macro), macro)(*args, **kwargs)

    return expand


def _parse(function: Callable[..., None]) -> tirx.PrimFunc:
    source, definition = _read(function.__code__)
    parser = _Parser(source, {})
    # Not `with_dispatch_token`, which changes GlobalVar for every thread.
    parser.dispatch_tokens.append("tirx")
    with IRBuilder() as builder, stock.builder.prim_func(s_tir=True), parser.var_table.with_frame():
        stock.func_name(definition.name)
        names = utils.inspect_function_capture(function)
        for name in inspect.signature(function).parameters:
            kind = function.__annotations__[name]
            names[name] = stock.arg(name, kind if isinstance(kind, tirx.Expr) else kind())
        for name, value in names.items():
            parser.var_table.add(name, value)
        parser.visit_body(definition.body)
    return builder.get()


def _prim_func(*, s_tir: bool) -> Callable[..., tirx.PrimFunc]:
    """Nothing checks that a kernel is well formed: it has yet to be given the epilogue's tensors."""
    assert s_tir
    return _parse


def _loop(make: Callable[..., Any]) -> Callable[..., Any]:
    """A cast inside an index would stop vectorization."""
    return lambda *bounds, **options: make(*map(as_expr, bounds), **options)


def _shaped(make: Callable[..., Any]) -> Callable[..., Any]:
    return lambda shape, *rest, **options: make([as_expr(size) for size in shape], *rest, **options)


def _view(shape: Any, dtype: str = "float32", *, strides: Sequence[Any] = (), **options: Any) -> Any:
    options.setdefault("align", tvm.DataType(dtype).with_lanes(1).itemsize)  # All that a pointer promises.
    return _shaped(stock.decl_buffer)(shape, dtype, strides=list(map(as_expr, strides)) or None, **options)


class _Namespace(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        setattr(self, name, value := getattr(stock, name))
        return value


T: Any = _Namespace(
    prim_func=_prim_func,
    inline=_inline,
    **{name: _loop(getattr(stock, name)) for name in ("serial", "parallel", "vectorized", "unroll", "grid")},
    alloc_buffer=_shaped(stock.alloc_buffer),
    decl_buffer=_view,
    Buffer=_shaped(functools.partial(stock.builder.buffer, layout=None)),
)
