"""Trains a Llama of 192 MiB under Trainer, and holds each save to a fifth of that in RAM."""

import gc
import sys
from pathlib import Path

import offramp

offramp.replace_deepspeed()

import torch  # noqa: E402
import transformers  # noqa: E402
from safetensors.torch import load_file  # noqa: E402

from large_model import MIB, ram_growth  # noqa: E402


def save_twice(folder, stage, weights):
    offload = {"device": weights, "nvme_path": str(folder / "swap")}
    zero = {"stage": stage, "offload_optimizer": offload}
    config = {"train_micro_batch_size_per_gpu": "auto", "zero_optimization": zero}
    if stage == 3:
        zero["offload_param"], config["offramp"] = offload, {"device_memory": "16MiB"}
    arguments = transformers.TrainingArguments(
        str(folder), deepspeed=config, max_steps=1, save_strategy="no", disable_tqdm=True
    )
    shape = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 4}
    llama = transformers.LlamaConfig(vocab_size=64, num_hidden_layers=12, **shape)
    model = transformers.AutoModelForCausalLM.from_config(llama)
    data = [{"input_ids": [1, 2], "labels": [1, 2]}]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    trainer.train()
    trainer.model_wrapped.synchronize()
    for save in (trainer.save_model, lambda: trainer._save_checkpoint(trainer.model_wrapped, None)):
        with ram_growth() as growth:
            save()
        print(stage, weights, [size / MIB for size in growth])
        assert max(growth) <= 192 * MIB / 5
    for place in (folder, folder / "checkpoint-1"):
        saved = load_file(place / "model.safetensors")
        assert all(torch.equal(saved[name], p.cpu()) for name, p in model.named_parameters())
    trainer.model_wrapped.destroy()


for case in sys.argv[2:]:
    stage, weights = case.split("-")
    save_twice(Path(sys.argv[1]), int(stage), weights)
    gc.collect()
