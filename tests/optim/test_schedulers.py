"""The schedulers give DeepSpeed's rates, starting with the one in force before the first step."""

import math
from typing import Any

import pytest
import torch

import offramp
from offramp.schedulers import OneCycle, WarmupLR, build_scheduler

LINEAR = {"warmup_type": "linear", "warmup_num_steps": 4}
CYCLE = {"cycle_min_lr": 1, "cycle_max_lr": 5, "cycle_first_step_size": 4}
RANGE = {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 2, "lr_range_test_step_rate": 3}

# The rates of an optimizer that starts with lr=8.
SCHEDULES = [
    ("WarmupLR", LINEAR, [0, 0, 2, 4, 6, 8, 8]),
    ("WarmupLR", {"warmup_num_steps": 4}, [0, 0, 4, 4 * math.log2(3), 8, 8]),
    ("WarmupLR", {"warmup_num_steps": 0}, [0, 0, 8, 8]),
    ("WarmupLR", {**LINEAR, "warmup_min_lr": 1, "warmup_max_lr": 5}, [1, 1, 2, 3, 4, 5, 5]),
    (
        "WarmupDecayLR",
        {**LINEAR, "warmup_min_lr": 1, "warmup_max_lr": 5, "total_num_steps": 6},
        [1, 1, 2, 3, 4, 5, 3, 1, 1],
    ),
    ("WarmupDecayLR", LINEAR, [0, 0, 0.00025, 0.0005, 0.00075, 0.001, 0.001, 0.001]),
    (
        "WarmupCosineLR",
        {**LINEAR, "warmup_min_ratio": 0.5, "cos_min_ratio": 0.25, "total_num_steps": 7},
        [0, 4, 5, 6, 7, 6.5, 3.5, 2, 2],
    ),
    ("WarmupCosineLR", LINEAR, [0, 0, 2, 4, 6, 8, 8, 8]),
    ("OneCycle", CYCLE, [1, 2, 3, 4, 5, 4, 3, 2, 1, 1, 1]),
    ("OneCycle", {**CYCLE, "cycle_first_stair_count": 2}, [1, 1, 3, 3, 5, 3, 3, 1, 1]),
    (
        "OneCycle",
        {**CYCLE, "cycle_second_step_size": 2, "decay_step_size": 2, "decay_lr_rate": 2},
        [1, 2, 3, 4, 5, 3, 1, 1 / 2, 1 / 3],
    ),
    ("LRRangeTest", RANGE, [1, 2.5, 4, 5.5, 7]),
    ("LRRangeTest", {**RANGE, "lr_range_test_staircase": True}, [1, 1, 4, 4, 7]),
]


def adam(*rates: Any) -> torch.optim.Optimizer:
    return torch.optim.Adam([{"params": [torch.zeros(1)], "lr": rate} for rate in rates])


def follow(scheduler: Any, count: int, key: str = "lr") -> list[Any]:
    values = []
    for _ in range(count):
        values.append(scheduler.optimizer.param_groups[0][key])
        scheduler.optimizer.step()
        scheduler.step()
    return values


@pytest.mark.parametrize(("name", "params", "rates"), SCHEDULES)
def test_rates(name: str, params: dict[str, Any], rates: list[float]) -> None:
    scheduler = build_scheduler(name, params, adam(8))
    assert scheduler.get_last_lr() == pytest.approx(rates[:1])
    assert follow(scheduler, len(rates) - 1) == pytest.approx(rates[:-1])
    assert scheduler.get_last_lr() == scheduler.get_lr() == pytest.approx(rates[-1:])


@pytest.mark.parametrize("stop", [0, 3])
@pytest.mark.parametrize(("name", "params", "rates"), SCHEDULES)
def test_resuming_continues_the_schedule(
    name: str, params: dict[str, Any], rates: list[float], stop: int
) -> None:
    stopped, resumed = (build_scheduler(name, params, adam(8)) for _ in range(2))
    follow(stopped, stop)
    assert stopped.state_dict() == {"last_batch_iteration": stop - 1}
    resumed.load_state_dict(stopped.state_dict())
    assert follow(resumed, len(rates) - stop) == pytest.approx(rates[stop:])


