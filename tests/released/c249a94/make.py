"""Wrote the files beside it, with relaxkit at c249a94: `python make.py FOLDER`."""

import ast
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import onnx.parser
import torch

import relaxkit

WEIGHT = (np.arange(32 * 40, dtype="float32").reshape(32, 40) % 7) - 3


def model(text):
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g {text}')
    proto.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHT, "w"))
    return proto


def defined_names(file):
    for statement in ast.parse(file.read_text()).body:
        targets = getattr(statement, "targets", [getattr(statement, "target", statement)])
        yield from (getattr(target, "id", getattr(target, "name", "_")) for target in targets)


if __name__ == "__main__":
    folder, package = Path(sys.argv[1]), Path(relaxkit.__file__).parent
    layer = model("(float[n, 32] x) => (float[n, 40] y) { p = MatMul(x, w)  y = Relu(p) }")
    relaxkit.compile(relaxkit.from_onnx(layer)).save(folder / "relax.rkx")
    relaxkit.compile(layer, precision="bfloat16").save(folder / "bfloat16.rkx")
    text = "(float[n, 32] x, int64[1] axes) => (float[] y) { p = MatMul(x, w)  y = ReduceSum(p, axes) }"
    relaxkit.compile(model(text)).save(folder / "axes_as_input.rkx")
    net = torch.nn.Sequential(torch.nn.Linear(32, 40, bias=False), torch.nn.ReLU())
    net[0].weight.data = torch.from_numpy(WEIGHT.T.copy())
    sizes = ({0: torch.export.Dim("n", max=9)},)
    relaxkit.compile(torch.export.export(net, (torch.ones(3, 32),), dynamic_shapes=sizes)).save(
        folder / "torch.rkx"
    )
    session = relaxkit.InferenceSession(layer.SerializeToString())
    objects = relaxkit.compile(layer), session, session.get_inputs(), relaxkit.RelaxkitError("stored")
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))

    files = [
        file for root in (package, package / "passes", package / "tir_kernels") for file in root.rglob("*.py")
    ]
    names = {
        ".".join(file.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__"): " ".join(
            name for name in defined_names(file) if not name.startswith("_")
        )
        for file in sorted(files)
        if file.name != "__main__.py"
    }
    (folder / "names.json").write_text(json.dumps(names, indent=0) + "\n")
