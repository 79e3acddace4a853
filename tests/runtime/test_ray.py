import os
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest

from tests.runtime.models import ROOT


@pytest.mark.slow
def test_the_example_embeds_a_file_on_a_local_ray(tmp_path):
    pytest.importorskip("ray.data")
    parquet, hub = pytest.importorskip("pyarrow.parquet"), pytest.importorskip("huggingface_hub")
    from tokenizers import Tokenizer

    files = [
        hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ("onnx/model.onnx", "tokenizer.json")
    ]
    lines = [f"Line {n} says {'very ' * (n % 9)}little." for n in range(70)]
    (tmp_path / "lines.txt").write_text("\n".join(lines))
    command = [
        sys.executable,
        ROOT / "examples/ray_embed.py",
        *files,
        tmp_path / "lines.txt",
        tmp_path / "out",
    ]
    local = {"PYTHONPATH": str(ROOT), "RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0"}
    # Stay on loopback. Without a cluster file at home, Ray also probes the clouds' metadata servers.
    local |= {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "HOME": str(tmp_path)}
    (tmp_path / "ray_bootstrap_config.yaml").write_text("cluster_name: local")
    subprocess.run(command, env=os.environ | local, check=True)

    table = parquet.read_table(tmp_path / "out").to_pydict()
    assert sorted(table["text"]) == sorted(lines)
    tokenizer, session = Tokenizer.from_file(files[1]), onnxruntime.InferenceSession(files[0])
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    for text, embedding in zip(table["text"], table["embedding"], strict=True):
        ids = np.array([[token for token in tokenizer.encode(text).ids if token]])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        pooled = session.run(None, inputs)[0][0].mean(0)
        np.testing.assert_allclose(embedding, pooled / np.linalg.norm(pooled), atol=1e-4)
