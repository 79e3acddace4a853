"""`T` is `tvm.script.tirx`, but sizes have 64 bits, variables are on the stack, and parsing is quick.

TVM's parser compiles every node of every expression each time that it meets it, and reads the source of the
whole call stack for each macro. Kernels are parsed whenever a model is compiled, so this one remembers.
"""

import ast
import contextlib
import functools
import inspect
import linecache
import math
import sys
import threading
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
from tvm.tirx.script.parser.parser import bind_assign_value

from relaxkit.tir_kernels.dims import as_expr

# TVMScript gives these a meaning of its own.
_SPECIAL = ast.BoolOp | ast.Not | ast.Compare | ast.IfExp | ast.Slice
_compiled: dict[str, CodeType] = {}
_reading = threading.Lock()


def registers(shape: Sequence[int], dtype: str = "float32") -> Any:
    """An array on the stack, which LLVM keeps in registers if every index is constant.

    On a CPU, TVM takes a buffer from the heap if its scope is local, or if it has 1 KiB or more.
    """
    words = -(-math.prod(shape) * tvm.DataType(dtype).itemsize // 8)
    return T.decl_buffer(shape, dtype, data=stock.tvm_stack_alloca("shape", words))


def variable(name: str, value: Any, scope: str = "global") -> Any:
    """What the statement `name = value` declares."""
    value = tirx.const(value, "float32") if isinstance(value, float) else as_expr(value)
    dtype = str(value.ty.dtype)
    cell = T.alloc_buffer([1], dtype, scope=scope) if value.ty.is_scalar() else registers([1], dtype)
    stock.buffer_store(IRBuilder.name(name, cell), value, [0])
    return cell[0]


@functools.cache
def _decorated_functions(text: str) -> dict[int, ast.FunctionDef]:
    """By the line on which each starts."""
    nodes = list[Any](ast.parse(text).body)
    for node in nodes:
        nodes += getattr(node, "body", []) + getattr(node, "orelse", [])
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef) and node.decorator_list)
    return {function.decorator_list[0].lineno: function for function in functions}


@functools.cache
def _read(code: CodeType, path: str) -> SimpleNamespace:
    """A function's `body` as the parser takes it, and its file's `source` for error messages."""
    with _reading:
        linecache.checkcache(path)
        source = Source("".join(linecache.getlines(path)))
        source.source_name = path
        body = _decorated_functions(source.source)[code.co_firstlineno].body
        return SimpleNamespace(source=source, body=[doc.to_doc(_Compiler().visit(node)) for node in body])


class _Compiler(ast.NodeTransformer):
    """Compiles each expression that means what it does in Python, and leaves a name in its place."""

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            index: Any = self.generic_visit if isinstance(node.slice, ast.Tuple) else self.visit
            node.value, node.slice = self.visit(node.value), index(node.slice)
            return node
        is_value = isinstance(node, ast.expr) and not isinstance(getattr(node, "ctx", None), ast.Store)
        if not is_value or isinstance(node, ast.Name | ast.Constant | ast.Starred):
            return self.generic_visit(node)
        if not isinstance(node, ast.Lambda | ast.ListComp) and any(
            isinstance(n, _SPECIAL) for n in ast.walk(node)
        ):
            return self.generic_visit(node)
        _compiled[name := f"_expression{len(_compiled)}"] = compile(
            ast.Expression(node), "<TVMScript>", "eval"
        )
        return ast.copy_location(ast.Name(name, ast.Load()), node)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or tvm.ir.is_prim_expr(value)


class _Evaluator(ExprEvaluator):
    def _visit(self, node: Any) -> Any:
        if isinstance(node, doc.Name) and node.id in _compiled:
            return self._add_intermediate_result(eval(_compiled[node.id], self.value_table))
        return super()._visit(node)

    def _eval_expr(self, node: Any) -> Any:
        if isinstance(node, doc.Name):
            return self.value_table[node.id] if node.id in self.value_table else eval(node.id, {})
        return node.value if isinstance(node, doc.Constant) else super()._eval_expr(node)


