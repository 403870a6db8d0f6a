"""The yardstick's job for diffusion: LoRA on Flux's 12B, under Accelerate without a config.

A step is one picture of 1,024 pixels a side, which with its prompt is 4,608 tokens. Its latents and
its prompt's embeddings are at hand, as they are in a trainer that caches them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate  # type: ignore[import-untyped]
import diffusers
import peft
import torch

SIDE_TOKENS, PROMPT_TOKENS, PROMPT_WIDTH, POOLED_WIDTH, CHANNELS = 64, 512, 4096, 768, 64
TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj"]
TARGETS += ["to_add_out", "net.0.proj", "net.2"]


def save_model(folder: Path, narrowing: int, **depths: int) -> None:
    kind: Any = diffusers.FluxTransformer2DModel
    torch.set_default_dtype(torch.bfloat16)
    model = kind(
        in_channels=CHANNELS // narrowing,
        attention_head_dim=128 // narrowing,
        axes_dims_rope=[size // narrowing for size in (16, 48, 64)],
        joint_attention_dim=PROMPT_WIDTH // narrowing,
        pooled_projection_dim=POOLED_WIDTH // narrowing,
        **depths,
    )
    torch.set_default_dtype(torch.float32)
    model.save_pretrained(folder)


def train(
    folder: Path, narrowing: int, steps: int, before_step: Callable[[int, Any], None]
) -> None:
    accelerator = accelerate.Accelerator(mixed_precision="bf16")
    place = {"device": accelerator.device, "dtype": torch.bfloat16}
    kind: Any = diffusers.FluxTransformer2DModel
    model = kind.from_pretrained(folder).requires_grad_(False).to(**place)
    model.enable_gradient_checkpointing()
    model.add_adapter(peft.LoraConfig(r=16 // narrowing, target_modules=TARGETS))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-5)
    model, optimizer = accelerator.prepare(model.train(), optimizer)

    tokens, words = SIDE_TOKENS**2 // narrowing, PROMPT_TOKENS // narrowing
    sizes = {
        "hidden_states": (1, tokens, CHANNELS // narrowing),
        "encoder_hidden_states": (1, words, PROMPT_WIDTH // narrowing),
        "pooled_projections": (1, POOLED_WIDTH // narrowing),
        "img_ids": (tokens, 3),
        "txt_ids": (words, 3),
    }
    batch = {name: torch.randn(size, **place) for name, size in sizes.items()}
    for step in range(steps):
        predicted = model(**batch, timestep=torch.rand(1, device=accelerator.device)).sample
        accelerator.backward((predicted.float() - batch["hidden_states"]).square().mean())
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        before_step(step, optimizer)
        optimizer.step()
        optimizer.zero_grad()
