"""A run that DeepSpeed began. With the real DeepSpeed, this makes `deepspeed_checkpoints`:

DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 support/moving_over.py CASE ...

The cases are those of `CASES`, and "trainer" and "trainer_lora", which each need their own run.
"""

import argparse
import collections
import os
import shutil
import sys
from pathlib import Path

import numpy
import torch
from torch import nn

FIXTURES = Path(os.path.relpath(Path(__file__).parents[1] / "deepspeed_checkpoints"))
ADAMW = {"lr": 1e-2, "betas": (0.9, 0.99), "eps": 1e-6, "weight_decay": 0.1}
SCHEDULE = {
    "total_num_steps": 8,
    "warmup_min_lr": 2e-3,
    "warmup_max_lr": 1e-2,
    "warmup_num_steps": 2,
}
CLIP, ROWS, SAVED_STEPS = 0.1, 6, 3
CLIENT_STATE = {
    "epoch": 7,
    "counts": collections.Counter(a=3),
    "seen": torch.arange(6).view(2, 3).t(),
    "args": argparse.Namespace(name="run", scale=torch.tensor(0.5)),
    "losses": numpy.array([1.5, 2.5], dtype="float32"),
}
_BF16, _ON_CPU = {"bf16": {"enabled": True}}, {"offload_optimizer": {"device": "cpu"}}
_NVME = {"device": "nvme", "nvme_path": "swap"}
#: The `zero_optimization` section of each, and the rest of its config.
CASES = {
    "stage1": ({"stage": 1}, {}),
    "stage2": ({"stage": 2, "round_robin_gradients": True} | _ON_CPU, {}),
    "stage3": ({"stage": 3, "sub_group_size": 100} | _ON_CPU, {}),
    "stage3_nvme": ({"stage": 3, "offload_optimizer": _NVME}, {"aio": {"block_size": 1024}}),
    "stage3_three_ranks": ({"stage": 3}, {}),
    "stage1_bf16": ({"stage": 1}, _BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "stage2_bf16": ({"stage": 2} | _ON_CPU, _BF16),
    "stage3_bf16": ({"stage": 3} | _ON_CPU, _BF16),
    "stage2_fp16": (
        {"stage": 2},
        {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2}},
    ),
}


def waves(*shape, phase):
    """Values that do not depend on any release's random numbers."""
    steps = torch.arange(torch.Size(shape).numel(), dtype=torch.float64, device="cpu")
    return (steps.square() * 0.37 + phase).sin().float().view(shape)


class Model(nn.Module):
    """Sizes that no number of ranks divides, a tied weight, frozen ones, and a buffer."""

    def __init__(self, phase=0):
        super().__init__()
        self.first, self.frozen = nn.Linear(7, 47), nn.Linear(47, 5)
        self.middle, self.last = nn.Linear(5, 47), nn.Linear(7, 47, bias=False)
        self.last.weight = self.first.weight
        self.frozen.gain = nn.Parameter(torch.ones(()))
        self.frozen.requires_grad_(False)
        self.register_buffer("shift", waves(47, phase=phase))
        for at, parameter in enumerate(self.parameters()):
            parameter.data.copy_(waves(*parameter.shape, phase=phase + at) / 3)

    def forward(self, rows):
        rows = rows.to(self.first.bias.device, self.first.bias.dtype)
        hidden = self.middle(self.frozen(self.first(rows).tanh())).tanh()
        return ((hidden + self.last(rows)).float() - self.shift).square().mean()


def groups(model):
    trained = [p for p in model.parameters() if p.requires_grad]
    return [
        {"params": [p for p in trained if p.dim() > 1]},
        {"params": [p for p in trained if p.dim() == 1], "weight_decay": 0.0},
    ]


def batch(step, rank=0, ranks=1):
    return waves(ROWS, 7, phase=step).chunk(ranks)[rank]


def settings(case):
    zero, rest = CASES[case]
    return rest | {
        "train_batch_size": ROWS,
        "gradient_clipping": CLIP,
        "optimizer": {"type": "AdamW", "params": dict(ADAMW)},
        "scheduler": {"type": "WarmupDecayLR", "params": SCHEDULE},
        "zero_optimization": zero,
    }


def make_trainer(output, ranks=1, adapters=False, **options):
    import peft
    import transformers

    arguments = transformers.TrainingArguments(
        str(output),
        use_cpu=True,
        per_device_train_batch_size=4 // ranks,
        max_steps=6,
        learning_rate=1e-2,
        adam_epsilon=1e-5,
        weight_decay=0.1,
        max_grad_norm=CLIP,
        lr_scheduler_type="cosine",
        logging_steps=1,
        disable_tqdm=True,
        **{"save_strategy": "no"} | options,
    )
    shape = {"hidden_size": 8, "intermediate_size": 12, "num_attention_heads": 2}
    llama = transformers.LlamaConfig(
        vocab_size=17, num_hidden_layers=1, tie_word_embeddings=adapters, **shape
    )
    model = transformers.LlamaForCausalLM(llama)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2)) if adapters else model
    for at, parameter in enumerate(model.parameters()):
        parameter.data.copy_(waves(*parameter.shape, phase=at) / 3)
    rows = (waves(24, 9, phase=0) * 8 + 8.5).long()
    data = [{"input_ids": row, "labels": row} for row in rows]
    return transformers.Trainer(model, arguments, train_dataset=data)


def trainer_settings(adapters):
    automatic = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_clipping")
    zero = {"stage": 3 if adapters else 2} | _ON_CPU
    return dict.fromkeys(automatic, "auto") | {"zero_optimization": zero}


def _save_with_deepspeed(case, rank, ranks):
    import deepspeed
    from deepspeed.runtime.swap_tensor import optimizer_utils
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    optimizer_utils.MIN_AIO_BYTES = 1024  # Or a model this small would stay in RAM.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True
    model = Model()
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=groups(model), config=settings(case)
    )
    for step in range(SAVED_STEPS):
        engine.backward(engine(batch(step, rank, ranks)))
        engine.step()
    engine.save_checkpoint(str(FIXTURES / case), client_state=CLIENT_STATE)
    if engine.zero_optimization_stage() < 3:  # Its readers find only the first group's moments.
        engine.optimizer._hp_optimizer_states_linked = False
        engine.optimizer._lazy_init_hp_params_optimizer_state()
    state = {"loss_scale": torch.tensor(float(getattr(engine.optimizer, "cur_scale", 1)))}
    for name, p in model.named_parameters():
        if p.requires_grad:
            state[f"{name}.master"] = safe_get_full_fp32_param(p)
            for key in ("exp_avg", "exp_avg_sq"):
                state[f"{name}.{key}"] = safe_get_full_optimizer_state(p, key)
    if rank == 0:
        torch.save(
            {name: t.detach().clone() for name, t in state.items()}, FIXTURES / case / "state.pt"
        )


def _save_with_trainer(case, rank, ranks):
    options, adapters = {"save_strategy": "steps", "save_steps": SAVED_STEPS}, "lora" in case
    config = trainer_settings(adapters)
    make_trainer(FIXTURES / case, ranks, adapters, deepspeed=config, **options).train()
    torch.distributed.barrier()
    if rank == 0:
        shutil.rmtree(FIXTURES / case / "checkpoint-6")


if __name__ == "__main__":
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    for case in sys.argv[1:]:
        (_save_with_deepspeed if case in CASES else _save_with_trainer)(case, rank, ranks)
    for pattern in ("*.py", "README.md", "training_args.bin", "rng_state*") if rank == 0 else ():
        for path in FIXTURES.rglob(pattern):
            path.unlink()
