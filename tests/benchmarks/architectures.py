"""Exports for `side_by_side`: real widths, a few layers and random weights. Needs torch, transformers and diffusers.

Each function writes one model to `path`, and a hand-built graph beside it if there is one.
"""

import numpy as np

from tests.benchmarks import hand_built
from tests.benchmarks.pretrained import Recipe, create_feed, flatten_arguments, write_onnx
from tests.benchmarks.random_models import HAND_BUILT, create_model, randomize_vectors

SMOLLM2_135M = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}
WHISPER_BASE = {"d_model": 512, "encoder_attention_heads": 8, "encoder_ffn_dim": 2048, "decoder_attention_heads": 8}


def _get_opset(dynamo):
    return 20 if dynamo else 17


def _create_model(model_type, layer_count, dynamo, **config):
    """Each exporter gets the attention that the fusers which are written for it expect."""
    return create_model(model_type, "float32", layer_count, "sdpa" if dynamo else "eager", **config)


def export_text_model(path, model_type, layer_count, *, dynamo, **config):
    model, has_cache = _create_model(model_type, layer_count, dynamo, **config), model_type != "bert"
    flat = flatten_arguments(model, has_cache)
    feed = create_feed(np.random.default_rng(0), flat, has_cache, 2, 16, "right")
    write_onnx(flat, feed, Recipe(model_type, path.name, _get_opset(dynamo), dynamo, has_cache), path)
    hand_built.BUILDERS[model_type](model).save(path.with_name(HAND_BUILT))


def export_mixtral(path):
    """One layer with 8 experts, of which a token selects 2. The exporter gathers each token's weights.

    At 128 tokens those take 6 GB, and at Mixtral's own widths of 4,096 and 14,336 they would take 180 GB.
    """
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 64}
    model = _create_model("mixtral", 1, True, num_attention_heads=16, num_key_value_heads=4, **sizes)
    model.set_experts_implementation("batched_mm")
    flat = flatten_arguments(model, has_cache=True)
    feed = create_feed(np.random.default_rng(0), flat, True, 2, 8, "right")
    write_onnx(flat, feed, Recipe("mixtral", path.name, _get_opset(True), dynamo=True, cache=True), path)


def _export_module(path, module, dynamo, **shapes):
    """The inputs are floats with a dynamic batch size, and the output is the module's first."""
    import torch

    class FirstOutput(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = module

        def forward(self, *inputs):
            return self.model(*inputs)[0]

    inputs = tuple(torch.randn(2, *shape) for shape in shapes.values())
    if dynamo:
        options = {"dynamic_shapes": (({0: torch.export.Dim.DYNAMIC},) * len(inputs),), "verbose": False}
    else:
        options = {"dynamic_axes": {name: {0: "batch"} for name in (*shapes, "output")}}
    options |= {"input_names": list(shapes), "output_names": ["output"], "opset_version": _get_opset(dynamo)}
    with torch.no_grad():
        torch.onnx.export(FirstOutput().eval(), inputs, path, dynamo=dynamo, **options)


def export_vit(path, *, dynamo):
    _export_module(path, _create_model("vit", 4, dynamo), dynamo, pixel_values=(3, 224, 224))


def export_whisper_encoder(path, *, dynamo):
    model = _create_model("whisper", 2, dynamo, decoder_layers=1, **WHISPER_BASE)
    _export_module(path, model.encoder, dynamo, input_features=(80, 3000))


def export_unet(path, *, dynamo):
    """The first two levels of Stable Diffusion 1.5, with one block each, for images of 256 by 256 pixels."""
    import torch
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    model = UNet2DConditionModel(
        block_out_channels=(320, 640),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=768,
    )
    randomize_vectors(model)
    _export_module(path, model, dynamo, sample=(4, 32, 32), timestep=(), encoder_hidden_states=(77, 768))
