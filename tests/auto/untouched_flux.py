"""Scripts for a miniature Flux that know nothing of Offramp, and do what diffusers' trainers do.
They are run as those of `untouched.py` are, on the pipeline in FOLDER/../base."""

import sys
from functools import partial

import accelerate
import diffusers
import peft
import tokenizers
import torch
import transformers
from diffusers import FluxPipeline, FluxTransformer2DModel
from diffusers.training_utils import EMAModel, cast_training_params, free_memory
from peft.utils import get_peft_model_state_dict, set_peft_model_state_dict

from untouched import HAS_CARD, SCRIPTS, main

STEPS, SAVED_STEP, SIDE, CHANNELS = 4, 2, 8, 4
PICTURES = torch.rand(STEPS, 1, 3, SIDE, SIDE, generator=torch.Generator().manual_seed(0))
DTYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def save_base(folder, width, depth):
    """The transformer has 57 * width**2 parameters for each of `depth`, and T5 has 36."""
    torch.manual_seed(0)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"dog": 0, "cat": 1}, "dog"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="dog", model_max_length=4
    )
    clip = transformers.CLIPTextConfig(
        **dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], 8),
        **dict.fromkeys(["num_hidden_layers", "num_attention_heads", "bos_token_id"], 1),
        eos_token_id=2,
    )
    t5 = transformers.T5Config(
        vocab_size=8, d_model=width, d_kv=width // 2, num_heads=2, d_ff=4 * width
    )
    t5.num_layers = 3 * depth
    FluxPipeline(
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKL(
            block_out_channels=(4,), latent_channels=CHANNELS, norm_num_groups=1, shift_factor=0.1
        ),
        text_encoder=transformers.CLIPTextModel(clip),
        text_encoder_2=transformers.T5EncoderModel(t5),
        tokenizer=tokenizer,
        tokenizer_2=tokenizer,
        transformer=FluxTransformer2DModel(
            in_channels=4 * CHANNELS,
            num_layers=depth,
            num_single_layers=depth * 3 // 2,
            attention_head_dim=16,
            num_attention_heads=width // 16,
            joint_attention_dim=width,
            pooled_projection_dim=8,
            axes_dims_rope=(4, 6, 6),
        ),
    ).save_pretrained(folder, max_shard_size=40 * width**2 * depth)


