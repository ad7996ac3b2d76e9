"""Export a PyTorch module and fuse its layers, with no file in between."""

import os

import torch

import scopefuse

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class Block(torch.nn.Module):
    """An RMSNorm and a gated MLP, written out as language models write them."""

    def __init__(self, width=16):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.rand(width) + 0.5)
        self.gate, self.up, self.down = (torch.nn.Linear(width, width) for _ in range(3))

    def forward(self, x):
        h = x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * self.gain
        return x + self.down(torch.nn.functional.silu(self.gate(h)) * self.up(h))


def export(module, example):
    """Returns the fused ModelProto and its report."""
    program = torch.onnx.export(module.eval(), (example,), dynamic_shapes=[{0: "batch"}], dynamo=True, verbose=False)
    return scopefuse.fuse(program.model_proto)


def main():
    import onnxruntime

    torch.manual_seed(0)
    module, x = Block(), torch.randn(2, 5, 16)
    model, report = export(module, x)
    (y,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), module(x), rtol=1e-4, atol=1e-5)
    print("Agrees with PyTorch:", dict(report.counts))


if __name__ == "__main__":
    main()