class _Parser(Parser):
    scope: str

    def eval_expr(self, node: Any, extra_vars: dict[str, Any] | None = None) -> Any:
        names = {**self.var_table.get(), TIRInline.parser_object_name: self}
        if isinstance(node, doc.Name) and node.id in _compiled:
            return eval(_compiled[node.id], names)
        evaluator = _Evaluator(self, names)
        return evaluator._eval_expr(evaluator._visit(node))

    def eval_assign(self, target: Any, source: Any, bind_value: Any, allow_shadowing: bool = False) -> None:
        if not isinstance(target, doc.Name):
            for part, value in zip(target.elts, source, strict=True):
                self.eval_assign(part, value, bind_value)
        elif _is_number(source) and not isinstance(source, tirx.Var):
            self.var_table.add(target.id, variable(target.id, source, self.scope))
        else:
            self.var_table.add(target.id, bind_value(self, target, target.id, source))

    def visit_Assign(self, node: doc.Assign) -> None:
        (target,) = node.targets
        if isinstance(target, doc.Subscript) or getattr(target, "id", "") in self.var_table.get():
            super().visit_Assign(node)
        else:
            self.eval_assign(target, self.eval_expr(node.value), bind_assign_value)

    def with_source_span(self, _: doc.AST) -> Any:
        return contextlib.nullcontext()

    def annotate_current_source_span(self, value: Any) -> Any:
        return value


class _Macro(TIRInline):
    def get_macro_def(self) -> SimpleNamespace:
        return _read(self.func.__code__, self.func.__code__.co_filename)

    def _find_parser_def(self) -> Parser:
        frame: Any = sys._getframe()
        while self.parser_object_name not in frame.f_globals:
            frame = frame.f_back
        return frame.f_globals[self.parser_object_name]


def _captured(function: Callable[..., None]) -> dict[str, Any]:
    """The names from outside that a function uses. The parser copies them for every expression."""
    used = _names_in(function.__code__)
    return {name: value for name, value in utils.inspect_function_capture(function).items() if name in used}


@functools.cache
def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return {*code.co_names, *code.co_freevars}.union(*inner)


def _inline(macro: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(macro)
    def expand(*args: Any, **kwargs: Any) -> None:
        source = _read(macro.__code__, macro.__code__.co_filename).source
        _Macro(source, _captured(macro), macro)(*args, **kwargs)

    return expand


def _parse(scope: str, function: Callable[..., None]) -> tirx.PrimFunc:
    text = _read(function.__code__, function.__code__.co_filename)
    parser = _Parser(text.source, {})
    parser.scope = scope
    # Not `with_dispatch_token`, which changes GlobalVar for every thread.
    parser.dispatch_tokens.append("tirx")
    with IRBuilder() as builder, stock.builder.prim_func(s_tir=True), parser.var_table.with_frame():
        stock.func_name(function.__name__)
        names = _captured(function)
        for name in inspect.signature(function).parameters:
            kind = function.__annotations__[name]
            names[name] = stock.arg(name, kind if isinstance(kind, tirx.Expr) else kind())
        for name, value in names.items():
            parser.var_table.add(name, value)
        parser.visit_body(text.body)
    return builder.get()


def _prim_func(scope: str, *, s_tir: bool) -> Callable[..., tirx.PrimFunc]:
    """Nothing checks that a kernel is well formed: it has yet to be given the epilogue's tensors."""
    assert s_tir
    return functools.partial(_parse, scope)


def _loop(make: Callable[..., Any]) -> Callable[..., Any]:
    """A cast inside an index would stop vectorization."""
    return lambda *bounds, **options: make(*map(as_expr, bounds), **options)


def _shaped(make: Callable[..., Any]) -> Callable[..., Any]:
    """No kernel here has a layout, which TVM would search the whole stack of frames to find out."""
    return lambda shape, *rest, **options: make(
        list(map(as_expr, shape)), *rest, **options | {"layout": None}
    )


def _view(shape: Any, dtype: str = "float32", *, strides: Sequence[Any] = (), **options: Any) -> Any:
    options.setdefault("align", tvm.DataType(dtype).with_lanes(1).itemsize)  # All that a pointer promises.
    return _shaped(stock.decl_buffer)(shape, dtype, strides=list(map(as_expr, strides)) or None, **options)


class _Namespace(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        setattr(self, name, value := getattr(stock, name))
        return value


T: Any = _Namespace(
    prim_func=functools.partial(_prim_func, "global"),
    inline=_inline,
    **{name: _loop(getattr(stock, name)) for name in ("serial", "parallel", "vectorized", "unroll", "grid")},
    alloc_buffer=_shaped(stock.alloc_buffer),
    decl_buffer=_view,
    Buffer=_shaped(stock.builder.buffer),
)
# A GPU counts in 32 bits, and its variables are local.
ON_GPU: Any = _Namespace(
    prim_func=functools.partial(_prim_func, "local"),
    inline=_inline,
    Buffer=T.Buffer,
    alloc_local=functools.partial(stock.alloc_local, layout=None),
)
