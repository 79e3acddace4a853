"""Rotary position embedding, reading heads by stride from the projection."""

import tvm

from relaxkit.tir_kernels.cpu.loops import elements, tasks
from relaxkit.tir_kernels.cpu.machine import Machine
from relaxkit.tir_kernels.dims import product
from relaxkit.tir_kernels.script import Kernel, define, store
from relaxkit.tir_kernels.specs import Rotation


def rope(machine: Machine, spec: Rotation) -> tvm.IRModule:
    """main(*operands of both halves, out)."""
    rows, width = product(spec.shape[:-1]), spec.shape[-1]
    half = width // 2
    with Kernel() as kernel:
        operands = [kernel.operands(formula.operands) for formula in spec.halves]
        out = kernel.output("out", spec.shape)
        for row in tasks(rows, rows * width):
            starts = [
                [define("start", view.offset(row, 0)) for view in formula.operands] for formula in spec.halves
            ]
            # TVM loads alternate elements one by one; left to LLVM, they become shuffles.
            for j in elements(
                half, half + 1 if spec.interleaved and isinstance(half, int) else machine.lanes
            ):
                for side, formula in enumerate(spec.halves):
                    places = zip(operands[side], formula.operands, starts[side], strict=True)
                    value = formula(
                        [], [buffer[start + j * view.stride(-1)] for buffer, view, start in places]
                    )
                    store(out, row * width + (2 * j + side if spec.interleaved else side * half + j), value)
    return kernel.module
