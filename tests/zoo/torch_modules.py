"""The torch.nn modules behind the committed exports. Only `export_torch.py` imports this."""

import torch
from torch import nn
from torch.nn import functional

VOCABULARY, WIDTH, HIDDEN, HEADS, HEAD_SIZE = 32, 32, 40, 4, 8


def additive(keep, dtype):
    return torch.zeros_like(keep, dtype=dtype).masked_fill(~keep, torch.finfo(dtype).min)


def eager(q, k, v, bias):
    scores = q @ k.transpose(2, 3) * HEAD_SIZE**-0.5 + bias
    return scores.softmax(-1, dtype=torch.float32).to(v.dtype) @ v


def rotate(x, cos, sin):
    first, second = x[..., : HEAD_SIZE // 2], x[..., HEAD_SIZE // 2 :]
    return x * cos + torch.cat([-second, first], -1) * sin


class Attention(nn.Module):
    """The projections and the handling of heads, around `core(q, k, v, mask)`."""

    def __init__(self, core, kv_heads=HEADS, bias=True):
        super().__init__()
        self.core, self.kv_heads = core, kv_heads
        self.query, self.output = (nn.Linear(WIDTH, WIDTH, bias) for _ in range(2))
        self.key, self.value = (nn.Linear(WIDTH, kv_heads * HEAD_SIZE, bias) for _ in range(2))

    def forward(self, x, mask, tables=(), past=()):
        batch, length, _ = x.shape
        q, k, v = (
            project(x).view(batch, length, -1, HEAD_SIZE).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        if tables:
            q, k = rotate(q, *tables), rotate(k, *tables)
        if past:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        context = self.core(q, self.repeat(k), self.repeat(v), mask)
        return self.output(context.transpose(1, 2).reshape(batch, length, WIDTH)), (k, v)

    def repeat(self, x):
        if self.kv_heads == HEADS:
            return x
        batch, _, length, _ = x.shape
        copies = x[:, :, None].expand(batch, self.kv_heads, HEADS // self.kv_heads, length, HEAD_SIZE)
        return copies.reshape(batch, HEADS, length, HEAD_SIZE)


class EncoderLayer(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.attention, self.attention_norm = Attention(core), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))
        self.mlp_norm = nn.LayerNorm(WIDTH)

    def forward(self, x, bias):
        x = self.attention_norm(x + self.attention(x, bias)[0])
        return self.mlp_norm(x + self.mlp(x))


class Encoder(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(64, WIDTH)
        self.norm, self.layers = nn.LayerNorm(WIDTH), nn.ModuleList(EncoderLayer(core) for _ in range(2))

    def forward(self, input_ids, attention_mask):
        # Indices wrap around, so that any integers and any length are valid input.
        x = self.norm(self.tokens(input_ids % VOCABULARY) + self.positions(torch.arange(input_ids.shape[1]) % 64))
        bias = (1.0 - attention_mask[:, None, None].float()) * torch.finfo(torch.float32).min
        for layer in self.layers:
            x = layer(x, bias)
        return x


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class DecoderLayer(nn.Module):
    def __init__(self, core):
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(), Attention(core, kv_heads=2, bias=False)
        self.mlp_norm, self.act, self.down = RMSNorm(), nn.SiLU(), nn.Linear(HIDDEN, WIDTH, False)
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, False) for _ in range(2))

    def forward(self, x, bias, tables, past):
        update, present = self.attention(self.attention_norm(x), bias, tables, past)
        x = x + update
        normed = self.mlp_norm(x)
        return x + self.down(self.act(self.gate(normed)) * self.up(normed)), present


class Decoder(nn.Module):
    """Causal attention with grouped heads and RoPE. It takes a cache when it has one layer."""

    def __init__(self, core, depth):
        super().__init__()
        self.tokens, self.norm = nn.Embedding(VOCABULARY, WIDTH), RMSNorm()
        self.layers = nn.ModuleList(DecoderLayer(core) for _ in range(depth))
        self.register_buffer("rates", 100.0 ** -(torch.arange(0, HEAD_SIZE, 2) / HEAD_SIZE))

    def forward(self, input_ids, attention_mask, position_ids=None, past_key=None, past_value=None):
        x, past = self.tokens(input_ids), () if past_key is None else (past_key, past_value)
        length, total = input_ids.shape[1], attention_mask.shape[1]
        queries = torch.arange(total - length, total)
        bias = additive((torch.arange(total) <= queries[:, None]) & attention_mask[:, None, None].bool(), x.dtype)
        angles = (position_ids if past else queries[None])[:, None, :, None].float() * self.rates.float()
        angles = torch.cat([angles, angles], -1)
        tables = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x, present = layer(x, bias, tables, past)
        return (self.norm(x), *present) if past else self.norm(x)


def soft_capped(q, k, v, keep):
    scores = torch.tanh(q @ k.transpose(2, 3) * 0.25 / 3.0) * 3.0
    return (scores + additive(keep, q.dtype)).softmax(-1) @ v


def position_biased(q, k, v, keep):
    positions = torch.arange(q.shape[2])
    bias = -(positions[:, None] - positions).abs() * torch.tensor([0.5, 0.25, 0.125, 0.0625])[:, None, None]
    return (q @ k.transpose(2, 3) + bias + additive(keep, q.dtype)).softmax(-1) @ v


def selected(q, k, v, keep):
    return ((q / HEAD_SIZE**0.5) @ k.transpose(2, 3)).masked_fill(~keep, -1e9).softmax(-1) @ v


class Scores(nn.Module):
    """Three attentions that differ in what happens to the scores."""

    def __init__(self):
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.capped, self.biased, self.selected = map(Attention, (soft_capped, position_biased, selected))

    def forward(self, input_ids, attention_mask):
        x, keep = self.tokens(input_ids), attention_mask[:, None, None].bool()
        for attention in (self.capped, self.biased, self.selected):
            x = x + attention(x, keep)[0]
        return x


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 12, 3), nn.GroupNorm(3, 12), nn.SiLU())
        self.body = nn.Sequential(nn.Conv2d(12, 6, 3), nn.InstanceNorm2d(6, affine=True), nn.Hardswish())
        self.head = nn.Sequential(nn.Conv2d(6, 8, 1), nn.Mish(), nn.Conv2d(8, 16, 1), nn.GELU("tanh"))

    def forward(self, pixels):
        return functional.normalize(self.head(self.body(self.stem(pixels))), dim=1)
