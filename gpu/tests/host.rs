//! The host as a device.

use std::sync::Arc;

use offramp_gpu::{Device, DeviceBuffer, Error, Event, Host, Stream};

fn contents(buffer: &DeviceBuffer) -> Vec<u8> {
    let mut bytes = Vec::new();
    Host.download(vec![buffer.clone()], &mut |chunk| bytes.extend(chunk.bytes))
        .unwrap();
    bytes
}

#[test]
fn an_upload_changes_only_its_slice_of_zeroed_memory() {
    let buffer = Host
        .allocate(6)
        .unwrap()
        .after(Host.record(Stream::default()).unwrap());
    Host.upload(&[
        (buffer.slice(1..5).slice(1..3), &[7, 8]),
        (buffer.slice(6..6), &[]),
    ])
    .unwrap();
    assert_eq!(contents(&buffer), [0, 0, 7, 8, 0, 0]);
}

#[test]
fn a_download_lends_each_source_whole_and_then_drops_it() {
    let owners = [vec![1_u8; 200_000], vec![], vec![2; 3]].map(Arc::new);
    let places = owners.each_ref().map(|owner| (owner.as_ptr(), owner.len()));
    let first = Arc::downgrade(&owners[0]);
    // SAFETY: each vector owns its bytes, and nothing writes them.
    let sources = owners.map(|owner| unsafe {
        DeviceBuffer::new(owner.as_ptr() as usize, owner.len(), Event::done(), owner)
    });
    let mut seen = Vec::new();
    Host.download(sources.into(), &mut |chunk| {
        assert_eq!(
            (chunk.bytes.as_ptr(), chunk.bytes.len()),
            places[chunk.source]
        );
        seen.push((chunk.source, chunk.offset_bytes, first.strong_count()));
    })
    .unwrap();
    assert_eq!(seen, [(0, 0, 1), (2, 0, 0)]);
}

#[test]
fn bytes_on_loan_to_a_sink_cannot_be_overwritten() {
    let buffer = Host.allocate(4).unwrap();
    Host.download(vec![buffer.slice(0..2)], &mut |_| {
        let overlapping = Host.upload(&[(buffer.slice(1..3), &[9, 9])]);
        assert!(matches!(overlapping, Err(Error::Misuse { .. })));
        Host.upload(&[(buffer.slice(2..4), &[3, 4])]).unwrap();
        assert_eq!(contents(&buffer), [0, 0, 3, 4]);
    })
    .unwrap();
    Host.upload(&[(buffer.slice(0..2), &[1, 2])]).unwrap();
    assert_eq!(contents(&buffer), [1, 2, 3, 4]);
}

#[test]
fn a_piece_of_the_wrong_length_is_refused_before_anything_is_written() {
    let buffer = Host.allocate(2).unwrap();
    let error = Host.upload(&[(buffer.clone(), &[1, 2]), (buffer.clone(), &[1, 2, 3])]);
    assert_eq!(
        error.unwrap_err().to_string(),
        "upload: piece 1 has 3 bytes for a buffer of 2"
    );
    assert_eq!(contents(&buffer), [0, 0]);
}

#[test]
fn an_impossible_allocation_is_an_error() {
    assert!(matches!(
        Host.allocate(usize::MAX),
        Err(Error::Failed { .. })
    ));
}

#[test]
#[should_panic(expected = "outside a buffer of 4")]
fn a_slice_cannot_leave_its_buffer() {
    Host.allocate(8).unwrap().slice(0..4).slice(2..5);
}