class Job:
    def __init__(self, folder, precision):
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
        accelerate.utils.set_seed(0)
        self.accelerator = accelerate.Accelerator(mixed_precision=precision, cpu=not HAS_CARD)
        self.folder, self.base = folder, folder.parents[1] / "base"
        self.device, self.dtype = self.accelerator.device, DTYPES[precision]
        self.model = FluxTransformer2DModel.from_pretrained(self.base, subfolder="transformer")
        self.model.enable_gradient_checkpointing()
        self.frozen = FluxPipeline.from_pretrained(self.base, transformer=None)
        for part in (self.frozen.vae, self.frozen.text_encoder, self.frozen.text_encoder_2):
            part.requires_grad_(False).to(self.device, dtype=self.dtype)

    def loss_of(self, picture):
        with torch.no_grad():
            text, pooled, text_ids = self.frozen.encode_prompt(
                "cat", None, self.device, 1, None, None, 4
            )
        latents = self.frozen.vae.encode(picture.to(self.device, self.dtype)).latent_dist.sample()
        clean = FluxPipeline._pack_latents(latents, 1, CHANNELS, SIDE, SIDE)
        ids = FluxPipeline._prepare_latent_image_ids(
            1, SIDE // 2, SIDE // 2, self.device, self.dtype
        )
        noise, time = torch.randn_like(clean), torch.rand(1).to(self.device)
        noisy = torch.lerp(clean, noise, time.to(self.dtype))
        predicted = self.model(noisy, text, pooled, time, ids, text_ids.to(self.dtype)).sample
        return torch.nn.functional.mse_loss(predicted.float(), (noise - clean).float())

    def train(self, is_resumed, after_step=lambda: None):
        accelerator, figures = self.accelerator, []
        trained = [one for one in self.model.parameters() if one.requires_grad]
        optimizer = torch.optim.AdamW(trained, lr=self.rate)
        self.model, optimizer = accelerator.prepare(self.model.train(), optimizer)
        if is_resumed:
            accelerator.load_state(self.folder / "state")
        for step in range(SAVED_STEP * is_resumed, STEPS):
            with accelerator.accumulate(self.model):
                accelerator.backward(loss := self.loss_of(PICTURES[step]))
                norm = accelerator.clip_grad_norm_(self.model.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
            after_step()
            figures.append([loss.item(), norm.item()])
            if step + 1 == SAVED_STEP:
                accelerator.save_state(self.folder / "state")
            if step == SAVED_STEP:
                figures[-1].append(self.validate())
        return figures

    def validate(self):
        model = self.accelerator.unwrap_model(self.model)
        return self.draw(
            FluxPipeline.from_pretrained(self.base, transformer=model, dtype=self.dtype)
        )

    def draw(self, pipeline):
        pipeline.to(self.device).set_progress_bar_config(disable=True)
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            picture = pipeline(
                "cat",
                **dict.fromkeys(["height", "width"], SIDE),
                num_inference_steps=2,
                max_sequence_length=4,
                generator=torch.Generator().manual_seed(0),
                output_type="pt",
            ).images
        del pipeline
        free_memory()
        return picture.float().std().item()


class Lora(Job):
    rate = 1e-2

    def run(self, is_resumed):
        def save(models, weights, folder):
            weights.pop()
            FluxPipeline.save_lora_weights(folder, get_peft_model_state_dict(models.pop()))

        def load(models, folder):
            saved = FluxPipeline.lora_state_dict(folder)
            adapter = {key.removeprefix("transformer."): saved[key] for key in saved}
            while models:
                model = models.pop()
                assert not set_peft_model_state_dict(model, adapter).unexpected_keys
                widen(model)
            assert model is self.model

        def widen(model):
            if self.dtype == torch.float16:
                cast_training_params(model)

        self.model.requires_grad_(False).to(self.device, dtype=self.dtype)
        targets = ["to_q", "to_k", "to_v", "to_out.0", "ff.net.2"]
        self.model.add_adapter(
            peft.LoraConfig(r=2, init_lora_weights="gaussian", target_modules=targets)
        )
        widen(self.model)
        self.accelerator.register_save_state_pre_hook(lambda models, *rest: save(models[:], *rest))
        self.accelerator.register_load_state_pre_hook(load)
        figures = self.train(is_resumed)
        model = self.accelerator.unwrap_model(self.model).to(torch.float32)
        FluxPipeline.save_lora_weights(self.folder, get_peft_model_state_dict(model))
        final = FluxPipeline.from_pretrained(self.base, dtype=self.dtype)
        final.load_lora_weights(self.folder)
        return [*figures, [self.draw(final)]]


class Whole(Job):
    rate = 1e-4

    def run(self, is_resumed):
        def save(models, weights, folder):
            self.average.save_pretrained(f"{folder}/average")
            models[0].save_pretrained(f"{folder}/transformer")
            weights.pop()

        def load(models, folder):
            loaded = EMAModel.from_pretrained(f"{folder}/average", FluxTransformer2DModel)
            self.average.load_state_dict(loaded.state_dict())
            self.average.to(self.device)
            saved = FluxTransformer2DModel.from_pretrained(folder, subfolder="transformer")
            models.pop().load_state_dict(saved.state_dict())

        kind = {"model_cls": FluxTransformer2DModel, "model_config": self.model.config}
        self.average = EMAModel(self.model.parameters(), decay=0.8, foreach=is_resumed, **kind)
        self.average.to(self.device)
        self.accelerator.register_save_state_pre_hook(save)
        self.accelerator.register_load_state_pre_hook(load)
        figures = self.train(is_resumed, lambda: self.average.step(self.model.parameters()))
        model = self.accelerator.unwrap_model(self.model)
        self.average.copy_to(model.parameters())
        FluxPipeline.from_pretrained(self.base, transformer=model).save_pretrained(self.folder)
        final = FluxPipeline.from_pretrained(self.folder, dtype=self.dtype)
        return [*figures, [self.draw(final)]]

    def validate(self):
        self.average.store(self.model.parameters())
        self.average.copy_to(self.model.parameters())
        figure = super().validate()
        self.average.restore(self.model.parameters())
        return figure


def both_runs(kind, precision, folder):
    unbroken = kind(folder, precision).run(False)
    free_memory()
    resumed = unbroken[:SAVED_STEP] + kind(folder, precision).run(True)
    free_memory()
    return {
        name: [figure for step in steps for figure in step]
        for name, steps in {"unbroken": unbroken, "resumed": resumed}.items()
    }


for kind in (Lora, Whole):
    for precision in DTYPES:
        SCRIPTS[f"{kind.__name__.lower()}_{precision}"] = partial(both_runs, kind, precision)

if __name__ == "__main__":
    main(*sys.argv[1:])
