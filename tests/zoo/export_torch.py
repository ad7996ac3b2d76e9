"""Regenerate exports/ and examples/encoder.onnx: `python -m tests.zoo.export_torch`. Needs torch and onnxscript."""

import numpy as np
import onnx
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa

from .data import RUNS, make_feeds
from .runtimes import run
from .torch_layers import CACHE_RUNS, CACHED, EXAMPLE, EXPORTS, PIXELS, TOKENS
from .torch_modules import ConvNet, Decoder, Encoder, Scores, eager

DYNAMO = None  # in place of an opset: the dynamo exporter at its default


def export(path, module, inputs, opset):
    torch.manual_seed(0)
    for name, parameter in module.named_parameters():
        is_scale = parameter.ndim == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, float(is_scale), 1.0 if "tokens" in name else 0.2)
    feed = make_feeds(inputs, CACHE_RUNS if inputs is CACHED else RUNS)[0]
    args = tuple(map(torch.from_numpy, feed.values()))
    axes = {
        name: {k: dim for k, dim in enumerate(shape) if isinstance(dim, str)} for name, (shape, _) in inputs.items()
    }
    outputs = {"output": next(iter(axes.values()))}
    if inputs is CACHED:
        outputs |= {name: {0: "batch", 2: "total"} for name in ("present_key", "present_value")}
    if opset is DYNAMO:
        shapes = [dict.fromkeys(dims, torch.export.Dim.DYNAMIC) for dims in axes.values()]
        options = {"dynamo": True, "dynamic_shapes": shapes, "external_data": False, "verbose": False}
    else:
        options = {"dynamo": False, "dynamic_axes": axes | outputs, "opset_version": opset}
    torch.onnx.export(module.eval(), args, path, input_names=list(inputs), output_names=list(outputs), **options)
    model = onnx.load(path)
    strip_traces(model)
    onnx.checker.check_model(model)
    assert all(np.isfinite(value).all() for value in run(model, feed, outputs))
    onnx.save(model, path)


def strip_traces(model):
    """Remove the metadata that quotes source files. Scope paths stay."""
    for node in model.graph.node:
        node.ClearField("doc_string")
        for entry in [entry for entry in node.metadata_props if entry.key.endswith(("stack_trace", "fx_node"))]:
            node.metadata_props.remove(entry)


def main():
    export(EXAMPLE, Encoder(eager), TOKENS, 14)
    for name, module, inputs, opset in [
        ("encoder_script", Encoder(sdpa), TOKENS, 14),
        ("encoder_dynamo", Encoder(sdpa), TOKENS, DYNAMO),
        ("decoder_cache_script", Decoder(eager, depth=1), CACHED, 17),
        ("decoder_cache_dynamo", Decoder(sdpa, depth=1), CACHED, DYNAMO),
        ("decoder_fp16_script", Decoder(eager, depth=2).half(), TOKENS, 17),
        ("decoder_fp16_dynamo", Decoder(eager, depth=2).half(), TOKENS, DYNAMO),
        ("scores_script", Scores(), TOKENS, 17),
        ("scores_dynamo", Scores(), TOKENS, DYNAMO),
        ("convnet_script", ConvNet(), PIXELS, 13),
        ("convnet_dynamo", ConvNet(), PIXELS, DYNAMO),
    ]:
        export(EXPORTS / f"{name}.onnx", module, inputs, opset)


if __name__ == "__main__":
    main()
