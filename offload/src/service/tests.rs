//! The decoder under seeded abuse, and a live service under clients that misbehave.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use offramp_gpu::{Device, Event, Host};
use offramp_simd::Dtype;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::protocol::{self, Loan, MAX_MESSAGE_BYTES, Request, Response, VERSION};
use super::{Client, Control, Opening, Options, Server, socket};
use crate::engine::{Engine, Milestone, Norm, Part, Placed, Terms};
use crate::optim::{Field, Group, LossScale};
use crate::plan::{Parameter, Settings};
use crate::session::{Call, Operand, Session, Step, Transport};

fn opening(job: &str) -> Opening {
    Opening {
        job: job.to_owned(),
        rank: 0,
        ranks: 1,
        outline: vec!["a line".to_owned()],
        parameters: vec![Parameter::new("weight", 6, Dtype::Bf16)],
        settings: Settings {
            gradient_clipping: Some(1.0),
            loss_scale: Some(LossScale {
                initial: 8.0,
                dynamic: true,
                window: 1000,
                hysteresis: 1,
                consecutive_hysteresis: false,
                minimum: 1.0,
            }),
            threads: Some(2),
            ..Settings::default()
        },
    }
}

fn open(job: &str) -> Value {
    json!(Request::Open(Box::new(opening(job))))
}

fn step(sum_of_squares: f64, first_non_finite: Option<usize>) -> Step {
    Step {
        norm: Norm {
            sum_of_squares,
            first_non_finite,
            any_gradient: true,
        },
        terms: Terms::default(),
        groups: vec![Group::adamw(0.1)],
        group_of: vec![Some(0)],
    }
}

fn push() -> Call {
    Call::PushGradients {
        parameters: vec![0],
        dtype: Dtype::Bf16,
        scale: 0.5,
    }
}

fn memo() -> Value {
    json!({"step": 1, "state": "{}", "tensors": [["mean", "F32", [1]]], "buffers": []})
}

fn description() -> Value {
    let tensor = json!({
        "name": "weight", "keys": ["weight"], "kind": "trained", "dtype": "BF16", "shape": [2, 3],
        "order": [],
    });
    json!({
        "model": {"tensors": [tensor], "without_frozen": false, "config": null},
        "shards": [{"parameter": 0, "tensor": tensor, "start": 0, "with_gradient": false}],
    })
}

fn loan(len_bytes: usize, on_device: bool) -> Loan {
    Loan {
        id: 3,
        len_bytes,
        on_device,
    }
}

/// Requests to be damaged. None of them names a file.
fn samples() -> Vec<Value> {
    let (parameter, field, timeout_ms) = (0, Field::Master, 50);
    let waits = [
        Milestone::Weights(0),
        Milestone::GradientsBelow(9),
        Milestone::Fetched(0),
        Milestone::Idle,
    ];
    let waits = waits.map(|milestone| Call::Wait {
        milestone,
        timeout_ms,
    });
    let bare = [
        Call::ClearGradient(0),
        Call::Norm,
        Call::Squares,
        Call::WeightsOffset(0),
        Call::StepCount(0),
        Call::SetStepCount {
            parameter,
            count: 4,
        },
        Call::Invitation,
        Call::Join {
            invitations: vec![(1, "{}".to_owned())],
            timeout_seconds: 9,
        },
        Call::Fail("why".to_owned()),
        Call::Stats,
        Call::Restore {
            shards: parse(description()["shards"].take()),
            restore: parse(json!("weights")),
        },
    ];
    let parts = vec![Part {
        peer: None,
        parameter,
    }];
    let bytes = 0..12;
    let tensors = vec![Placed {
        parameter,
        parts,
        bytes,
    }];
    let on_device = [
        push(),
        Call::FetchGradient(0),
        Call::Fetch { parameter, tensors },
        Call::AttachMirror(0),
        Call::PullWeights(0),
    ];
    let in_ram = [
        (Call::WriteWeights(0), 12),
        (Call::NoteOverwrite(0), 12),
        (Call::Read { parameter, field }, 24),
        (Call::Write { parameter, field }, 24),
    ];
    let others = [
        Request::List,
        Request::Drop("job".to_owned()),
        Request::Open(Box::new(opening("job"))),
        Request::Stage(parse(memo()), loan(4, false)),
        Request::Step(step(0.0, None)),
        Request::Commit(parse(description())),
        Request::Recall(loan(4, false)),
        Request::Continue(true),
    ];
    (waits
        .into_iter()
        .chain(bare)
        .map(|call| Request::Call(call, None)))
    .chain(on_device.map(|call| Request::Call(call, Some(loan(12, true)))))
    .chain(in_ram.map(|(call, bytes)| Request::Call(call, Some(loan(bytes, false)))))
    .chain(others)
    .map(|request| json!(request))
    .collect()
}

fn parse<T: serde::de::DeserializeOwned>(value: Value) -> T {
    serde_json::from_value(value).unwrap()
}

