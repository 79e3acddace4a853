"""Embed each line of a text file with Ray Data. The model is compiled once and pickled to the workers.

    pip install ".[ray,generate]"
    python examples/ray_embed.py model.onnx tokenizer.json lines.txt embeddings/

The model is a sentence encoder such as Xenova/all-MiniLM-L6-v2. The result is a folder of Parquet files.
When it starts, Ray itself asks the clouds' metadata servers where it runs; tests/runtime/test_ray.py shows
how to prevent that.
"""

import argparse
import json
import os

import numpy as np
import ray
from tokenizers import Tokenizer

import relaxkit

LONGEST = 256


class Embedder:
    def __init__(self, model: "ray.ObjectRef", tokenizer: str) -> None:
        self.model: relaxkit.Model = ray.get(model)
        loaded = Tokenizer.from_str(json.dumps(json.loads(tokenizer) | {"padding": None}))
        # From version 1 on, a tokenizer is compiled before it encodes.
        self.tokenizer = loaded.compile() if hasattr(loaded, "compile") else loaded

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        lines = [self.tokenizer.encode(str(text)).ids[:LONGEST] for text in batch["text"]]
        lengths = np.array([len(line) for line in lines])[:, None]
        mask = np.arange(lengths.max()) < lengths
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = np.concatenate(lines)
        known = {
            "input_ids": ids,
            "attention_mask": mask.astype(np.int64),
            "token_type_ids": np.zeros_like(ids),
        }
        states = self.model.run({spec.name: known[spec.name] for spec in self.model.inputs})[0]
        pooled = (states * mask[..., None]).sum(1)
        return batch | {"embedding": pooled / np.linalg.norm(pooled, axis=1, keepdims=True)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "tokenizer", "text", "output"):
        parser.add_argument(name, type=os.path.abspath)
    args = parser.parse_args()

    model = relaxkit.compile(args.model, threads=1)  # Ray gives each worker one core.
    ray.init()
    with open(args.tokenizer, encoding="utf-8") as file:
        arguments = (ray.put(model), file.read())
    workers = max(1, int(ray.available_resources()["CPU"]) - 1)
    embedded = ray.data.read_text(args.text).map_batches(
        Embedder,
        fn_constructor_args=arguments,
        batch_size=32,
        compute=ray.data.ActorPoolStrategy(size=workers),
    )
    embedded.write_parquet(args.output)


if __name__ == "__main__":
    main()
