#!/usr/bin/env bash
# install.sh PYTHON WHEEL: outside the checkout, installs the wheel and then the last commit by
# its git URL, and trains with each. PYTHON lends only the other libraries.
set -euo pipefail
python=$1 wheel=$(realpath "$2") root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

if "$python" -m zipfile --list "$wheel" | grep -E 'double|libcuda|libreroute|simulated_card|on-card'; then
    echo "the simulated card is in the wheel" >&2
    exit 1
fi

for source in "$wheel" "git+file://$root"; do
    rm -rf site
    CARGO_TARGET_DIR=$root/target "$python" -m pip install --quiet --no-deps --target site "$source"
    # Without a PATH there is no compiler for the package to lean on.
    PATH='' PYTHONPATH=site "$python" - <<'PYTHON'
import os

import torch

import offramp

assert offramp.__file__.startswith(os.getcwd()), offramp.__file__
offload = {"device": "nvme", "nvme_path": "swap"}
config = {
    "optimizer": {"type": "Adam", "params": {"lr": 0.05}},
    "zero_optimization": {"stage": 2, "offload_optimizer": offload},
}
engine, *_ = offramp.initialize(model=torch.nn.Linear(4, 1), config=config)
for _ in range(100):
    loss = (engine(torch.eye(4, device=engine.device)) - 3).square().mean()
    engine.backward(loss)
    engine.step()
assert loss < 0.1, loss
PYTHON
    echo 'import deepspeed; assert "offramp" in deepspeed.__version__' >script.py
    PATH='' PYTHONPATH=site "$python" site/bin/offramp run script.py
    PATH='' PYTHONPATH=site "$python" site/bin/offramp run --auto --no_python "$python" - <<'PYTHON' 2>&1 | tee log
import accelerate
import torch

accelerator, model = accelerate.Accelerator(), torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=0.05))
for _ in range(100):
    loss = (model(torch.eye(4, device=accelerator.device)) - 3).square().mean()
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
assert loss < 0.1, loss
PYTHON
    grep 'trains 5 parameters' log
    echo "trained after pip install $source"
done
