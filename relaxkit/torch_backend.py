"""`torch.compile(model, backend="relaxkit")`, for inference on the CPU."""

import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch._dynamo.backends.common import aot_autograd

import relaxkit
from relaxkit.errors import RelaxkitError

_PROGRAMS_KEPT = 16
_log = logging.getLogger("relaxkit")


class _Call(torch.nn.Module):
    """A graph as a module of only the tensors that are fed. Its other arguments are fixed, or sizes."""

    def __init__(self, graph: Any, arguments: Sequence[Any], fed: list[int], sizes: dict[int, Any]) -> None:
        super().__init__()
        self.graph_module, self.fed, self.sizes = graph, fed, sizes
        self.fixed = [None if place in fed else argument for place, argument in enumerate(arguments)]
        for place, argument in enumerate(self.fixed):
            if isinstance(argument, torch.Tensor):
                self.register_buffer(f"frozen_{place}", argument.detach().clone())
                self.fixed[place] = None

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        arguments = [getattr(self, f"frozen_{place}", value) for place, value in enumerate(self.fixed)]
        for place, tensor in zip(self.fed, tensors, strict=True):
            arguments[place] = tensor
        for place, (owner, axis) in self.sizes.items():
            arguments[place] = arguments[owner].shape[axis]
        results = self.graph_module(*arguments)
        return [r if isinstance(r, torch.Tensor) else torch.full((), r) for r in results if r is not None]


def _to_torch(array: np.ndarray) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


class _Graph:
    """One functional ATen graph. A size that it takes as a number is read from a tensor where one has it."""

    _boxed_call = True

    def __init__(self, graph: Any, options: Mapping[str, Any]) -> None:
        # A view needs the strides that it was traced with, and decomposing attention changes them.
        for view in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.view.default):
            view.target = torch.ops.aten.reshape.default
        graph.recompile()
        self._graph, self._options = graph, dict(options)
        self._freeze = self._options.pop("freeze", False)
        self._models: dict[Any, tuple[relaxkit.Model, list[Any]]] = {}
        traced = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
        self._tensors = [place for place, value in enumerate(traced) if isinstance(value, torch.Tensor)]
        if elsewhere := [traced[p].device for p in self._tensors if traced[p].device.type != "cpu"]:
            raise RelaxkitError(f"the relaxkit backend runs tensors on the CPU, not on {elsewhere[0]}")
        symbolic = [
            (str(size), (place, axis))
            for place in self._tensors
            for axis, size in enumerate(traced[place].shape)
            if isinstance(size, torch.SymInt)
        ]
        self._symbolic_axes, owners = {axis for _, axis in symbolic}, dict(symbolic)
        self._fixed_axes: list[tuple[int, int]] = []
        numbers = [place for place in range(len(traced)) if place not in self._tensors]
        self._sizes = {p: owners[str(traced[p])] for p in numbers if str(traced[p]) in owners}
        self._constants = [place for place in numbers if place not in self._sizes]
        results = graph.graph.output_node().args[0]
        self._results = [getattr(node, "meta", {}).get("val", node) for node in results]

    def _compile(self, arguments: Sequence[Any], fed: list[int]) -> relaxkit.Model:
        auto, examples = torch.export.Dim.AUTO, tuple(arguments[place].detach() for place in fed)
        axes = tuple({axis: auto for owner, axis in self._symbolic_axes if owner == place} for place in fed)
        call = _Call(self._graph, arguments, fed, self._sizes)
        program = torch.export.export(call, examples, dynamic_shapes=(axes,) if fed else None)
        return relaxkit.compile(program, **self._options)

    def _model(self, arguments: Sequence[Any], fed: list[int]) -> relaxkit.Model:
        frozen = [arguments[place] for place in self._tensors if place not in fed] if self._freeze else []
        key = (
            tuple(arguments[place] for place in self._constants),
            tuple((id(tensor), tensor.data_ptr(), tensor._version) for tensor in frozen),
            tuple(arguments[owner].shape[axis] for owner, axis in self._fixed_axes),
        )
        if (entry := self._models.get(key)) is None:
            try:
                with ThreadPoolExecutor(1) as fresh:  # torch.export fails under this thread's dispatch modes.
                    model = fresh.submit(self._compile, arguments, fed).result()
            except RelaxkitError as error:
                if not self._symbolic_axes:
                    raise
                # TVM's frontend cannot relate some symbolic sizes, such as a slice's to its table's.
                _log.warning("compiling for each shape that comes, since %s", error)
                self._fixed_axes, self._symbolic_axes = sorted(self._symbolic_axes), set()
                return self._model(arguments, fed)
            # The entry holds the frozen tensors, so that no other can take their ids.
            entry = self._models[key] = model, frozen
            if len(self._models) > _PROGRAMS_KEPT:
                del self._models[next(iter(self._models))]
        return entry[0]

    def __call__(self, arguments: list[Any]) -> list[Any]:
        fed = [place for place in self._tensors if not (self._freeze and _is_weight(arguments[place]))]
        model = self._model(arguments, fed)
        outputs = iter(
            model.run({spec.name: arguments[p] for spec, p in zip(model.inputs, fed, strict=True)})
        )
        return [
            None if traced is None else _like(traced, _to_torch(next(outputs))) for traced in self._results
        ]


def _is_weight(tensor: torch.Tensor) -> bool:
    """Dynamo marks the parameters and buffers of modules."""
    return isinstance(tensor, torch.nn.Parameter) or hasattr(tensor, "_dynamo_static_input_type")


def _like(traced: Any, output: torch.Tensor) -> Any:
    return output.to(traced.dtype) if isinstance(traced, torch.Tensor) else output.item()


class _NoGradient(torch.autograd.Function):
    """Without this, a backward pass would skip the compiled part and say nothing."""

    @staticmethod
    def forward(context: Any, output: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return output.detach()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> None:
        raise RelaxkitError("the relaxkit backend is for inference: it computes no gradients")


def compile_graph(
    graph: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """The entry point for `torch.compile`; `options` are those of `relaxkit.compile`, and `freeze`.

    Weights are read on every call. With `freeze` they are packed once, which is faster; the model is
    then compiled again after a change to them, unless that was made through `.data`.
    """
    # AOTAutograd takes in-place changes and views of inputs out of the graph, and replays them around it.
    with torch.no_grad():
        compiled = aot_autograd(fw_compiler=lambda aten, _: _Graph(aten, options or {}))(
            graph, example_inputs
        )

    def run(*arguments: Any) -> Any:
        if not torch.is_grad_enabled():
            return compiled(*arguments)
        with torch.no_grad():
            outputs = compiled(*arguments)
        trained = [argument for argument in arguments if getattr(argument, "requires_grad", False)]
        return [
            _NoGradient.apply(output, *trained) if trained and _is_float(output) else output
            for output in outputs
        ]

    return run


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
