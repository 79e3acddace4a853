"""Every private name of TVM that relaxkit uses, so that a TVM upgrade has one place to check."""

from collections.abc import Callable
from typing import Any

from tvm import relax


def onnx_converter(op_type: str, opset: int) -> Callable[..., Any]:
    """TVM's converter for an ONNX operator, called as `convert(builder, inputs, attributes, params)`."""
    from tvm.relax.frontend.onnx import onnx_frontend

    return onnx_frontend._get_convert_map()[op_type].get_converter(opset)


def begin_block(builder: relax.BlockBuilder) -> None:
    """Collect the bindings emitted from now on; blocks nest."""
    builder._begin_binding_block()


def end_block(builder: relax.BlockBuilder) -> list[relax.Binding]:
    """The bindings emitted since the matching `begin_block`."""
    return list(builder._end_block().bindings)
