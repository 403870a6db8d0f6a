"""A DCGAN that learns to draw discs: two engines, with their optimizers and weights offloaded.

The loop is plain PyTorch's. Forwards go through the bare modules, the discriminator takes two
backwards a step, and the generator's backward flows through the discriminator.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

import offramp

NOISE, WIDTH, SIDE, BATCH = 16, 16, 16, 32
CONFIG = {
    "train_micro_batch_size_per_gpu": BATCH,
    "gradient_clipping": 0,
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu"},
        "offload_param": {"device": "cpu"},
    },
}


def make_generator() -> nn.Module:
    return nn.Sequential(
        nn.ConvTranspose2d(NOISE, 2 * WIDTH, 4, bias=False),
        nn.BatchNorm2d(2 * WIDTH),
        nn.ReLU(),
        nn.ConvTranspose2d(2 * WIDTH, WIDTH, 4, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(WIDTH),
        nn.ReLU(),
        nn.ConvTranspose2d(WIDTH, 1, 4, stride=2, padding=1),
        nn.Tanh(),
    )


def make_discriminator() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, WIDTH, 4, stride=2, padding=1),
        nn.LeakyReLU(0.2),
        nn.Conv2d(WIDTH, 2 * WIDTH, 4, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(2 * WIDTH),
        nn.LeakyReLU(0.2),
        nn.Conv2d(2 * WIDTH, 1, 4),
    )


def discs(device: torch.device) -> Tensor:
    axis = torch.linspace(-1, 1, SIDE, device=device)
    x, y = torch.rand(2, BATCH, 1, 1, 1, device=device) * 0.8 - 0.4
    return torch.where((axis - x).square() + (axis[:, None] - y).square() < 0.25, 1.0, -1.0)


def loss_if(logits: Tensor, is_real: bool) -> Tensor:
    return binary_cross_entropy_with_logits(logits, torch.full_like(logits, is_real))


def offload(model: nn.Module) -> offramp.Engine:
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3, betas=(0.5, 0.999))
    return offramp.initialize(model=model, optimizer=optimizer, config=CONFIG)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--output", type=Path, help="a file to save the generator's weights in")
    arguments = parser.parse_args()
    generator, discriminator = make_generator(), make_discriminator()
    generator_engine, discriminator_engine = offload(generator), offload(discriminator)
    device, is_first_rank = generator_engine.device, generator_engine.global_rank == 0
    torch.manual_seed(generator_engine.global_rank)

    for step in range(1, arguments.steps + 1):
        fakes = generator(torch.randn(BATCH, NOISE, 1, 1, device=device))
        discriminator.zero_grad()  # Drops what the generator's last backward left there.
        discriminator_engine.backward(loss_if(discriminator(discs(device)), is_real=True))
        discriminator_engine.backward(loss_if(discriminator(fakes.detach()), is_real=False))
        discriminator_engine.step()

        loss = loss_if(discriminator(fakes), is_real=True)
        generator_engine.backward(loss)
        generator_engine.step()
        if is_first_rank and step % 100 == 0:
            print(f"step {step}: the generator's loss is {loss.item():.3f}")

    if not is_first_rank:
        return
    with torch.no_grad():
        samples = generator(torch.randn(BATCH, NOISE, 1, 1, device=device))[:3, 0]
    for row in torch.cat(list(samples), dim=1).tolist():
        print("".join("#" if value > 0 else "." for value in row))
    if arguments.output:
        torch.save(generator.state_dict(), arguments.output)


if __name__ == "__main__":
    main()
