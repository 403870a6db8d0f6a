"""The names under `deepspeed`, as scripts use them. test_run.py launches this file."""

import argparse
import importlib
import importlib.metadata
import json

import deepspeed
import pytest
import torch
from deepspeed.checkpoint.utils import clone_tensors_for_torch_save
from deepspeed.ops.adam import DeepSpeedCPUAdam
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.utils import safe_get_full_fp32_param, set_z3_leaf_modules

import offramp
from parity import RANK, RANKS, config, loss_of, mlp


def test_a_script_written_for_deepspeed(tmp_path):
    (path := tmp_path / "ds_config.json").write_text(json.dumps(config()))
    parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
    args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(path)])
    deepspeed.init_distributed()
    accelerator = deepspeed.get_accelerator()
    accelerator.set_device(deepspeed.comm.get_local_rank())
    with deepspeed.zero.Init(config_dict_or_path=args.deepspeed_config):
        model = mlp()
    optimizer = DeepSpeedCPUAdam(model.parameters())
    engine, *_ = deepspeed.initialize(args=args, model=model, optimizer=optimizer)
    before = safe_get_full_fp32_param(model[0].weight)
    engine.backward(loss_of(engine, 0))
    engine.step()
    accelerator.synchronize()
    assert not torch.equal(model[0].weight, before)
    assert type(engine) is deepspeed.DeepSpeedEngine is offramp.Engine
    assert torch.device(accelerator.current_device_name()) == engine.device
    assert torch.distributed.get_backend() == accelerator.communication_backend_name()
    assert (deepspeed.comm.get_rank(), deepspeed.comm.get_world_size()) == (RANK, RANKS)
    assert getattr(model[0].weight, "ds_status", None) != ZeroParamStatus.NOT_AVAILABLE


def test_any_other_name_is_an_error_that_names_it():
    with pytest.raises(AttributeError, match=r"Offramp .* deepspeed\.init_inference"):
        deepspeed.init_inference(mlp())
    with pytest.raises(ImportError, match=r"Offramp .* deepspeed\.ops\.lamb"):
        importlib.import_module("deepspeed.ops.lamb")
    with pytest.raises(ImportError, match=r"Offramp .* deepspeed\.utils\.OnDevice"):
        from deepspeed.utils import OnDevice  # noqa: F401
    with pytest.raises(AttributeError, match=r"get_accelerator\(\)\.Stream"):
        deepspeed.get_accelerator().Stream()


def test_it_has_metadata_but_is_not_listed_as_installed():
    assert importlib.metadata.version("deepspeed") == deepspeed.__version__
    assert deepspeed.__version__ not in {d.version for d in importlib.metadata.distributions()}


def test_leaf_modules_are_found_by_class_or_name():
    model = mlp()
    assert set_z3_leaf_modules(model, [torch.nn.Tanh, "Linear"]) == list(model)
    with pytest.raises(ValueError, match="Conv2d"):
        set_z3_leaf_modules(model, ["Conv2d"])


def test_clones_for_saving_are_copies_that_stay_tied():
    whole = torch.arange(6.0)
    clones = clone_tensors_for_torch_save({"a": whole[:2], "tied": whole[:2], "b": [whole[2:], 1]})
    whole.zero_()
    assert clones["a"] is clones["tied"]
    assert clones["a"].untyped_storage().nbytes() == 8
    assert (clones["a"].tolist(), clones["b"][0].tolist()) == ([0, 1], [2, 3, 4, 5])


def test_lion_and_adagrad_take_deepspeeds_arguments():
    from deepspeed.ops.adagrad import DeepSpeedCPUAdagrad
    from deepspeed.ops.lion import DeepSpeedCPULion

    # Both first steps move a weight by the rate, less what epsilon takes from Adagrad's.
    for make, moved in (
        (lambda weights: DeepSpeedCPULion(weights, 0.5, (0.9, 0.99)), 0.5),
        (lambda weights: DeepSpeedCPUAdagrad(weights, 0.5, 3.0), 0.125),
    ):
        weight = torch.zeros(1, requires_grad=True)
        weight.grad = torch.ones(1)
        make([weight]).step()
        assert weight.item() == -moved
