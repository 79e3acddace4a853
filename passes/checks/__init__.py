"""Run-time checks of what a model's inputs can get wrong."""

import tvm


def InsertChecks() -> tvm.transform.Pass:
    """The checks, in order."""
    return tvm.transform.Sequential([], name="InsertChecks")
