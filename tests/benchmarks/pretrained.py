"""Export pretrained Hugging Face models for the benchmarks. Needs torch, transformers and onnxscript.

    python -m tests.benchmarks.pretrained DIRECTORY [NAME ...]

Next to each model is `<name>.npz` with PyTorch's results: `in{run}_{k}` is the model's k-th input and
`out{run}_{k}` its k-th output. Run 0 is padded on the right and run 1 on the left.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Recipe:
    repository: str
    file: str
    opset: int
    dynamo: bool = False
    cache: bool = False


RECIPES = {
    "bert": Recipe("google-bert/bert-base-uncased", "bert.onnx", 14),
    "gpt2": Recipe("openai-community/gpt2", "gpt2.onnx", 17),
    "smollm2": Recipe("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2/model.onnx", 20, dynamo=True),
    "smollm2_past": Recipe(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "smollm2_past/model.onnx", 20, dynamo=True, cache=True
    ),
}


def export(name, directory):
    """Return the path of the model `name` in `directory`, exporting it unless it is already there."""
    recipe = RECIPES[name]
    path = Path(directory, recipe.file)
    reference = path.with_name(f"{name}.npz")  # written last, so it marks a finished export
    if not (path.exists() and reference.exists()):
        path.parent.mkdir(parents=True, exist_ok=True)
        np.savez(reference, **_export(recipe, path))
    return path


def _export(recipe, path):
    import torch
    from transformers import AutoModel

    # Eager attention, because PyTorch's fused kernel and its own export disagree on fully masked rows.
    pretrained = AutoModel.from_pretrained(recipe.repository, dtype=torch.float32, attn_implementation="eager")
    model = flatten_arguments(pretrained, recipe.cache)
    rng = np.random.default_rng(0)
    feeds = [create_feed(rng, model, recipe.cache, *run) for run in ((2, 16, "right"), (3, 23, "left"))]
    arrays = {}
    for run, feed in enumerate(feeds):
        arrays |= {f"in{run}_{k}": value.numpy() for k, value in enumerate(feed.values())}
        arrays |= {f"out{run}_{k}": value.numpy() for k, value in enumerate(model(*feed.values()))}
    write_onnx(model, feeds[0], recipe, path)
    return arrays


def write_onnx(model, feed, recipe, path):
    import torch

    inputs = list(feed)
    outputs = ["last_hidden_state", *(name.replace("past_key_values", "present") for name in inputs[3:])]
    axes = {name: _dynamic_axes(name, recipe.cache) for name in inputs + outputs}
    if recipe.dynamo:
        shapes = tuple(dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC) for name in inputs)
        options = {"dynamo": True, "dynamic_shapes": (shapes,), "external_data": True, "verbose": False}
    else:
        options = {"dynamo": False, "dynamic_axes": axes}
    names = {"input_names": inputs, "output_names": outputs}
    with torch.no_grad():
        torch.onnx.export(model, tuple(feed.values()), path, opset_version=recipe.opset, **names, **options)


def flatten_arguments(model, has_cache):
    import torch
    from transformers import DynamicCache

    class Flat(torch.nn.Module):
        """The model with plain tensors for arguments and results, as the exporters need."""

        def __init__(self, model):
            super().__init__()
            self.model, self.config = model, model.config

        def forward(self, *args):
            named = dict(zip(("input_ids", "attention_mask", "position_ids"), args, strict=False))
            if not has_cache:
                return (self.model(**named, use_cache=False).last_hidden_state,)
            cache = DynamicCache()
            for index, (keys, values) in enumerate(zip(args[3::2], args[4::2], strict=True)):
                cache.update(keys, values, index)
                cache.layers[index].keys, cache.layers[index].values = keys, values  # else the graph copies them
            hidden = self.model(**named, past_key_values=cache, use_cache=True).last_hidden_state
            return hidden, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))

    return Flat(model).eval().requires_grad_(False)


def create_feed(rng, model, cache, batch, length, side):
    import torch

    tokens = torch.from_numpy(rng.integers(1000, 20000, (batch, length)))
    mask = (torch.arange(length) < length - 3 * torch.arange(batch)[:, None]).long()
    mask = mask if side == "right" else mask.flip(1)
    if not cache:
        return {"input_ids": tokens, "attention_mask": mask}
    # The cache is the model's own, of all but the last five tokens.
    config, past, positions = model.config, length - 5, (mask.cumsum(1) - 1).clamp(min=0)
    names = [f"past_key_values.{n}.{part}" for n in range(config.num_hidden_layers) for part in ("key", "value")]
    empty = [torch.zeros(batch, config.num_key_value_heads, 0, config.head_dim, dtype=model.model.dtype)] * len(names)
    _, *tensors = model(tokens[:, :past], mask[:, :past], positions[:, :past], *empty)
    feed = {"input_ids": tokens[:, past:], "attention_mask": mask, "position_ids": positions[:, past:]}
    return {name: value.contiguous() for name, value in (feed | dict(zip(names, tensors, strict=True))).items()}


def _dynamic_axes(name, cache):
    if name.endswith((".key", ".value")):
        return {0: "batch", 2: "past" if name.startswith("past") else "total"}
    return {0: "batch", 1: "total" if cache and name == "attention_mask" else "sequence"}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("names", nargs="*", metavar="name", help=f"any of {', '.join(RECIPES)}; all by default")
    args = parser.parse_args()
    if unknown := set(args.names) - RECIPES.keys():
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    for name in args.names or RECIPES:
        print(export(name, args.directory))


if __name__ == "__main__":
    main()
