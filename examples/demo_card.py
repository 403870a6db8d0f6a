"""Runs trainer.py on a simulated card smaller than its model, resumes it, and checks both runs."""

import filecmp
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
CARD_MIB, STEPS = 256, 16
WEIGHTS = "model.safetensors"


def train(output: Path, *extra: str) -> dict[str, Any]:
    """Returns the final metrics."""
    script = f"""
        --length 64 --max_steps {STEPS} --gradient_accumulation_steps 2 --learning_rate 1e-4
        --per_device_train_batch_size 1 --per_device_eval_batch_size 1 --gradient_checkpointing
        --eval_on_start --logging_steps 2 --save_steps {STEPS // 2} --disable_tqdm true
    """
    command: list[str | Path] = [ROOT / "gpu/double/on-card", "--mib", str(CARD_MIB)]
    command += [sys.executable, "-m", "offramp", "run", "--auto", "--nvme-path", "swap"]
    command += [ROOT / "examples/trainer.py", "--output_dir", output]
    if status := subprocess.call([*command, *script.split(), *extra], cwd=output.parent):
        raise SystemExit(f"FAILED: the {output.name} run exited with status {status}")
    return dict(json.loads((output / "eval_results.json").read_text()))


def check(folder: Path) -> dict[str, bool]:
    """Each claim, and whether it holds."""
    first, second, halfway = folder / "first", folder / "second", f"checkpoint-{STEPS // 2}"
    metrics = train(first)
    resumed = train(second, "--resume_from_checkpoint", str(first / halfway))

    history = json.loads((first / "trainer_state.json").read_text())["log_history"]
    before = next(entry["eval_loss"] for entry in history if "eval_loss" in entry)
    after, peak_mib = metrics["eval_loss"], metrics["peak_gpu_bytes"] >> 20
    weights_mib = (first / WEIGHTS).stat().st_size >> 20
    return {
        f"{weights_mib} MiB of weights took {peak_mib} MiB of a simulated card's {CARD_MIB}": (
            0 < peak_mib <= CARD_MIB < weights_mib
        ),
        f"the loss on held-out text fell from {before:.3f} to {after:.3f}": after < 0.95 * before,
        # A run that started afresh would have saved it again.
        f"the second run began at {halfway}": not (second / halfway).exists(),
        "it ended with the same loss, and the same weights bit for bit": (
            resumed["eval_loss"] == after
            and filecmp.cmp(first / WEIGHTS, second / WEIGHTS, shallow=False)
        ),
    }


def main() -> None:
    os.environ["PYTHON"] = sys.executable  # The card is built for its PyTorch.
    # Not in /tmp, which may be RAM.
    with tempfile.TemporaryDirectory(prefix="demo-card-", dir=Path.cwd()) as folder:
        claims = check(Path(folder))
    for claim, holds in claims.items():
        print(f"{'ok' if holds else 'FAILED':<7}{claim}")
    sys.exit(not all(claims.values()))


if __name__ == "__main__":
    main()
