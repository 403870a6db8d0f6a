//! What the tests share.

use offramp_gpu::{CHUNK_ALIGN_BYTES, Cuda, Device, DeviceBuffer, Error};
use offramp_gpu_double::Double;

/// Four slots each way, of 64 KiB.
pub const RING_BYTES: usize = 512 << 10;

/// Empty, tiny, around a slot's size, and larger than the whole ring.
pub const LENGTHS: [usize; 10] = [0, 1, 63, 65_535, 2, 65_536, 0, 65_537, 700_001, 3];

/// Runs `scenario` under several schedules, and checks that it breaks no rule and leaks nothing.
pub fn for_each_seed(scenario: impl Fn(&Double)) {
    for seed in 0..8 {
        eprintln!("seed {seed}");
        let double = Double::load(seed);
        scenario(&double);
        double.assert_clean();
    }
}

/// Bytes that differ with `salt` and have no short period, so that misplaced ones show.
pub fn pattern(len: usize, salt: usize) -> Vec<u8> {
    let byte = |index: usize| ((index + salt * 7919 + 1).wrapping_pow(2) % 1_000_003) as u8;
    (0..len).map(byte).collect()
}

pub fn patterns(lengths: &[usize], salt: usize) -> Vec<Vec<u8>> {
    lengths
        .iter()
        .zip(salt * 100..)
        .map(|(&len, salt)| pattern(len, salt))
        .collect()
}

/// A tensor that a kernel on a stream of its own has yet to fill.
pub fn produce(
    double: &Double,
    cuda: &Cuda,
    device: usize,
    bytes: &[u8],
) -> Result<DeviceBuffer, Error> {
    let (stream, tensor) = (double.stream(device), double.tensor(device, bytes.len()));
    stream.write(&tensor, bytes);
    Ok(tensor.after(cuda.record(stream.handle())?))
}

pub fn produce_all(double: &Double, cuda: &Cuda, contents: &[Vec<u8>]) -> Vec<DeviceBuffer> {
    contents
        .iter()
        .map(|bytes| produce(double, cuda, 0, bytes).unwrap())
        .collect()
}

/// Downloads `sources`, checking everything that is promised about chunks.
pub fn fetch(cuda: &Cuda, sources: Vec<DeviceBuffer>) -> Result<Vec<Vec<u8>>, Error> {
    let mut contents = vec![Vec::new(); sources.len()];
    let mut latest_source = 0;
    cuda.download(sources, &mut |chunk| {
        assert!(chunk.source >= latest_source && !chunk.bytes.is_empty());
        assert_eq!(chunk.offset_bytes, contents[chunk.source].len());
        assert_eq!(chunk.offset_bytes % CHUNK_ALIGN_BYTES, 0);
        assert_eq!(chunk.bytes.as_ptr().addr() % 64, 0);
        latest_source = chunk.source;
        contents[chunk.source].extend_from_slice(chunk.bytes);
    })?;
    Ok(contents)
}

pub fn send(cuda: &Cuda, targets: &[DeviceBuffer], contents: &[Vec<u8>]) -> Result<(), Error> {
    let slices = contents.iter().map(Vec::as_slice);
    cuda.upload(&targets.iter().cloned().zip(slices).collect::<Vec<_>>())
}

/// Sends bytes up and down again.
pub fn assert_round_trip(double: &Double, cuda: &Cuda, lengths: &[usize], salt: usize) {
    let contents = patterns(lengths, salt);
    let tensors: Vec<_> = lengths.iter().map(|&len| double.tensor(0, len)).collect();
    send(cuda, &tensors, &contents).unwrap();
    assert!(fetch(cuda, tensors).unwrap() == contents);
}

/// A function of a library that the double has loaded.
///
/// # Safety
///
/// `F` must be the function's type.
pub unsafe fn function<F: Copy>(library: &str, name: &str) -> F {
    // SAFETY: the library is loaded already and stays so, and the caller vouches for the type.
    unsafe {
        *libloading::Library::new(library)
            .unwrap()
            .get(name)
            .unwrap()
    }
}

pub fn count_calls(double: &Double, call: &str) -> usize {
    double.calls().iter().filter(|&&made| made == call).count()
}
