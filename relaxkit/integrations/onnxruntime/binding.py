"""ONNX Runtime's I/O binding and its `OrtValue`, for memory on the host."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from relaxkit.base.errors import RelaxkitError


def require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise RelaxkitError(f"only memory on the cpu can be bound, not on {device_type!r}")


def dtype_of(element_type: Any) -> np.dtype:
    """ONNX Runtime takes NumPy's types and ONNX's numbers for them."""
    if isinstance(element_type, int):
        import onnx

        return onnx.helper.tensor_dtype_to_np_dtype(element_type)
    return np.dtype(element_type)


def _memory(element_type: Any, shape: Sequence[int], address: int) -> np.ndarray:
    dtype, shape = dtype_of(element_type), tuple(map(int, shape))
    if not (size := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not address or min(shape, default=0) < 0:
        raise RelaxkitError(f"there is no buffer of shape {list(shape)} at the address {address}")
    return np.frombuffer(memoryview((ctypes.c_char * size).from_address(address)), dtype).reshape(shape)


def as_array(value: Any) -> np.ndarray:
    """An OrtValue's own memory, for as long as the caller keeps the value."""
    if not (hasattr(value, "is_tensor") and value.is_tensor()):
        raise RelaxkitError(f"expected an OrtValue that holds a tensor, got {type(value).__name__}")
    require_cpu(value.device_name())
    return _memory(value.element_type(), value.shape(), value.data_ptr())


def as_ort_value(array: Any) -> Any:
    """An OrtValue that owns its memory: arrays and vectors that are made from one do not keep it alive."""
    import onnx
    import onnxruntime

    if not isinstance(array, np.ndarray):
        raise RelaxkitError("an output that is a sequence cannot be an OrtValue: use run")
    element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(array.shape, element_type)
    as_array(value)[...] = array
    return value


def host_memory() -> Any:
    import onnxruntime

    kind = onnxruntime.OrtAllocatorType.ORT_DEVICE_ALLOCATOR
    return onnxruntime.OrtMemoryInfo("Cpu", kind, 0, onnxruntime.OrtMemType.DEFAULT)


def host_device() -> Any:
    import onnxruntime

    return next((d for d in onnxruntime.get_ep_devices() if d.ep_name == "CPUExecutionProvider"), None)


class IOBinding:
    """Inputs are read where they lie, at each run. An output is copied to the caller's buffer, if any."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self._input_names = {
            arg.name for arg in (*session.get_inputs(), *session.get_overridable_initializers())
        }
        self._output_names = {arg.name for arg in session.get_outputs()}
        self._inputs: dict[str, Any] = {}
        # In the order of binding: the caller's buffers, or None; then what the last run gave.
        self._buffers: dict[str, np.ndarray | None] = {}
        self._results: dict[str, Any] = {}
        # The OrtValues whose memory those are.
        self._input_values: dict[str, Any] = {}
        self._output_values: dict[str, Any] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: Any) -> None:
        if name not in self._input_names:
            raise RelaxkitError(f"cannot bind {name!r}: the inputs are {sorted(self._input_names)}")
        self._inputs[name] = arr_on_cpu
        self._input_values.pop(name, None)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, _memory(element_type, shape, buffer_ptr))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.bind_cpu_input(name, as_array(ortvalue))
        self._input_values[name] = ortvalue

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        require_cpu(device_type)
        if buffer_ptr is None:
            self._bind_buffer(name, None)
        elif element_type is None or shape is None:
            raise RelaxkitError(f"the buffer for output {name!r} needs an element_type and a shape")
        else:
            self._bind_buffer(name, _memory(element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._bind_buffer(name, as_array(ortvalue))
        self._output_values[name] = ortvalue

    def _bind_buffer(self, name: str, buffer: np.ndarray | None) -> None:
        if name not in self._output_names:
            raise RelaxkitError(f"cannot bind {name!r}: the outputs are {sorted(self._output_names)}")
        self._buffers[name] = self._results[name] = buffer
        self._output_values.pop(name, None)

    def _run(self, run_options: Any) -> None:
        if not self._buffers:
            raise RelaxkitError("no output is bound")
        results = dict(
            zip(self._buffers, self._session.run(list(self._buffers), self._inputs, run_options), strict=True)
        )
        buffers = {name: buffer for name, buffer in self._buffers.items() if buffer is not None}
        for name, buffer in buffers.items():
            found = results[name]
            if isinstance(found, list) or (found.dtype, found.shape) != (buffer.dtype, buffer.shape):
                what = "a list" if isinstance(found, list) else f"{found.dtype} {list(found.shape)}"
                raise RelaxkitError(
                    f"output {name!r} is {what}, and its buffer {buffer.dtype} {list(buffer.shape)}"
                )
        for name, buffer in buffers.items():
            buffer[...] = results[name]
        self._results = results | buffers

    def _outputs(self) -> dict[str, Any]:
        if missing := [name for name, result in self._results.items() if result is None]:
            raise RelaxkitError(f"output {missing[0]!r} has no value before run_with_iobinding")
        return self._results

    def get_outputs(self) -> list[Any]:
        return [self._output_values.get(name) or as_ort_value(x) for name, x in self._outputs().items()]

    def get_outputs_as_ortvaluevector(self) -> Any:
        from onnxruntime.capi._pybind_state import OrtValueVector

        vector = OrtValueVector()
        for value in self.get_outputs():
            vector.push_back(value._get_c_value())
        return vector

    def copy_outputs_to_cpu(self) -> list[Any]:
        return [result.copy() for result in self._outputs().values()]

    def clear_binding_inputs(self) -> None:
        self._inputs, self._input_values = {}, {}

    def clear_binding_outputs(self) -> None:
        self._buffers, self._results, self._output_values = {}, {}, {}

    def synchronize_inputs(self) -> None:
        """The host's memory needs no waiting for."""

    def synchronize_outputs(self) -> None:
        """A run has ended when it returns."""
