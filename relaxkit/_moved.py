"""Keeps the modules and names of earlier releases importable where they were. Pickles name them too."""

import functools
import importlib
import importlib.machinery
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

# Each former module, and those that now hold its names. All are relative to the package.
_MODULES = {
    "cpu": ["base.cpu"],
    "errors": ["base.errors"],
    "extensions": ["base.extensions"],
    "passes.channels_last": ["passes.rewrite.channels_last"],
    "passes.epilogue": ["passes.core.epilogue"],
    "passes.fuse_attention": ["passes.fuse.attention", "passes.patterns.attention"],
    "passes.fuse_conv": ["passes.fuse.conv", "passes.patterns.window"],
    "passes.fuse_fma": ["passes.fuse.fma"],
    "passes.fuse_gated_mlp": ["passes.fuse.gated_mlp"],
    "passes.fuse_linear": ["passes.fuse.linear"],
    "passes.fuse_norm": ["passes.fuse.norm"],
    "passes.fuse_qkv": ["passes.fuse.qkv"],
    "passes.fuse_quantized": ["passes.fuse.quantized"],
    "passes.fuse_rope": ["passes.fuse.rope", "passes.patterns.rope"],
    "passes.graph": ["passes.core.graph"],
    "passes.hoist_slices": ["passes.rewrite.hoist_slices"],
    "passes.isolate_unfusable": ["passes.finalize.isolate_unfusable"],
    "passes.kv_cache": ["passes.rewrite.kv_cache"],
    "passes.legalize": ["passes.finalize.legalize"],
    "passes.lower.cpu.kv_cache": ["passes.lower.common.kv_cache"],
    "passes.lower.norm": ["passes.lower.common.matches"],
    "passes.plan_memory": ["passes.finalize.plan_memory"],
    "passes.precompute": ["passes.rewrite.precompute"],
    "passes.record": ["passes.core.record"],
    "passes.rule": ["passes.core.rule"],
    "passes.schedule": ["passes.finalize.schedule"],
    "passes.share_shapes": ["passes.finalize.share_shapes"],
    "passes.store_lets": ["passes.finalize.store_lets"],
    "passes.views": ["passes.core.views"],
    "pipeline": ["compiler.pipeline"],
    "runtime.archive": ["storage.archive"],
    "runtime.building": ["compiler.driver"],
    "runtime.cache": ["storage.cache"],
    "runtime.compiling": ["api.programs"],
    "runtime.cuda": ["runtime.devices.cuda"],
    "runtime.linking": ["compiler.link"],
    "runtime.lowering": ["compiler.calling", "compiler.units"],
    "runtime.model": ["api.model"],
    "runtime.onnx_source": ["compiler.sources.onnx_source"],
    "runtime.options": ["compiler.options"],
    "runtime.recipes": ["storage.recipes", "runtime.program"],
    "runtime.relax_source": ["compiler.sources.relax_source"],
    "runtime.session": ["integrations.onnxruntime.session"],
    "runtime.signature": ["base.signature"],
    "runtime.source": ["compiler.sources.origins"],
    "runtime.tensors": ["base.tensors"],
    "runtime.torch_source": ["compiler.sources.torch_source"],
    "runtime.variants": ["api.variants"],
    "target": ["base.target", "runtime.devices"],
    "tir_kernels.cpu.arithmetic": ["tir_kernels.formats.bfloat16", "tir_kernels.formats.int8"],
    "tir_kernels.cpu.blockwise": ["tir_kernels.formats.int8_blocks", "tir_kernels.formats.blockwise"],
    "tir_kernels.cpu.writer": ["tir_kernels.cpu.tail"],
    "torch_backend": ["integrations.torch.backend"],
    "tvm_import": ["base.tvm_import"],
    "tvm_private": ["base.tvm_private"],
    "weight_transforms": ["base.weight_transforms"],
    "weights": ["base.weights"],
}
# Names that left a module which is still there, or that changed.
_NAMES: dict[str, Callable[[], Any]] = {
    **{
        f"frontend.builder.{name}": functools.partial(lambda n: getattr(_module("frontend.values"), n), name)
        for name in (
            "FOLD_LIMIT",
            "NATIVE",
            "WIDENED",
            "WIDENED_WEIGHTS",
            "constant",
            "known",
            "storage_type",
        )
    },
    "frontend.converters.microsoft_attention.group_query_attention": lambda: (
        _module("frontend.converters.microsoft_caches").group_query_attention
    ),
    "frontend.converters.quantization.matmul_n_bits": lambda: (
        _module("frontend.converters.microsoft_blocks").matmul_n_bits
    ),
    "frontend.model.Source": lambda: _module("frontend.model").OnnxInput,
    "runtime.InferenceSession": lambda: _module("integrations.onnxruntime.session").InferenceSession,
    "runtime.Model": lambda: _module("api.model").Model,
    "runtime.compile": lambda: _module("api.model").compile,
    "runtime.compiling.lock": functools.cache(threading.RLock),
    "runtime.cuda.device": lambda: _module("runtime.devices").DEVICES["cuda"].open,
    "runtime.load": lambda: _module("api.model").load,
    "tir_kernels.cpu.product.Depth": lambda: _module("tir_kernels.cpu.blocking").Depth,
    "tir_kernels.cpu.product.block_words": lambda: _module("tir_kernels.cpu.blocking").block_words,
    "tir_kernels.cpu.arithmetic.Arithmetic": lambda: _module("tir_kernels.formats.float32").Float32,
    "tir_kernels.cpu.blockwise.Nibbles": lambda: (
        _module("tir_kernels.formats.scaled_integers").ScaledIntegers
    ),
}


def _module(name: str) -> Any:
    return importlib.import_module(f"relaxkit.{name}")


def attribute(module: str, name: str) -> Any:
    """What `module.name` used to be. It serves as a module's `__getattr__`."""
    former = f"{module}.{name}".removeprefix("relaxkit.")
    if former in _NAMES:
        return _NAMES[former]()
    if former in _MODULES:
        return _module(former)
    homes = _MODULES.get(module.removeprefix("relaxkit."), [])
    if homes and name == "__all__":
        return [each for home in homes for each in vars(_module(home)) if not each.startswith("_")]
    for home in homes if not name.startswith("__") else ():
        if name in vars(_module(home)):
            return getattr(_module(home), name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class _Importer:
    def find_spec(self, name: str, *_: Any) -> importlib.machinery.ModuleSpec | None:
        is_former = name.startswith("relaxkit.") and name.removeprefix("relaxkit.") in _MODULES
        return importlib.machinery.ModuleSpec(name, self) if is_former else None  # type: ignore[arg-type]

    def create_module(self, _: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = functools.partial(attribute, module.__name__)


def install() -> None:
    sys.meta_path.append(_Importer())  # type: ignore[arg-type]
