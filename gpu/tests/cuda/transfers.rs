//! Downloads, uploads and allocations on one thread.

use std::sync::atomic::AtomicU8;

use offramp_gpu::{Cuda, Device, Error, Host, Stream};
use offramp_gpu_double::Double;

use crate::support::*;

pub fn download_waits_for_each_producer(double: &Double, ring_bytes: usize) {
    let cuda = Cuda::open(0, ring_bytes).unwrap();
    let contents = patterns(&LENGTHS, 1);
    let gradients = produce_all(double, &cuda, &contents);
    assert!(fetch(&cuda, gradients).unwrap() == contents);
}

#[test]
fn cuda_download_waits_for_each_producer() {
    // The smallest ring, the usual one, and one whose slots hold several chunk lengths.
    for ring_bytes in [128 << 10, RING_BYTES, 5_000_000] {
        for_each_seed(|double| download_waits_for_each_producer(double, ring_bytes));
    }
}

pub fn upload_waits_for_readers_and_then_lands(double: &Double) {
    let cuda = Cuda::open(0, RING_BYTES).unwrap();
    let (old, new) = (patterns(&LENGTHS, 1), patterns(&LENGTHS, 2));
    let (mut weights, mut readers) = (Vec::new(), Vec::new());
    for bytes in &old {
        let (stream, tensor) = (double.stream(0), double.tensor(0, bytes.len()));
        stream.write(&tensor, bytes);
        stream.read(&tensor).wait();
        readers.push(stream.read(&tensor));
        weights.push(tensor.after(cuda.record(stream.handle()).unwrap()));
    }
    send(&cuda, &weights, &new).unwrap();
    assert!(weights.iter().map(|weight| double.peek(weight)).eq(new));
    assert!(readers.into_iter().map(|reader| reader.wait()).eq(old));
}

#[test]
fn cuda_upload_waits_for_readers_and_then_lands() {
    for_each_seed(upload_waits_for_readers_and_then_lands);
}

#[test]
fn cuda_upload_leaves_a_buffer_alone_whose_flag_is_set() {
    for_each_seed(|double| {
        let cuda = Cuda::open(0, RING_BYTES).unwrap();
        for is_set in [false, true] {
            let (mut old, new) = (pattern(70_001, 1), pattern(70_000, 2));
            old[70_000] = is_set.into();
            let (tensor, report) = (produce(double, &cuda, 0, &old).unwrap(), AtomicU8::new(0));
            let (flag, at) = (
                tensor.address() + 70_000,
                report.as_ptr().expose_provenance(),
            );
            // SAFETY: the flag is the tensor's last byte, and the report outlives the upload.
            let target = unsafe { tensor.slice(0..70_000).unless(flag, at) };
            cuda.upload(&[(target.clone(), &new)]).unwrap();
            assert!(double.peek(&target) == if is_set { &old[..70_000] } else { &new });
            assert_eq!(report.into_inner(), 1 + u8::from(is_set));
        }
    });
}

#[test]
fn cuda_allocations_are_zeroed_and_live_as_long_as_a_slice() {
    for_each_seed(|double| {
        let cuda = Cuda::open(0, RING_BYTES).unwrap();
        assert_eq!(cuda.allocate(0).unwrap().len_bytes(), 0);
        let slice = cuda.allocate(1000).unwrap().slice(10..1000);
        drop(cuda);
        assert_eq!(double.peek(&slice), [0; 990]);
        assert_eq!(double.device_bytes(0), 1000);
    });
}

#[test]
fn cuda_default_stream_is_that_of_the_opened_device() {
    for_each_seed(|double| {
        let cuda = Cuda::open(2, RING_BYTES).unwrap();
        let tensor = double.tensor(2, 3);
        double.default_stream(2).write(&tensor, &[1, 2, 3]);
        let tensor = tensor.after(cuda.record(Stream::default()).unwrap());
        assert_eq!(fetch(&cuda, vec![tensor]).unwrap(), [[1, 2, 3]]);
    });
}

#[test]
fn cuda_copies_run_ahead_of_the_sink_and_sources_go_before_it() {
    for_each_seed(|double| {
        let cuda = Cuda::open(0, RING_BYTES).unwrap();
        let slot_bytes = RING_BYTES / 8;
        let sources = (0..6).map(|_| double.tensor(0, slot_bytes)).collect();
        let mut seen = Vec::new();
        cuda.download(sources, &mut |_| {
            let alive = double.device_bytes(0) / slot_bytes;
            seen.push((count_calls(double, "cuMemcpyDtoHAsync_v2"), alive));
            assert!(!double.has_current_context());
        })
        .unwrap();
        assert_eq!(seen, [(4, 5), (5, 4), (6, 3), (6, 2), (6, 1), (6, 0)]);
    });
}

#[test]
fn cuda_small_buffers_share_a_slot_and_an_event() {
    let double = Double::load(0);
    let cuda = Cuda::open(0, RING_BYTES).unwrap();
    assert_round_trip(&double, &cuda, &[500; 100], 1);
    assert_eq!(count_calls(&double, "cuEventRecord"), 2);
}

#[test]
fn cuda_and_the_host_refuse_what_is_not_theirs() {
    let double = Double::load(0);
    let cudas = [0, 1].map(|ordinal| Cuda::open(ordinal, RING_BYTES).unwrap());
    let (on_host, on_cuda) = (Host.allocate(1).unwrap(), cudas[0].allocate(1).unwrap());
    let cuda_event = cudas[0].record(Stream::default()).unwrap();
    let mismatches: [(&dyn Device, _); 4] = [
        (&cudas[0], on_host.clone()),
        (&cudas[1], on_cuda.clone()),
        (&Host, on_cuda.clone()),
        (&Host, on_host.after(cuda_event)),
    ];
    for (device, buffer) in mismatches {
        let download = device.download(vec![buffer.clone()], &mut |_| panic!("no chunk is due"));
        assert!(matches!(download, Err(Error::Misuse { .. })));
        assert!(matches!(
            device.upload(&[(buffer, &[1])]),
            Err(Error::Misuse { .. })
        ));
    }
    assert!(matches!(
        cudas[0].upload(&[(on_cuda, &[1, 2])]),
        Err(Error::Misuse { .. })
    ));
    double.assert_no_violations();
}

#[test]
fn cuda_errors_name_the_call_and_the_cause() {
    let double = Double::load(0);
    assert_eq!(
        Cuda::open(99, RING_BYTES).unwrap_err().to_string(),
        "cuDeviceGet failed: invalid device ordinal (CUDA error 101)"
    );
    assert_eq!(
        Cuda::open(0, RING_BYTES)
            .unwrap()
            .allocate(1 << 40)
            .unwrap_err()
            .to_string(),
        "cuMemAlloc_v2 failed: out of memory (CUDA error 2)"
    );
    double.assert_clean();
}
