use offramp_simd::{Dtype, MomentFormat};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::optim::Optimizer;

fn parameters() -> impl Strategy<Value = Vec<Parameter>> {
    let elements = prop_oneof![0..4usize, 0..40_000usize, 0..3_000_000usize];
    let dtype = prop::sample::select(vec![Dtype::F32, Dtype::Bf16, Dtype::F16]);
    let parameter =
        (elements, dtype).prop_map(|(elements, dtype)| Parameter::new("", elements, dtype));
    prop::collection::vec(parameter, 0..20)
}

fn on_nvme(host_memory_bytes: Option<u64>) -> Settings {
    Settings {
        swap_folder: Some(SwapFolder::new("swap")),
        host_memory_bytes,
        ..Settings::default()
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_element_has_one_place_within_the_cap(
        parameters in parameters(),
        cap in prop::option::of(0..200_000_000u64),
    ) {
        let plan = match Plan::new(parameters.clone(), &on_nvme(cap), 0) {
            Ok(plan) => plan,
            Err(error) => {
                prop_assert!(cap.is_some() && error.to_string().contains("offramp.host_memory"));
                return Ok(());
            }
        };
        prop_assert!(plan.host_bytes() <= cap.unwrap_or(u64::MAX));
        for (index, parameter) in parameters.iter().enumerate() {
            let (mut next, mut next_byte) = (0, None);
            for segment in plan.segments_of(index) {
                prop_assert_eq!((segment.elements.start, next % BLOCK_ELEMENTS), (next, 0));
                let byte = plan.weights.extents[segment.page].start + segment.weights.start;
                prop_assert_eq!(byte, next_byte.unwrap_or(byte));
                (next, next_byte) = (segment.elements.end, Some(byte + segment.weights.len()));
            }
            prop_assert_eq!(next, parameter.elements);
        }
        for page in 0..plan.pages.len() {
            let segments = plan.segments_in(page).iter();
            let fields: Vec<_> = segments.flat_map(|s| [&s.master_extra, &s.exp_avg, &s.exp_avg_sq]).collect();
            prop_assert!(fields.windows(2).all(|pair| pair[0].end <= pair[1].start));
            prop_assert!(fields.last().unwrap().end <= plan.state.extents[page].len());
        }
    }
}

#[test]
fn a_7b_model_takes_4_bytes_of_ram_and_10_of_disk_a_parameter() {
    let layer = Parameter::new("", 50_000_000, Dtype::Bf16);
    let plan = Plan::new(vec![layer; 140], &on_nvme(None), 0).unwrap();
    assert!((70_000_000_000..70_100_000_000).contains(&plan.disk_bytes()));
    assert!((28_000_000_000..28_000_000_000 + (256 << 20)).contains(&plan.host_bytes()));
}

#[test]
fn lion_and_adagrad_reserve_one_moment() {
    for optimizer in [Optimizer::Lion, Optimizer::Adagrad] {
        let settings = Settings {
            optimizer,
            ..on_nvme(None)
        };
        let layer = Parameter::new("", 1 << 20, Dtype::Bf16);
        assert_eq!(
            Plan::new(vec![layer], &settings, 0).unwrap().disk_bytes(),
            6 << 20
        );
    }
}

#[test]
fn compact_moments_take_6_and_4_and_an_eighth_bytes_of_disk() {
    for (moment_format, eighths) in [(MomentFormat::Bf16, 48), (MomentFormat::Int8, 33)] {
        let settings = Settings {
            moment_format,
            ..on_nvme(None)
        };
        let layer = Parameter::new("", 1 << 20, Dtype::Bf16);
        assert_eq!(
            Plan::new(vec![layer], &settings, 0).unwrap().disk_bytes(),
            eighths << 17
        );
    }
}

const GIB: u64 = 1 << 30;

fn seven_billion(trainable: bool) -> Vec<Parameter> {
    let mut layer = Parameter::new("", 50_000_000, Dtype::Bf16);
    layer.trainable = trainable;
    vec![layer; 140]
}

fn on_machine(machine_bytes: u64, mut settings: Settings) -> Settings {
    settings.ram.machine_bytes = Some(machine_bytes);
    settings
}

#[test]
fn without_a_cap_only_a_small_machine_moves_anything() {
    let plan =
        |bytes| Plan::new(seven_billion(true), &on_machine(bytes, on_nvme(None)), 0).unwrap();
    let [large, middle, small] = [256 * GIB, 24 * GIB, 12 * GIB].map(plan);
    for plan in [&large, &middle, &small] {
        assert_eq!(plan.state.resident_pages, 0);
    }
    assert_eq!(large.disk_bytes(), large.state.disk_bytes());
    assert!(middle.keeps_weights_resident() && middle.gradients.disk_bytes() > 0);
    assert!((17 * GIB..=18 * GIB).contains(&middle.host_bytes()));
    assert!((8 * GIB..=9 * GIB).contains(&small.host_bytes()));
    assert!(!small.keeps_weights_resident());
}

#[test]
fn the_machine_refuses_what_the_engines_need_together() {
    let mut settings = on_machine(32 * GIB, Settings::default());
    let plan = Plan::new(seven_billion(false), &settings, 0).unwrap();
    Budget::of(&settings).admit(&plan).unwrap();
    settings.ram.held_bytes = 20 * GIB;
    let refusal = Budget::of(&settings).admit(&plan).unwrap_err().to_string();
    assert!(refusal.contains("with the engines that it already has"));
}

#[test]
fn a_policy_and_its_reference_share_one_cap_in_either_order() {
    for (cap_bytes, is_policy_first) in [(20 * GIB, true), (40 * GIB, true), (26 * GIB, false)] {
        let mut settings = on_nvme(Some(cap_bytes));
        for trainable in [is_policy_first, !is_policy_first] {
            let pinned_bytes = Budget::of(&settings).pinned_ring_bytes();
            let plan = Plan::new(seven_billion(trainable), &settings, pinned_bytes).unwrap();
            settings.ram.held_under_cap_bytes += plan.host_bytes();
        }
        assert!((cap_bytes - GIB..=cap_bytes).contains(&settings.ram.held_under_cap_bytes));
    }
}

#[test]
fn beside_a_card_weights_spill_before_gradients() {
    let settings = on_nvme(Some(23 * GIB));
    let plan = |pinned_bytes| Plan::new(seven_billion(true), &settings, pinned_bytes).unwrap();
    let (on_cpu, on_card) = (plan(0), plan(128 << 20));
    assert!(on_cpu.keeps_weights_resident() && on_cpu.gradients.disk_bytes() > 3 * GIB);
    assert!(on_card.gradients.disk_bytes() == 0 && on_card.weights.disk_bytes() < 4 * GIB);
}

#[test]
fn rings_give_way_to_weights_and_gradients() {
    let settings = on_nvme(Some(416 << 20));
    let layers = vec![Parameter::new("", 3_290_000, Dtype::Bf16); 32];
    let plan = Plan::new(layers, &settings, Budget::of(&settings).pinned_ring_bytes()).unwrap();
    assert_eq!(plan.disk_bytes(), plan.state.disk_bytes());
    assert!(plan.journal.is_some());
}

#[test]
fn every_turn_of_the_journal_is_spread_over_all_drives() {
    let plan = Plan::new(seven_billion(true), &on_nvme(None), 0).unwrap();
    for drives in 1..=5 {
        let (pages, sizes) = plan.state.dealt_over(drives);
        assert_eq!(sizes.iter().sum::<u64>(), plan.state.disk_bytes());
        for (turn, drive) in (0..JOURNAL_STEPS).flat_map(|t| (0..drives).map(move |d| (t, d))) {
            let due = pages[turn..].iter().step_by(JOURNAL_STEPS).take(100);
            let share = due.filter(|page| page.drive == drive).count();
            assert!(
                share.abs_diff(100 / drives) <= 3,
                "{share} of 100 on one of {drives}"
            );
        }
    }
}

fn on_card(parameters: Vec<Parameter>, cap_bytes: u64) -> (Plan, Settings) {
    let settings = on_nvme(Some(cap_bytes));
    (
        Plan::new(parameters, &settings, 128 << 20).unwrap(),
        settings,
    )
}

fn demand(budget_bytes: u64, activation_bytes: u64, passes: u32) -> Demand {
    Demand {
        budget_bytes,
        activation_bytes,
        passes,
        weights_stay: false,
    }
}

/// In GiB: the weights, the gradients and the state that are in RAM.
fn resident(plan: &Plan) -> Vec<u64> {
    (plan
        .layouts()
        .map(|layout| layout.resident_bytes() as u64 / GIB))
    .collect()
}

#[test]
fn beside_activations_few_passes_keep_the_weights_in_ram_and_many_the_gradients() {
    let (plan, settings) = on_card(seven_billion(true), 24 * GIB);
    for (passes, expected) in [(1, [13, 1, 0]), (2, [13, 1, 0]), (16, [1, 13, 0])] {
        let wanted = demand(24 * GIB, 8 * GIB, passes);
        let new = Replanner::at_start_of(&plan)
            .answer(&plan, &settings, wanted)
            .1
            .unwrap();
        assert_eq!(resident(&new), expected, "{passes} passes");
        assert!(new.host_bytes() <= 16 * GIB && new.journal.is_some());
    }
}

#[test]
fn the_margin_of_activations_pushes_no_weight_out() {
    let (plan, settings) = on_card(seven_billion(true), 22 * GIB);
    let wanted = demand(22 * GIB, 8 * GIB, 1);
    let new = Replanner::at_start_of(&plan)
        .answer(&plan, &settings, wanted)
        .1
        .unwrap();
    assert!(new.keeps_weights_resident() && new.host_bytes() <= 14 * GIB);
}

#[test]
fn activations_come_before_frozen_weights_and_can_have_all_but_the_rings() {
    let (plan, settings) = on_card(seven_billion(false), 16 * GIB);
    let wanted = demand(16 * GIB, 100 * GIB, 1);
    let room_bytes = plan.activation_room(&settings, wanted);
    assert!((15 * GIB..16 * GIB).contains(&room_bytes));
    let new = Replanner::at_start_of(&plan)
        .answer(&plan, &settings, wanted)
        .1
        .unwrap();
    assert_eq!(new.host_bytes() + room_bytes, 16 * GIB);

    let held = Demand {
        weights_stay: true,
        ..wanted
    };
    let (replanner, new) = Replanner::at_start_of(&plan).answer(&plan, &settings, held);
    assert!(new.is_none() && plan.activation_room(&settings, held) < 3 * GIB);
    assert!(replanner.answer(&plan, &settings, wanted).1.is_some());
}

#[test]
fn batches_that_vary_a_little_move_nothing() {
    let (mut plan, settings) = on_card(seven_billion(true), 40 * GIB);
    let (mut replanner, first) = (Replanner::at_start_of(&plan), resident(&plan));
    let moves = [80, 88, 50, 89, 80, 95, 0].map(|tenths| {
        let wanted = demand(40 * GIB, tenths * GIB / 10, 16);
        let new;
        (replanner, new) = replanner.answer(&plan, &settings, wanted);
        let has_moved = new.map(|new| plan = new).is_some();
        assert!(plan.host_bytes() + wanted.activation_bytes <= 40 * GIB);
        has_moved
    });
    assert_eq!(moves, [true, false, false, false, false, true, true]);
    assert_eq!(resident(&plan), first);
}

#[test]
fn lengths_that_swing_move_pages_ever_more_seldom() {
    let (mut plan, settings) = on_card(seven_billion(true), 40 * GIB);
    let mut replanner = Replanner::at_start_of(&plan);
    let mut moves_for = |demands: &[(u64, u32)]| {
        let moved = demands.iter().filter(|&&(gibibytes, passes)| {
            let new;
            let wanted = demand(40 * GIB, gibibytes * GIB, passes);
            (replanner, new) = replanner.answer(&plan, &settings, wanted);
            let has_moved = new.map(|new| plan = new).is_some();
            assert!(plan.host_bytes() + wanted.activation_bytes <= 40 * GIB);
            has_moved
        });
        moved.count()
    };
    assert_eq!(moves_for(&[(20, 1), (2, 16)].repeat(100)), 3);
    assert_eq!(moves_for(&[(2, 16); 7]), 0);
    assert_eq!(moves_for(&[(2, 16)]), 1);
}
