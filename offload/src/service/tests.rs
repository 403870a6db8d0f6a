//! The decoder under seeded abuse, and a live service under clients that misbehave.

use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use offramp_gpu::{Device, Event, Host};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

use super::protocol::{self, MAX_MESSAGE_BYTES, Request, Response};
use super::wire::{self, Wire};
use super::{Client, Control, Options, Server, socket};
use crate::engine::{Engine, Norm};
use crate::optim::Group;
use crate::session::{Call, Operand, Session, Step, Transport};

/// One of each request, as version 1 spells it. Never change a line: released clients send these.
const VERSION_1: &str = include_str!("version_1.jsonl");

fn samples() -> Vec<Value> {
    VERSION_1
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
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

#[test]
fn every_request_of_version_1_decodes_to_itself() {
    for sample in samples() {
        let request = decode(&protocol::encode(&sample).unwrap()).expect("it decodes");
        assert_eq!(serde_json::to_value(request).unwrap(), sample);
    }
}

#[test]
fn every_request_of_version_1_survives_the_engines_own_types() {
    fn and_back<T: Wire>(sent: T) -> T {
        T::from_own(sent.into_own())
    }
    for sample in samples() {
        let request = match serde_json::from_value(sample.clone()).unwrap() {
            Request::Open(opening) => Request::Open(Box::new(and_back(*opening))),
            Request::Call(call, loan) => Request::Call(and_back(call), loan),
            Request::Stage(memo, loan) => Request::Stage(and_back(memo), loan),
            Request::Commit(description) => Request::Commit(Box::new(and_back(*description))),
            other => other,
        };
        assert_eq!(serde_json::to_value(request).unwrap(), sample);
    }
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
    server.stop().unwrap();
}

fn sample(name: &str) -> Value {
    let is_it =
        |sample: &Value| sample.get(name).is_some() || sample["call"][0].get(name).is_some();
    samples().into_iter().find(is_it).expect(name)
}

fn opening(job: &str) -> Value {
    let mut request = sample("open");
    request["open"]["job"] = job.into();
    request
}

fn parse<T: Wire + serde::de::DeserializeOwned>(value: &Value) -> T::Own {
    serde_json::from_value::<T>(value.clone())
        .unwrap()
        .into_own()
}

/// A job of one parameter, driven through the real client.
struct Trainer(Client);

impl Trainer {
    fn open(path: &Path, job: &str) -> Self {
        let trainer = Self(
            Client::open(
                path,
                parse::<wire::Opening>(&opening(job)["open"]),
                Arc::new(Host),
            )
            .unwrap(),
        );
        trainer.stage();
        trainer
            .0
            .commit_job(parse::<wire::Description>(&sample("settle")["settle"]))
            .unwrap();
        trainer
    }

    fn stage(&self) {
        let memo = parse::<wire::Memo>(&sample("stage")["stage"][0]);
        self.0.stage(memo, Host.allocate(4).unwrap()).unwrap();
    }

    fn call(&self, name: &str, operand: Operand) -> Value {
        let call = parse::<wire::Call>(&sample(name)["call"][0]);
        self.0.call(call, operand, &mut |_| Ok(())).unwrap()
    }

    /// Returns the parameter's steps so far.
    fn step(&self) -> Value {
        self.call("push_gradient", Operand::Device(Host.allocate(12).unwrap()));
        self.stage();
        self.call("step", Operand::None);
        self.call("step_count", Operand::None)
    }
}

fn greeted(path: &Path) -> UnixStream {
    let stream = socket::connect(path).unwrap();
    protocol::send(&stream, &sample("hello")).unwrap();
    assert!(matches!(protocol::receive(&stream), Ok(Response::Done(..))));
    stream
}

#[test]
fn results_keep_the_spelling_of_version_1() {
    let keys = |value: &Value| {
        let keys: Vec<_> = value.as_object().unwrap().keys().cloned().collect();
        keys.join(" ")
    };
    with_service(|path| {
        let stream = greeted(path);
        let ask = |request: Value| {
            protocol::send(&stream, &request).unwrap();
            protocol::receive::<Value>(&stream).unwrap()["done"][0].take()
        };
        assert_eq!(ask(opening("raw")), Value::Null);
        let _channels = socket::receive_descriptors(&stream).unwrap();
        assert_eq!(
            ask(json!({"call": ["norm", null]})),
            json!({"sum_of_squares": 0, "first_non_finite": null, "any_gradient": false})
        );

        let trainer = Trainer::open(path, "job");
        let call = |call| {
            trainer
                .0
                .call(call, Operand::None, &mut |_| Ok(()))
                .unwrap()
        };
        call(Call::TakeSpans);
        trainer.step();
        let stats = call(Call::Stats);
        assert_eq!(
            keys(&stats),
            "disk_bytes disk_read_bytes disk_written_bytes host_bytes instruction_set \
             journal_bytes keeps_weights_resident threads usage"
        );
        assert_eq!(stats["usage"][0][0], "disk");
        assert_eq!(
            keys(&stats["usage"][0][1]),
            "busy_seconds bytes stalled_seconds"
        );
        assert_eq!(
            keys(&call(Call::TakeSpans)[0]),
            "end_seconds is_stall resource start_seconds"
        );
    });
}

#[test]
fn a_step_reports_the_same_through_the_service_as_in_this_process() {
    let mut request = opening("job");
    request["open"]["settings"]["loss_scale"]["initial"] = 8.0.into();
    request["open"]["settings"]["loss_scale"]["hysteresis"] = 1.into();
    let opening = parse::<wire::Opening>(&request["open"]);
    let reports = |transport: &dyn Transport, stage: &dyn Fn()| {
        [(256.0, None), (f64::INFINITY, Some(0))].map(|(sum_of_squares, first_non_finite)| {
            let step = Step {
                norm: Norm {
                    sum_of_squares,
                    first_non_finite,
                    any_gradient: true,
                },
                clip: None,
                groups: vec![Group::adamw(0.1)],
                group_of: vec![Some(0)],
            };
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
        let touches_files = |sample: &Value| sample.to_string().contains("\"folder\"");
        let samples: Vec<_> = samples()
            .into_iter()
            .filter(|s| !touches_files(s))
            .collect();
        for round in 1..=150 {
            let mut odd = |request| {
                with_leaf(
                    request,
                    random.usize(..),
                    &random.choice(odd_leaves()).unwrap(),
                )
            };
            let (stream, open) = (greeted(path), opening(&format!("odd{round}")));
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
        protocol::send(&copying, &opening("copying")).unwrap();
        protocol::receive::<Response>(&copying).unwrap();
        let never_served = socket::receive_descriptors(&copying).unwrap();
        for name in ["push_gradient", "stage"] {
            protocol::send(&copying, &sample(name)).unwrap();
        }
        stalled.push((silent, halfway, copying, never_served));

        let trainer = Trainer::open(path, "job");
        assert_eq!([trainer.step(), trainer.step()], [1, 2]);
        let jobs = Control::connect(path)
            .unwrap()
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
        let hello = json!({"hello": {"version": 2}});
        assert!(refusal(socket::connect(path).unwrap(), hello).contains("speaks protocol 2"));
        for name in ["", "..", "a/b", "a\nb", &"a".repeat(65)] {
            assert!(refusal(greeted(path), opening(name)).contains("is not a job name"));
        }
    });
}
