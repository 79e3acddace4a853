"""`torch.export` programs as sources, through TVM's frontend."""

from typing import Any

import tvm

from relaxkit.errors import RelaxkitError


def from_exported_program(program: Any) -> tvm.IRModule:
    """`main` takes the program's flattened inputs under their placeholders' names."""
    from tvm.relax.frontend import torch as frontend

    try:
        return frontend.from_exported_program(program)
    except Exception as error:  # TVM's converters fail in many ways.
        raise RelaxkitError(f"TVM cannot import this torch.export program: {error}") from error