def test_one_cycle_moves_momentum_against_the_rate() -> None:
    scheduler = OneCycle(
        adam(8), 1, 5, cycle_first_step_size=2, decay_step_size=1, decay_mom_rate=0.01
    )
    first, second = zip(*follow(scheduler, 6, "betas"), strict=True)
    assert first == pytest.approx([0.8, 0.85, 0.8, 0.85, 0.9, 0.909])
    assert set(second) == {0.99}


def test_one_cycle_can_leave_momentum_alone() -> None:
    scheduler = OneCycle(adam(8), 1, 5, cycle_momentum=False)
    assert set(follow(scheduler, 3, "betas")) == {(0.9, 0.999)}


def test_groups_keep_their_own_rates_and_tensors() -> None:
    tensor_rate = torch.tensor(4.0)
    optimizer = adam(8, tensor_rate)
    scheduler = WarmupLR(optimizer, [0, 2], warmup_num_steps=4, warmup_type="linear")
    scheduler.step(2)
    assert optimizer.param_groups[0]["lr"] == 4
    assert tensor_rate.item() == 3


def test_torch_schedulers_are_found_by_name() -> None:
    scheduler = build_scheduler("StepLR", {"step_size": 2, "gamma": 0.5}, adam(8))
    assert follow(scheduler, 5) == [8, 8, 4, 4, 2]


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("Warmup", {}, "scheduler.type: 'Warmup'"),
        ("Optimizer", {}, "scheduler.type: 'Optimizer'"),
        ("WarmupLR", {"warmup_steps": 5}, "scheduler.params.warmup_steps"),
        ("WarmupLR", {"warmup_num_steps": "auto"}, "scheduler.params.warmup_num_steps"),
        ("WarmupLR", {"warmup_max_lr": math.nan}, "warmup_max_lr must be"),
        ("WarmupLR", {"warmup_min_lr": [0, 0]}, "warmup_min_lr has 2 values for 1"),
        ("WarmupLR", {"warmup_type": "cosine"}, "warmup_type must be"),
        ("OneCycle", {"cycle_min_lr": 1}, "scheduler.params.cycle_max_lr"),
        ("OneCycle", {**CYCLE, "cycle_first_step_size": 0}, "cycle_first_step_size must be"),
        ("StepLR", {}, "scheduler.params.step_size"),
        ("StepLR", {"step_size": 2, "gamma": "half"}, "scheduler.params.gamma"),
        ("LinearLR", {"start_factor": 7}, "scheduler.params: LinearLR .*start_factor"),
    ],
)
def test_bad_input_names_the_key(name: str, params: dict[str, Any], message: str) -> None:
    with pytest.raises(ValueError, match=message):
        build_scheduler(name, params, adam(8))


def test_a_group_that_is_added_later_follows_the_schedule():
    optimizer = torch.optim.AdamW([torch.ones(1)], lr=0.1)
    scheduler = WarmupLR(optimizer, 0, None, 4, "linear")
    optimizer.add_param_group({"params": [torch.ones(1)], "lr": 0.01})
    for done in range(6):
        scheduler.step()
        expected = [rate * min(done / 4, 1) for rate in (0.1, 0.01)]
        assert [group["lr"] for group in optimizer.param_groups] == pytest.approx(expected)


def test_a_config_s_scheduler_keeps_the_script_s_rates_or_is_refused():
    def start(**params):
        model = torch.nn.Linear(2, 2)
        groups = [{"params": [model.weight], "lr": 0}, {"params": [model.bias]}]
        section = {"type": "WarmupDecayLR", "params": {"total_num_steps": 9} | params}
        own = torch.optim.AdamW(groups, 0.1)
        return offramp.initialize(model=model, optimizer=own, config={"scheduler": section})[3]

    assert start().max_lrs == start(warmup_max_lr=[0, 0.1]).max_lrs == [0, 0.1]
    for key in ("warmup_max_lr", "warmup_min_lr"):
        with pytest.raises(ValueError, match=f"{key} is 0.1, which would replace"):
            start(**{key: 0.1})
