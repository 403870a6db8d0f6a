"""The names under `deepspeed`, as scripts use them. test_run.py launches this file."""

import abc
import argparse
import importlib
import importlib.metadata
import itertools
import json
import pickle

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


def test_any_other_name_can_be_imported_and_raises_when_it_is_used():
    assert not hasattr(deepspeed, "init_inference")
    import deepspeed.moe.utils as moe_utils
    from deepspeed.moe.layer import MoE
    from deepspeed.utils import OnDevice

    class Experts(MoE, abc.ABC):
        pass

    assert not isinstance(mlp(), MoE)
    for use, name in [
        (MoE, "moe.layer.MoE"),
        (Experts, "moe.layer.MoE"),
        (OnDevice, "utils.OnDevice"),
        (moe_utils.is_moe_param, "moe.utils.is_moe_param"),
    ]:
        with pytest.raises(NotImplementedError, match=f"Offramp .* deepspeed.{name}$"):
            use(mlp())
    with pytest.raises(AttributeError, match=r"get_accelerator\(\)\.Stream"):
        deepspeed.get_accelerator().Stream()


def test_only_stage_3_has_its_attributes():
    models = {stage: mlp() for stage in (2, 3)}
    for stage, model in models.items():
        deepspeed.initialize(model=model, config=config(zero_optimization={"stage": stage}))
    with deepspeed.zero.Init():
        built = mlp()
    for weight in (models[3][0].weight, built[0].weight):
        assert (weight.ds_shape, weight.ds_numel) == ((13, 7), 91)
        assert weight.ds_status == ZeroParamStatus.AVAILABLE
        assert b"ds_" not in pickle.dumps(weight)
    assert list(models[3].ds_external_parameters()) == []
    assert not hasattr(models[2][0].weight, "ds_shape")


def test_the_small_helpers():
    from deepspeed.compression.helper import recursive_getattr, recursive_setattr
    from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum, OffloadStateTypeEnum

    model = torch.nn.ModuleDict({"body": mlp()})
    recursive_setattr(model, "body.1", layer := torch.nn.ReLU())
    assert recursive_getattr(model, "body.1") is model.body[1] is layer
    assert list(itertools.islice(deepspeed.utils.RepeatingLoader([1, 2]), 5)) == [1, 2, 1, 2, 1]
    engine, _, loader, _ = deepspeed.initialize(model=model, config=config(), training_data=[1, 2])
    assert loader.num_workers == 2
    engine.offload_states([OffloadStateTypeEnum.lp_params], OffloadDeviceEnum.cpu)
    assert engine._consolidated_16bit_state_dict().keys() == model.state_dict().keys()


def test_the_accelerator_s_seeds_and_memory():
    accelerator = deepspeed.get_accelerator()
    accelerator.manual_seed(5)
    state, drawn = accelerator.get_rng_state(), torch.rand(1)
    accelerator.set_rng_state(state)
    assert (accelerator.initial_seed(), torch.rand(1)) == (5, drawn)
    accelerator.reset_peak_memory_stats()
    before = accelerator.memory_allocated()
    torch.ones(100 << 20, dtype=torch.uint8)
    assert 90 << 20 < accelerator.max_memory_allocated() - before < 120 << 20
    assert 0 < accelerator.available_memory() < accelerator.total_memory()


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
    from deepspeed.ops.lion import DeepSpeedCPULion, FusedLion

    # The first steps move a weight by the rate, less what epsilon takes from Adagrad's.
    for make, moved in (
        (lambda weights: DeepSpeedCPULion(weights, 0.5, (0.9, 0.99)), 0.5),
        (lambda weights: FusedLion(weights, 0.5, (0.9, 0.99)), 0.5),
        (lambda weights: DeepSpeedCPUAdagrad(weights, 0.5, 3.0), 0.125),
    ):
        weight = torch.zeros(1, requires_grad=True)
        weight.grad = torch.ones(1)
        make([weight]).step()
        assert weight.item() == -moved


def test_an_op_loads_without_a_compiler():
    builder = deepspeed.ops.op_builder.CPUAdamBuilder()
    assert builder.is_compatible()
    assert deepspeed.ops.__compatible_ops__[builder.NAME]
    assert not deepspeed.ops.__compatible_ops__["sparse_attn"]
    op = builder.load()
    with pytest.raises(NotImplementedError, match="adam_update"):
        op.adam_update()


def test_the_helpers_for_logging(caplog):
    deepspeed.init_distributed()
    with caplog.at_level("INFO", deepspeed.logger.name):
        deepspeed.utils.log_dist("100% ours", ranks=[RANK])
        deepspeed.utils.log_dist("another's", ranks=[RANK + 1])
        deepspeed.utils.set_log_level_from_string("warning")
        deepspeed.utils.log_dist("too low", ranks=[-1])
    assert caplog.messages == [f"[Rank {RANK}] 100% ours"]
    with pytest.raises(ValueError, match="loud"):
        deepspeed.utils.set_log_level_from_string("loud")
    deepspeed.runtime.utils.see_memory_usage("unforced")
    deepspeed.runtime.utils.see_memory_usage("before", force=True)
    assert [line.partition(":")[0] for line in caplog.messages[1:]] == ["before"] * (RANK == 0)
