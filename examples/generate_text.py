"""Greedy text generation with each layer's past and present bound to one buffer, so that no step copies the cache.

scopefuse fuse model.onnx --target onnxruntime
python generate_text.py model.fused.onnx tokenizer.json "Once upon a time" "The capital of France is"

The model has the interface of a Hugging Face export: input_ids, attention_mask, optionally position_ids, and the past
tensors; then the logits, and the present tensors in the order of the past ones.
"""

import argparse
import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnxruntime as ort

CACHE_DTYPES = {"tensor(float)": np.float32, "tensor(float16)": np.float16}


def bind_cache(session, binding, batch_size, capacity):
    """Return the buffers, which must outlive the binding."""
    pasts = [info for info in session.get_inputs() if info.type in CACHE_DTYPES]
    buffers = []
    for past, present in zip(pasts, session.get_outputs()[1:], strict=True):
        _, head_count, _, head_size = past.shape
        zeros = np.zeros((batch_size, head_count, capacity, head_size), CACHE_DTYPES[past.type])
        buffers.append(ort.OrtValue.ortvalue_from_numpy(zeros))
        binding.bind_ortvalue_input(past.name, buffers[-1])
        binding.bind_ortvalue_output(present.name, buffers[-1])
    return buffers


def generate_tokens(session, prompts, token_count):
    """Return `token_count` tokens for each prompt, a list of token ids. Shorter prompts are padded on the left."""
    length = max(map(len, prompts))
    tokens = np.array([[0] * (length - len(prompt)) + prompt for prompt in prompts])
    mask = np.array([[0] * (length - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    input_names, logits_name = {info.name for info in session.get_inputs()}, session.get_outputs()[0].name
    binding = session.io_binding()
    binding.bind_output(logits_name)
    buffers = bind_cache(session, binding, len(prompts), length + token_count)
    generated = []
    for _ in range(token_count):
        # The length of the mask tells the model how many rows of the buffers are in use.
        positions = np.maximum(mask.cumsum(1) - 1, 0)[:, -tokens.shape[1] :].copy()
        for name, array in {"input_ids": tokens, "attention_mask": mask, "position_ids": positions}.items():
            if name in input_names:
                binding.bind_cpu_input(name, array)
        binding.bind_output(logits_name)
        session.run_with_iobinding(binding)
        tokens = binding.get_outputs()[0].numpy()[:, -1:].argmax(-1)
        mask = np.concatenate([mask, np.ones_like(tokens)], 1)
        generated.append(tokens)
    del buffers
    return np.concatenate(generated, 1).tolist()


def main():
    from tokenizers import Tokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("tokenizer")
    parser.add_argument("prompts", nargs="+")
    parser.add_argument("--tokens", type=int, default=64)
    args = parser.parse_args()
    tokenizer = Tokenizer.from_file(args.tokenizer)
    prompts = [tokenizer.encode(prompt).ids for prompt in args.prompts]
    continuations = generate_tokens(ort.InferenceSession(args.model), prompts, args.tokens)
    for prompt, continuation in zip(prompts, continuations, strict=True):
        print(tokenizer.decode(prompt + continuation), end="\n\n")


if __name__ == "__main__":
    main()
