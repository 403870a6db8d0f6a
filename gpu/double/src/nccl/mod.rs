//! NCCL's entry points. A pointer must be valid, as the real library requires.

#![allow(non_snake_case)]

mod collective;
mod communicator;
mod element;
mod wire;

use std::ffi::c_char;
use std::hash::{BuildHasher, RandomState};

pub use collective::Collective;
pub use communicator::Communicator;

use self::collective::{Pattern, Shape};
use self::communicator::hash;
use self::element::{Element, Reduction};
use crate::driver::create;
use crate::machine::{CONTEXTS, Machine, Outcome, enter, require};
use crate::runtime::chosen_device;
use crate::symbols::UniqueId;

const REMOTE_ERROR: u32 = 6;

impl Machine {
    /// NCCL takes its device from the current context, which the runtime sets for PyTorch.
    fn nccl_device(&self) -> Outcome<usize> {
        if self.is_preloaded && CONTEXTS.with_borrow(Vec::is_empty) {
            return Ok(chosen_device());
        }
        self.current()
    }

    /// Our own Rust must call with the communicator's context current. NCCL itself switches.
    fn require_home(&mut self, comm: usize) -> Outcome {
        let device = self.communicator(comm)?.device;
        require(
            self.is_preloaded || device == self.current()?,
            "the communicator is on another device",
        )
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(status: u32) -> *const c_char {
    match status {
        2 => c"injected failure".as_ptr(),
        REMOTE_ERROR => c"another rank left, or made another call".as_ptr(),
        _ => c"a rule was broken".as_ptr(),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: usize) -> *const c_char {
    c"see the simulated card's faults".as_ptr()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclGetUniqueId(id: *mut UniqueId) -> u32 {
    // Every byte goes into the group's name, so ranks meet only if all were passed on.
    let random = RandomState::new();
    let bytes = std::array::from_fn(|index| random.hash_one(index) as u8);
    // SAFETY: the program passed a valid output.
    unsafe { create("ncclGetUniqueId", id, |_| Ok(UniqueId(bytes))) }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn ncclCommInitRank(
    comm: *mut usize,
    ranks: i32,
    id: UniqueId,
    rank: i32,
) -> u32 {
    enter("ncclCommInitRank", |machine| {
        require((0..ranks).contains(&rank), "no such rank")?;
        let device = machine.nccl_device()?;
        let handle = machine.join(hash(id.0), device, rank as usize, ranks as usize)?;
        // SAFETY: the program passed a valid output.
        unsafe { comm.write(handle) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommInitRankConfig(
    comm: *mut usize,
    ranks: i32,
    id: UniqueId,
    rank: i32,
    _config: usize,
) -> u32 {
    // SAFETY: the program passed a valid output.
    unsafe { ncclCommInitRank(comm, ranks, id, rank) }
}

/// The ranks of one colour form a group, in the order of their keys. A negative colour joins none.
#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommSplit(
    parent: usize,
    colour: i32,
    key: i32,
    comm: *mut usize,
    _config: usize,
) -> u32 {
    enter("ncclCommSplit", |machine| {
        let colours = machine.exchange(parent, colour.into())?;
        let keys = machine.exchange(parent, key.into())?;
        let parent = machine.communicator(parent)?;
        let (group, device) = (
            hash((parent.group, parent.begin_round(), colour)),
            parent.device,
        );
        let members = (0..parent.ranks()).filter(|&rank| colours[rank] == i64::from(colour));
        let places: Vec<_> = members.map(|rank| (keys[rank], rank)).collect();
        let rank = places
            .iter()
            .filter(|&&place| place < (key.into(), parent.rank))
            .count();
        let handle = if colour < 0 {
            0
        } else {
            machine.join(group, device, rank, places.len())?
        };
        // SAFETY: the program passed a valid output.
        unsafe { comm.write(handle) };
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommCount(comm: usize, ranks: *mut i32) -> u32 {
    // SAFETY: the program passed a valid output.
    unsafe {
        create("ncclCommCount", ranks, |machine| {
            Ok(machine.communicator(comm)?.ranks() as i32)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommUserRank(comm: usize, rank: *mut i32) -> u32 {
    // SAFETY: the program passed a valid output.
    unsafe {
        create("ncclCommUserRank", rank, |machine| {
            Ok(machine.communicator(comm)?.rank as i32)
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ncclCommGetAsyncError(comm: usize, status: *mut u32) -> u32 {
    let get = |machine: &mut Machine| {
        Ok(if machine.communicator(comm)?.has_failed {
            REMOTE_ERROR
        } else {
            0
        })
    };
    // SAFETY: the program passed a valid output.
    unsafe { create("ncclCommGetAsyncError", status, get) }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommFinalize(comm: usize) -> u32 {
    enter("ncclCommFinalize", |machine| {
        machine.block_until(|machine| !machine.is_busy(comm))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommDestroy(comm: usize) -> u32 {
    enter("ncclCommDestroy", |machine| {
        machine.require_home(comm)?;
        machine.communicators.remove(&comm);
        require(!machine.is_busy(comm), "a collective is still running")
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommAbort(comm: usize) -> u32 {
    enter("ncclCommAbort", |machine| {
        machine.require_home(comm)?;
        machine.communicators.remove(&comm);
        Ok(())
    })
}

/// No collective blocks the host, so grouping them changes nothing.
#[unsafe(no_mangle)]
extern "C" fn ncclGroupStart() -> u32 {
    0
}

#[unsafe(no_mangle)]
extern "C" fn ncclGroupEnd() -> u32 {
    0
}

/// Defines the entry point of a collective. They differ in the arguments that make up its pattern.
macro_rules! collective {
    ($name:ident($($argument:ident: $type:ty),*) => $pattern:expr) => {
        #[unsafe(no_mangle)]
        pub extern "C" fn $name(
            from: usize, to: usize, count: usize, dtype: u32, $($argument: $type,)*
            comm: usize, stream: usize,
        ) -> u32 {
            enter(stringify!($name), |machine| {
                machine.require_home(comm)?;
                let shape = Shape { pattern: $pattern, element: Element::from_code(dtype)?, count };
                machine.queue_collective(stringify!($name), shape, (from, to), comm, stream)
            })
        }
    };
}

collective!(ncclAllReduce(op: u32) => Pattern::AllReduce(Reduction::from_code(op)?));
collective!(ncclReduceScatter(op: u32) => Pattern::ReduceScatter(Reduction::from_code(op)?));
collective!(ncclReduce(op: u32, root: i32) => Pattern::Reduce {
    reduction: Reduction::from_code(op)?,
    root: root as usize,
});
collective!(ncclAllGather() => Pattern::AllGather);
collective!(ncclBroadcast(root: i32) => Pattern::Broadcast { root: root as usize });

#[unsafe(no_mangle)]
extern "C" fn ncclBcast(
    buffer: usize,
    count: usize,
    dtype: u32,
    root: i32,
    comm: usize,
    stream: usize,
) -> u32 {
    ncclBroadcast(buffer, buffer, count, dtype, root, comm, stream)
}
