"""Export models of real widths with random weights, each beside a hand-built graph. Needs torch and transformers.

python -m tests.benchmarks.random_models DIRECTORY NAME [--dtype float16] [--layers 8]
"""

import argparse
from pathlib import Path

import numpy as np

from tests.benchmarks import hand_built
from tests.benchmarks.pretrained import Recipe, create_feed, flatten_arguments, write_onnx

ORIGINAL, HAND_BUILT = "original.onnx", "hand_built.onnx"

# The widths of Llama 3.2 1B and of BERT base.
CONFIGS = {
    "llama": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 4096,
    },
    "bert": {},
}
RECIPES = {
    "llama_dynamo": Recipe("llama", ORIGINAL, 20, dynamo=True, cache=True),
    "llama_script": Recipe("llama", ORIGINAL, 17, cache=True),
    "bert_dynamo": Recipe("bert", ORIGINAL, 20, dynamo=True),
    "bert_script": Recipe("bert", ORIGINAL, 17),
}


def create_model(model_type, dtype, layer_count, attention, **overrides):
    import torch
    from transformers import AutoConfig, AutoModel

    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, num_hidden_layers=layer_count, **CONFIGS.get(model_type, {}) | overrides)
    model = AutoModel.from_config(config, dtype=getattr(torch, dtype), attn_implementation=attention)
    randomize_vectors(model)
    return model


def randomize_vectors(model):
    """Exporters drop a bias of zeros, and merge equal vectors."""
    import torch

    for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
        vector.data += 0.02 * torch.randn_like(vector)


def export(name, directory, dtype, layer_count):
    """Write `ORIGINAL` and `HAND_BUILT` to `directory`."""
    recipe = RECIPES[name]
    directory.mkdir(parents=True, exist_ok=True)
    model = create_model(recipe.repository, dtype, layer_count, "sdpa" if recipe.dynamo else "eager")
    flat = flatten_arguments(model, recipe.cache)
    feed = create_feed(np.random.default_rng(0), flat, recipe.cache, 2, 16, "right")
    write_onnx(flat, feed, recipe, directory / ORIGINAL)
    hand_built.BUILDERS[recipe.repository](model).save(directory / HAND_BUILT)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("name", choices=RECIPES)
    parser.add_argument("--dtype", default="float16")
    parser.add_argument("--layers", type=int, default=8)
    args = parser.parse_args()
    export(args.name, args.directory, args.dtype, args.layers)


if __name__ == "__main__":
    main()
