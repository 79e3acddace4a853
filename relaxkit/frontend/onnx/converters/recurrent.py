"""RNN, GRU and LSTM. The inputs of all steps are projected at once, and a loop carries the state."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from tvm import relax

from relaxkit.frontend.onnx import ops
from relaxkit.frontend.onnx.builder import current
from relaxkit.frontend.onnx.converters.microsoft_quantized import dynamic_quantize_matmul
from relaxkit.frontend.onnx.converters.named_activations import PARAMETERS, activated
from relaxkit.frontend.onnx.converters.registry import MICROSOFT, choice, converter
from relaxkit.frontend.onnx.errors import expect
from relaxkit.frontend.onnx.loops import Iteration, loop
from relaxkit.frontend.onnx.symbols import Dim
from relaxkit.frontend.onnx.values import Value
from relaxkit.passes.cpu.recurrence import RECURRENCE

Activation = Callable[..., Value]


def _activation(name: str, parameters: dict[str, Iterator[float]], clip: float | None) -> Activation:
    name = next((known for known in PARAMETERS if known.lower() == name.lower()), name)
    options = {key: next(parameters[key], None) for key in PARAMETERS.get(name, ()) if key in parameters}

    def activate(x: Value, clipped: bool = True) -> Value:
        x = x if clip is None or not clipped else ops.apply(relax.op.clip, x, -clip, clip)
        return activated(x, name, options)

    return activate


class _Weights:
    """(directions, outputs, inputs)."""

    def __init__(self, tensor: Value) -> None:
        self.tensor, self.shape = tensor, tensor.shape

    def product(self, index: int) -> Callable[..., Value]:
        """What multiplies with `count` outputs of one direction, from `first` on."""

        def transposed() -> Value:
            return ops.transpose(ops.item(self.tensor, index), [1, 0])

        # A constant is transposed inside the loop, where the pipeline can fold and pack it.
        ready = None if self.tensor.is_constant else transposed()
        return lambda x, first, count: x @ ops.window(ready or transposed(), 1, first, count)


class _QuantizedWeights(_Weights):
    """(directions, inputs, outputs) in 8 bits. What they multiply is quantized each time."""

    def __init__(self, tensor: Value, scale: Value, zero: Value) -> None:
        expect(tensor.rank == 3, "the weights must have rank 3")
        self.parts, self.shape = (tensor, scale, zero), (tensor.shape[0], tensor.shape[2], tensor.shape[1])

    def product(self, index: int) -> Callable[..., Value]:
        return lambda x, *_: dynamic_quantize_matmul(x, *(ops.item(part, index) for part in self.parts))


@dataclasses.dataclass
class _Direction:
    """One direction of a layer."""

    index: int
    product: Callable[..., Value]
    hidden: int
    activations: list[Activation]

    def recur(self, state: Value, first_gate: int, gates: int) -> Value:
        return self.product(state, first_gate * self.hidden, gates * self.hidden)

    def gates(self, x: Value) -> list[Value]:
        return ops.split(x, x.rank - 1, [self.hidden] * (x.shape[-1] // self.hidden))


def _layer(
    cell: Callable[..., list[Value]],
    gates: int,
    default_activations: list[str],
    kernel: str | None,
    tensors: list[Any],
    initial: list[Value | None],
    *,
    activation_alpha: list[float] | None = None,
    activation_beta: list[float] | None = None,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    output_sequence: int = 0,
) -> list[Value]:
    """`cell(direction, projected input, recurrent bias, *states)` gives the next states, the output first.

    `kernel` is the name under which a kernel knows this cell, with its default activations.
    """
    choice("direction", direction, ["forward", "reverse", "bidirectional"])
    x, weights, recurrent, biases, lengths = tensors
    is_plain = isinstance(weights, Value)
    expect(x.rank == len(recurrent.shape) == 3, "the input and the weights must have rank 3")
    x = ops.move_axis(x, 0, 1) if layout else x
    steps, batch, _ = x.shape
    backward = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    count, hidden = len(backward), hidden_size or current().static(recurrent.shape[2], "the hidden size")
    expect(hidden > 0, "hidden_size must be positive")
    if is_plain:
        weights = ops.conform(weights, [count, gates * hidden, None], "W")
        recurrent = ops.conform(recurrent, [count, gates * hidden, hidden], "R")
    biases = ops.conform(
        biases or ops.full([count, 2 * gates * hidden], 0, x.dtype), [count, 2 * gates * hidden], "B"
    )
    shape = [count, batch, hidden]
    starts = [
        ops.conform(ops.move_axis(state, 0, 1) if layout else state, shape, "the initial state")
        if state
        else ops.full(shape, 0, x.dtype)
        for state in initial
    ]
    if lengths is not None:
        lengths = ops.cast(ops.conform(lengths, [batch], "sequence_lens"), "int64")
        excess = lengths - ops.clamp(lengths, 0, steps)
        current().require_all_equal(excess, 0, "sequence_lens within the length of the input")
    names, each = activations or default_activations * count, len(default_activations)
    expect(len(names) >= each * count, f"there must be {each * count} activations")
    parameters = {"alpha": iter(activation_alpha or []), "beta": iter(activation_beta or [])}
    functions = [_activation(name, parameters, clip) for name in names]

    input_bias, recurrent_bias = ops.split(biases, 1, [gates * hidden] * 2)
    if is_plain:
        merged = ops.view(weights, [count * gates * hidden, weights.shape[2]])
        projected = x @ ops.transpose(merged, [1, 0])
    else:
        projected = ops.concat([weights.product(index)(x) for index in range(count)], 2)
    projected = projected + ops.view(input_bias, [count * gates * hidden])
    projected = ops.reshape(projected, [steps, batch, count, gates, hidden])

    def recur(
        projected: Value, recurrent: Any, bias: Value, lengths: Value | None, starts: Value
    ) -> list[Value]:
        """The outputs, and the last states."""
        weights = _Weights(recurrent) if is_plain else recurrent
        each_way = [
            _steps(
                functools.partial(
                    cell, _Direction(index, weights.product(index), hidden, functions[index * each :][:each])
                ),
                ops.view(ops.window(projected, 2, index, 1), [*projected.shape[:2], gates * hidden]),
                ops.view(ops.item(bias, index), [gates * hidden]),
                [ops.item(ops.item(starts, state), index) for state in range(len(initial))],
                lengths and ops.unsqueeze(lengths, 1),
                backward[index],
            )
            for index in range(count)
        ]
        outputs, *states = zip(*each_way, strict=True)
        return [ops.stack(outputs, 1), ops.stack([ops.stack(ways) for ways in states])]

    used = {tuple(name.lower() for name in names[index * each :][:each]) for index in range(count)}
    if kernel == "tanh" and used == {("relu",)}:
        kernel = "relu"
    elif used != {tuple(map(str.lower, default_activations))} or clip is not None:
        kernel = None
    bias = ops.view(recurrent_bias, [count, gates, hidden])
    if kernel and is_plain and x.dtype == "float32" and not ops.is_empty(projected.shape):
        ends = lengths or ops.full([batch], np.iinfo(np.int64).max, "int64")
        operands = [projected, recurrent, bias, ends, ops.stack(starts)]
        outputs, finals = ops.in_function("recurrence", operands, recur, {RECURRENCE: [kernel, direction]})
    else:
        outputs, finals = recur(projected, recurrent, bias, lengths, ops.stack(starts))
    if lengths is not None:
        finals = ops.where(ops.unsqueeze(lengths, 1) > 0, finals, 0)
    results = [outputs, *(ops.item(finals, state) for state in range(len(initial)))]
    return [ops.move_axis(result, -2, 0) for result in results] if layout else results


def _steps(
    cell: Callable[..., list[Value]],
    projected: Value,
    bias: Value,
    starts: list[Value],
    lengths: Value | None,
    backward: bool,
) -> list[Value]:
    """One direction's outputs and last states."""
    steps = projected.shape[0]

    def body(step: Dim, states: list[Value]) -> Iteration:
        time = steps - 1 - step if backward else step
        new = cell(ops.item(projected, time), bias, *states)
        if lengths is None:
            return Iteration(new, new[:1])
        running = lengths > time
        return Iteration(
            [ops.where(running, *pair) for pair in zip(new, states, strict=True)],
            [ops.where(running, new[0], 0)],
        )

    states, (outputs,) = loop(body, starts, steps)
    return [ops.flip(outputs, 0) if backward else outputs, *states]


