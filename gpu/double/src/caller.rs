//! The part that PyTorch plays: tensors of its own, and streams of kernels that use them.

use std::sync::{Arc, OnceLock};

use offramp_gpu::{DeviceBuffer, Event, Stream};

use crate::Double;
use crate::machine::{Machine, Refusal, lock};
use crate::memory::{Place, Span};
use crate::schedule::{Maker, Mark, Work};
use crate::timing::{Kind, Task};

impl Double {
    /// A new stream on `device`.
    pub fn stream(&self, device: usize) -> CallerStream {
        let stream = lock().create_stream(device, Maker::Caller);
        CallerStream {
            stream,
            handle: stream,
        }
    }

    /// The default stream of `device`, whose handle is `Stream::default()`.
    pub fn default_stream(&self, device: usize) -> CallerStream {
        CallerStream {
            stream: lock().default_stream(device),
            handle: 0,
        }
    }

    /// Memory from the caller's allocator, full of garbage. It is poisoned with its last clone.
    pub fn tensor(&self, device: usize, len_bytes: usize) -> DeviceBuffer {
        let place = Place::Device(device);
        let Ok(address) = lock().memory.allocate(place, len_bytes.max(1)) else {
            panic!("device {device} has no room for {len_bytes} bytes");
        };
        // SAFETY: the tensor owns the range, and the double's copies cannot race with the host.
        unsafe {
            DeviceBuffer::new(
                address,
                len_bytes,
                Event::done(),
                Arc::new(Tensor { place, address }),
            )
        }
    }

    /// What `buffer` holds at this moment, without running any queued work.
    pub fn peek(&self, buffer: &DeviceBuffer) -> Vec<u8> {
        lock().memory.read(Span {
            start: buffer.address(),
            len: buffer.len_bytes(),
        })
    }
}

struct Tensor {
    place: Place,
    address: usize,
}

impl Drop for Tensor {
    fn drop(&mut self) {
        let mut machine = lock();
        if let Err(Refusal::Violation(what)) = machine.free(self.place, self.address) {
            machine.report(format!("dropping a tensor: {what}"));
        }
    }
}

/// A stream whose kernels are delayed like all other work. They ignore a buffer's event.
#[derive(Clone, Copy, Debug)]
pub struct CallerStream {
    stream: usize,
    handle: usize,
}

impl CallerStream {
    /// What to pass to `Device::record`.
    pub fn handle(&self) -> Stream {
        // SAFETY: the double checks every handle that it is given.
        unsafe { Stream::from_raw(self.handle) }
    }

    /// Queues a kernel that fills `target` with `bytes`.
    pub fn write(&self, target: &DeviceBuffer, bytes: &[u8]) {
        assert_eq!(target.len_bytes(), bytes.len());
        let bytes = bytes.to_vec();
        self.launch(&mut lock(), target, |to| Work::Write { to, bytes });
    }

    /// Queues a kernel that reads `source`.
    pub fn read(&self, source: &DeviceBuffer) -> Readback {
        let bytes = Arc::new(OnceLock::new());
        let into = bytes.clone();
        let done = self.launch(&mut lock(), source, |from| Work::Read { from, into });
        Readback { bytes, done }
    }

    fn launch(
        &self,
        machine: &mut Machine,
        buffer: &DeviceBuffer,
        kernel: impl FnOnce(Span) -> Work,
    ) -> Mark {
        let place = Place::Device(machine.streams[&self.stream].device);
        let Ok(span) = machine
            .memory
            .span(place, buffer.address(), buffer.len_bytes())
        else {
            panic!("{buffer:?} is not on this stream's device");
        };
        machine.enqueue(
            self.stream,
            Task::new(Kind::Kernel, "a kernel", span.len),
            kernel(span),
        );
        machine.mark(self.stream)
    }
}

/// What a reading kernel will see.
pub struct Readback {
    bytes: Arc<OnceLock<Vec<u8>>>,
    done: Mark,
}

impl Readback {
    /// Lets the kernel run, if it has not yet, and returns the bytes that it saw.
    pub fn wait(self) -> Vec<u8> {
        lock().query(&self.done);
        self.bytes.get().expect("kernels wait for nothing").clone()
    }
}
