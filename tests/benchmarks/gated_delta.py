"""A decoder layer with gated delta attention at the widths of Qwen3.5-0.8B, with random weights. Needs torch."""

QWEN3_5_0_8B = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
}


class StateCache:
    """The part of transformers' cache that the layer uses, over tensors that are the model's inputs and outputs."""

    def __init__(self, conv_state=None, recurrent_state=None):
        self.conv_state = None if conv_state is None else conv_state.clone()
        self.recurrent_state = recurrent_state

    def get_conv_state(self, *_, **__):
        return self.conv_state

    def get_recurrent_state(self, *_, **__):
        return self.recurrent_state

    def update_conv_state(self, x, *_, conv_kernel_size, **__):
        self.conv_state = x[..., -conv_kernel_size:]
        return x

    def update_recurrent_state(self, state, *_, **__):
        self.recurrent_state = state

    def get_recurrent_states_to_keep(self, *_):
        return 0

    def is_recording_past(self, *_):
        return False

    def increase_count(self, *_):
        pass


def export_gated_delta_layer(path, *, token_count):
    """Export a prompt of `token_count` tokens, or a step on a state if that is 1. The chunk loop fixes the length."""
    import torch
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            config = qwen.Qwen3_5TextConfig(**QWEN3_5_0_8B, num_hidden_layers=1, layer_types=["linear_attention"])
            self.layer = qwen.Qwen3_5DecoderLayer(config, 0)

        def forward(self, x, *states):
            cache = StateCache(*states)
            y = self.layer(x, position_embeddings=None, cache=cache)
            return y, cache.conv_state, cache.recurrent_state

    torch.manual_seed(0)
    model = Layer().eval()
    mixer = model.layer.linear_attn
    shapes = {"hidden_states": (1, token_count, mixer.hidden_size)}
    if token_count == 1:
        shapes["past_conv"] = 1, mixer.conv_dim, mixer.conv_kernel_size
        shapes["past_recurrent"] = 1, mixer.num_v_heads, mixer.head_k_dim, mixer.head_v_dim
    inputs, output_names = tuple(map(torch.randn, shapes.values())), ["output", "present_conv", "present_recurrent"]
    torch.onnx.export(model, inputs, path, input_names=list(shapes), output_names=output_names, dynamo=True)
