"""RNN, GRU and LSTM. The inputs of all steps are projected at once, and a loop carries the state."""

from collections.abc import Callable, Iterator
from typing import Any

from tvm import relax

from relaxkit.frontend import ops
from relaxkit.frontend.builder import Value, current
from relaxkit.frontend.converters.named_activations import PARAMETERS, activated
from relaxkit.frontend.converters.registry import choice, converter
from relaxkit.frontend.errors import expect
from relaxkit.frontend.loops import Step, loop
from relaxkit.frontend.symbols import Dim

Activation = Callable[..., Value]


def _activation(name: str, parameters: dict[str, Iterator[float]], clip: float | None) -> Activation:
    name = next((known for known in PARAMETERS if known.lower() == name.lower()), name)
    options = {key: next(parameters[key], None) for key in PARAMETERS.get(name, ()) if key in parameters}

    def activate(x: Value, clipped: bool = True) -> Value:
        x = x if clip is None or not clipped else ops.apply(relax.op.clip, x, -clip, clip)
        return activated(x, name, options)

    return activate


def _item(x: Value, index: Dim) -> Value:
    return ops.view(ops.window(x, 0, index, 1), x.shape[1:])


class _Direction:
    """The weights of one direction of a layer."""

    def __init__(self, index: int, recurrent: Value, hidden: int, activations: list[Activation]) -> None:
        self.index, self.hidden, self.activations = index, hidden, activations
        self._recurrent = recurrent
        # A constant is transposed inside the loop, where the pipeline can fold and pack it.
        self._transposed = None if recurrent.is_constant else self._transpose()

    def _transpose(self) -> Value:
        return ops.transpose(_item(self._recurrent, self.index), [1, 0])

    def recur(self, state: Value, first_gate: int, gates: int) -> Value:
        weights = self._transposed or self._transpose()
        return ops.matmul(state, ops.window(weights, 1, first_gate * self.hidden, gates * self.hidden))

    def gates(self, x: Value) -> list[Value]:
        return ops.split(x, x.rank - 1, [self.hidden] * (x.shape[-1] // self.hidden))


def _layer(
    cell: Callable[..., list[Value]],
    gates: int,
    default_activations: list[str],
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
    """`cell(direction, projected input, recurrent bias, *states)` gives the next states, the output first."""
    choice("direction", direction, ["forward", "reverse", "bidirectional"])
    x, weights, recurrent, biases, lengths = tensors
    expect(x.rank == recurrent.rank == 3, "the input and the weights must have rank 3")
    x = ops.move_axis(x, 0, 1) if layout else x
    steps, batch, _ = x.shape
    backward = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    count, hidden = len(backward), hidden_size or current().static(recurrent.shape[2], "the hidden size")
    expect(hidden > 0, "hidden_size must be positive")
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
        lengths = ops.unsqueeze(ops.cast(ops.conform(lengths, [batch], "sequence_lens"), "int64"), 1)
        excess = ops.subtract(lengths, ops.maximum(ops.minimum(lengths, steps), 0))
        current().require_all_equal(excess, 0, "sequence_lens within the length of the input")
    names, each = activations or default_activations * count, len(default_activations)
    expect(len(names) >= each * count, f"there must be {each * count} activations")
    parameters = {"alpha": iter(activation_alpha or []), "beta": iter(activation_beta or [])}
    functions = [_activation(name, parameters, clip) for name in names]

    def run(index: int) -> list[Value]:
        own = _Direction(index, recurrent, hidden, functions[index * each : (index + 1) * each])
        input_bias, recurrent_bias = ops.split(_item(biases, index), 0, [gates * hidden] * 2)
        projected = ops.add(ops.matmul(x, ops.transpose(_item(weights, index), [1, 0])), input_bias)

        def body(step: Dim, states: list[Value]) -> Step:
            time = steps - 1 - step if backward[index] else step
            new = cell(own, _item(projected, time), recurrent_bias, *states)
            if lengths is None:
                return Step(new, new[:1])
            running = ops.less(time, lengths)
            return Step(
                [ops.where(running, *pair) for pair in zip(new, states, strict=True)],
                [ops.where(running, new[0], 0)],
            )

        states, (outputs,) = loop(body, [_item(start, index) for start in starts], steps)
        if lengths is not None:
            states = [ops.where(ops.less(0, lengths), state, 0) for state in states]
        outputs = ops.flip(outputs, 0) if backward[index] else outputs
        return [ops.unsqueeze(outputs, 1), *(ops.unsqueeze(state, 0) for state in states)]

    outputs, *states = zip(*map(run, range(count)), strict=True)
    results = [ops.concat(outputs, 1), *(ops.concat(parts, 0) for parts in states)]
    return [ops.move_axis(result, -2, 0) for result in results] if layout else results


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
        return [own.activations[0](ops.add(ops.add(own.recur(h, 0, 1), bias), projected))]

    return _layer(cell, 1, ["Tanh"], [x, w, r, b, lengths], [h], **options)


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
        recurred = own.gates(ops.add(own.recur(h, 0, count), ops.window(bias, 0, 0, count * own.hidden)))
        update, reset = (squash(ops.add(inputs[i], recurred[i])) for i in (0, 1))
        if linear_before_reset:
            memory = ops.multiply(reset, recurred[2])
        else:
            memory = ops.add(own.recur(ops.multiply(reset, h), 2, 1), own.gates(bias)[2])
        candidate = activate(ops.add(inputs[2], memory))
        return [ops.add(ops.multiply(ops.subtract(1, update), candidate), ops.multiply(update, h))]

    return _layer(cell, 3, ["Sigmoid", "Tanh"], [x, w, r, b, lengths], [h], **options)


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
        gates = own.gates(ops.add(ops.add(own.recur(h, 0, 4), bias), projected))

        def gate(index: int, memory: Value) -> Value:
            if peepholes is None:
                return squash(gates[index])
            weights = _item(ops.conform(peepholes, [r.shape[0], 3 * own.hidden], "P"), own.index)
            return squash(ops.add(gates[index], ops.multiply(own.gates(weights)[index], memory)))

        admit = gate(0, c)
        keep = ops.subtract(1, admit) if input_forget else gate(2, c)
        c = ops.add(ops.multiply(keep, c), ops.multiply(admit, activate(gates[3])))
        return [ops.multiply(gate(1, c), activate_output(c, clipped=False)), c]

    return _layer(cell, 4, ["Sigmoid", "Tanh", "Tanh"], [x, w, r, b, lengths], [h, c], **options)