fn decode(bytes: &[u8]) -> std::io::Result<Request> {
    protocol::receive(bytes)
}

/// `value` with its `at`-th leaf, counting round, replaced.
fn with_leaf(mut value: Value, at: usize, leaf: &Value) -> Value {
    fn leaves<'a>(value: &'a mut Value, found: &mut Vec<&'a mut Value>) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| leaves(item, found)),
            Value::Object(items) => items.values_mut().for_each(|item| leaves(item, found)),
            _ => found.push(value),
        }
    }
    let mut found = Vec::new();
    leaves(&mut value, &mut found);
    let count = found.len();
    *found[at % count] = leaf.clone();
    value
}

fn odd_leaves() -> Vec<Value> {
    let values = json!([
        null,
        -1,
        0,
        1,
        7,
        1u64 << 39,
        u64::MAX,
        1e308,
        "",
        "../x",
        [],
        {},
        true
    ]);
    values.as_array().unwrap().clone()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        cases: 2000,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_frame_that_is_cut_short_is_a_departure(sample in prop::sample::select(samples()), cut: prop::sample::Index) {
        let frame = protocol::encode(&sample).unwrap();
        let error = decode(&frame[..cut.index(frame.len())]).unwrap_err();
        prop_assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
    }

    #[test]
    fn a_damaged_frame_is_refused_or_decodes_stably_and_spares_the_next(
        sample in prop::sample::select(samples()),
        (at, leaf) in (any::<usize>(), prop::sample::select(odd_leaves())),
        damage in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 0..3),
    ) {
        let mut bytes = protocol::encode(&with_leaf(sample, at, &leaf)).unwrap();
        for (place, byte) in damage {
            *place.get_mut(&mut bytes[4..]) = byte;
        }
        bytes.extend(protocol::encode(&Request::List).unwrap());
        let mut stream = &bytes[..];
        match protocol::receive::<Request>(&mut stream) {
            Err(error) => prop_assert_eq!(error.kind(), ErrorKind::InvalidData),
            Ok(request) => {
                let once = protocol::encode(&request).unwrap();
                // A number too large for an f32 becomes an infinity, which JSON cannot give back.
                if let Ok(again) = decode(&once) {
                    prop_assert_eq!(protocol::encode(&again).unwrap(), once);
                }
            }
        }
        prop_assert!(matches!(decode(stream), Ok(Request::List)));
    }

    #[test]
    fn a_length_over_the_limit_is_refused_before_its_body(len in MAX_MESSAGE_BYTES as u32 + 1..) {
        let endless = len.to_le_bytes();
        let error = protocol::receive::<Request>(endless.chain(std::io::repeat(b' '))).unwrap_err();
        prop_assert!(error.to_string().contains("over the limit"));
    }
}

#[test]
fn deep_nesting_is_refused() {
    let body = format!(
        "{{\"hello\":{{\"version\":1,\"more\":{}",
        "[".repeat(1 << 20)
    );
    let frame = [&(body.len() as u32).to_le_bytes(), body.as_bytes()].concat();
    assert_eq!(decode(&frame).unwrap_err().kind(), ErrorKind::InvalidData);
}

fn with_service(test: impl FnOnce(&Path)) {
    let folder = tempfile::tempdir().unwrap();
    let (path, is_done): (PathBuf, _) = (folder.path().join("socket"), AtomicBool::new(false));
    let options = Options {
        host_memory_bytes: Some(256 << 20),
        checkpoint_folder: Some(folder.path().join("saved")),
        ..Options::default()
    };
    let mut server = Server::bind(&path, options).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                server.accept(Duration::from_millis(20));
            }
        });
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| test(&path)));
        is_done.store(true, Relaxed);
        result.unwrap();
    });
    let _ = server.stop(); // A job that was described wrongly cannot be saved.
}

/// A job of one parameter, driven through the real client.
struct Trainer(Client);

impl Trainer {
    fn open(path: &Path, job: &str) -> Self {
        let trainer = Self(Client::open(path, opening(job), Arc::new(Host)).unwrap());
        trainer.stage();
        trainer.0.commit_job(parse(description())).unwrap();
        trainer
    }

    fn stage(&self) {
        self.0
            .stage(parse(memo()), Host.allocate(4).unwrap())
            .unwrap();
    }

    /// Returns the parameter's steps so far.
    fn step(&self) -> Value {
        let call = |call, operand| self.0.call(call, operand, &mut |_| Ok(())).unwrap();
        call(push(), Operand::Device(Host.allocate(12).unwrap()));
        self.stage();
        self.0.take_step(step(0.0, None), Event::done()).unwrap();
        call(Call::StepCount(0), Operand::None)
    }
}

fn greeted(path: &Path) -> UnixStream {
    let stream = socket::connect(path).unwrap();
    protocol::send(&stream, &json!({"hello": {"version": VERSION}})).unwrap();
    assert!(matches!(protocol::receive(&stream), Ok(Response::Done(..))));
    stream
}