@converter("RNN", like=_layer)
def rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    **options: Any,
) -> list[Value]:
    def cell(own: _Direction, projected: Value, bias: Value, h: Value) -> list[Value]:
        return [own.activations[0](own.recur(h, 0, 1) + bias + projected)]

    return _layer(cell, 1, ["Tanh"], "tanh", [x, w, r, b, lengths], [h], **options)


@converter("GRU", like=_layer)
def gru(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **options: Any,
) -> list[Value]:
    def cell(own: _Direction, projected: Value, bias: Value, h: Value) -> list[Value]:
        squash, activate = own.activations
        inputs, count = own.gates(projected), 3 if linear_before_reset else 2
        recurred = own.gates(own.recur(h, 0, count) + ops.window(bias, 0, 0, count * own.hidden))
        update, reset = (squash(inputs[i] + recurred[i]) for i in (0, 1))
        if linear_before_reset:
            memory = reset * recurred[2]
        else:
            memory = own.recur(reset * h, 2, 1) + own.gates(bias)[2]
        candidate = activate(inputs[2] + memory)
        return [(1 - update) * candidate + update * h]

    kernel = "gru_after" if linear_before_reset else "gru"
    return _layer(cell, 3, ["Sigmoid", "Tanh"], kernel, [x, w, r, b, lengths], [h], **options)


@converter("LSTM", like=_layer)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    h: Value | None = None,
    c: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int = 0,
    **options: Any,
) -> list[Value]:
    def cell(own: _Direction, projected: Value, bias: Value, h: Value, c: Value) -> list[Value]:
        squash, activate, activate_output = own.activations
        gates = own.gates(own.recur(h, 0, 4) + bias + projected)

        def gate(index: int, memory: Value) -> Value:
            if peepholes is None:
                return squash(gates[index])
            weights = ops.item(ops.conform(peepholes, [r.shape[0], 3 * own.hidden], "P"), own.index)
            return squash(gates[index] + own.gates(weights)[index] * memory)

        admit = gate(0, c)
        keep = 1 - admit if input_forget else gate(2, c)
        c = keep * c + admit * activate(gates[3])
        return [gate(1, c) * activate_output(c, clipped=False), c]

    kernel = None if peepholes or input_forget else "lstm"
    return _layer(cell, 4, ["Sigmoid", "Tanh", "Tanh"], kernel, [x, w, r, b, lengths], [h, c], **options)


@converter("DynamicQuantizeLSTM", domain=MICROSOFT, like=_layer)
def quantized_lstm(
    x: Value, w: Value, r: Value, *rest: Any, input_forget: int = 0, **options: Any
) -> list[Value]:
    """`rest` is LSTM's other inputs, and then the scales and zero points."""
    weights: list[Any] = [_QuantizedWeights(w, *rest[5:7]), _QuantizedWeights(r, *rest[7:])]
    return lstm(x, *weights, *rest[:5], input_forget=input_forget, **options)
