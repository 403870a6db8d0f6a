"""Saves a Llama with random bf16 weights: `python -m bundle.random_llama SHAPE_JSON FOLDER`."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, LlamaConfig


@torch.no_grad()
def main(shape: str, folder: str) -> None:
    torch.manual_seed(0)
    config = LlamaConfig(**json.loads(shape), use_cache=False)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    # One core would take minutes to draw them, and the card need not hold them all.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for weight in model.parameters():
        if weight.dim() == 1:
            weight.fill_(1)
        else:
            weight.copy_(torch.empty_like(weight, device=device).normal_(std=0.02))
    model.save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