#[test]
fn a_step_reports_the_same_through_the_service_as_in_this_process() {
    let opening = opening("job");
    let reports = |transport: &dyn Transport, stage: &dyn Fn()| {
        [(256.0, None), (f64::INFINITY, Some(0))].map(|(sum_of_squares, first_non_finite)| {
            let step = step(sum_of_squares, first_non_finite);
            stage();
            let report = transport.take_step(step, Event::done()).unwrap();
            (report.norm, report.culprit, report.loss_scale)
        })
    };
    let expected = [(2.0, None, 8.0), (f64::INFINITY, Some(0), 4.0)];
    let engine = Engine::new(
        opening.parameters.clone(),
        &opening.settings,
        Arc::new(Host),
    );
    assert_eq!(reports(&Session::from(engine.unwrap()), &|| ()), expected);
    with_service(|path| {
        let trainer = Trainer(Client::open(path, opening, Arc::new(Host)).unwrap());
        assert_eq!(reports(&trainer.0, &|| trainer.stage()), expected);
    });
}

#[test]
fn malformed_requests_harm_no_other_job() {
    with_service(|path| {
        let (bystander, mut random) = (
            Trainer::open(path, "bystander"),
            fastrand::Rng::with_seed(1),
        );
        let samples = samples();
        for round in 1..=150 {
            let mut odd = |request| {
                with_leaf(
                    request,
                    random.usize(..),
                    &random.choice(odd_leaves()).unwrap(),
                )
            };
            let (stream, open) = (greeted(path), open(&format!("odd{round}")));
            protocol::send(&stream, &if round % 3 == 0 { odd(open) } else { open }).unwrap();
            if let Ok(Response::Done(..)) = protocol::receive(&stream) {
                drop(socket::receive_descriptors(&stream));
                for sample in samples.iter().cycle().skip(round).step_by(5).take(8) {
                    let sent = protocol::send(socket::Quiet(&stream), &odd(sample.clone()));
                    if sent
                        .and_then(|()| protocol::receive::<Response>(&stream))
                        .is_err()
                    {
                        break;
                    }
                }
            }
            assert_eq!(bystander.step(), round);
        }
    });
}

#[test]
fn stalled_clients_harm_no_other_job_and_do_not_hold_up_the_end() {
    let mut stalled = Vec::new();
    with_service(|path| {
        let (silent, mut halfway, copying) =
            (socket::connect(path).unwrap(), greeted(path), greeted(path));
        halfway.write_all(&[200, 0, 0, 0, b'{']).unwrap();
        protocol::send(&copying, &open("copying")).unwrap();
        protocol::receive::<Response>(&copying).unwrap();
        let never_served = socket::receive_descriptors(&copying).unwrap();
        for request in [
            Request::Call(push(), Some(loan(12, true))),
            Request::Stage(parse(memo()), loan(4, false)),
        ] {
            protocol::send(&copying, &request).unwrap();
        }
        stalled.push((silent, halfway, copying, never_served));

        let trainer = Trainer::open(path, "job");
        assert_eq!([trainer.step(), trainer.step()], [1, 2]);
        let jobs = Control::connect(path)
            .unwrap()
            .0
            .request(&Request::List, &mut |_| Ok(()));
        assert_eq!(jobs.unwrap().as_array().unwrap().len(), 2);
    });
}

#[test]
fn another_version_and_bad_names_are_refused_by_name() {
    with_service(|path| {
        let refusal = |stream: UnixStream, request: Value| {
            protocol::send(&stream, &request).unwrap();
            format!("{:?}", protocol::receive::<Response>(&stream).unwrap())
        };
        for version in [json!(1), json!("0.1.0"), json!("0.1.0+0")] {
            let hello = json!({"hello": {"version": version}});
            let message = refusal(socket::connect(path).unwrap(), hello);
            assert!(message.contains(VERSION) && message.contains("Stop the service, which saves"));
        }
        for name in ["", "..", "a/b", "a\nb", &"a".repeat(65)] {
            assert!(refusal(greeted(path), open(name)).contains("is not a job name"));
        }
    });
}

#[test]
fn a_service_that_takes_its_version_for_a_number_is_told_apart() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("socket");
    let listener = socket::listen(&path).unwrap();
    let refusal = std::thread::scope(|scope| {
        scope.spawn(|| {
            type Hello = HashMap<String, HashMap<String, u32>>;
            let (stream, _) = listener.accept().unwrap();
            let cause = protocol::receive::<Hello>(&stream).unwrap_err().to_string();
            protocol::send(&stream, &json!({"failed": ["other", cause]})).unwrap();
        });
        Control::connect(&path).err().unwrap().to_string()
    });
    assert!(refusal.contains("an earlier version") && refusal.contains("Stop the service"));
    assert!(refusal.contains("saves only with --checkpoint-dir"));
}
