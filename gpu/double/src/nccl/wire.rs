//! Carries messages between the ranks of a group, be they threads or processes.
//!
//! Every pair has a Unix socket in the abstract namespace, which leaves nothing behind and closes
//! when a rank dies. A thread drains each one without the machine's lock, so a send always ends.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread;
use std::time::Instant;

use crate::machine::{PATIENCE, POLL};

/// What one rank gives another in one round.
pub struct Message {
    /// A hash of what the ranks must agree on.
    pub shape: u64,
    pub bytes: Vec<u8>,
}

/// This rank's connection to one other.
pub struct Peer {
    socket: UnixStream,
    arrivals: Receiver<(u64, Message)>,
    /// By round, since collectives on different streams can overtake each other.
    arrived: BTreeMap<u64, Message>,
}

/// Connects to all other ranks of `group`, and returns them by rank once they have come.
pub fn connect(group: u64, rank: usize, ranks: usize) -> io::Result<BTreeMap<usize, Peer>> {
    let address = |rank| SocketAddr::from_abstract_name(format!("simulated-nccl-{group:x}-{rank}"));
    let listener = UnixListener::bind_addr(&address(rank)?)?;
    listener.set_nonblocking(true)?;
    let mut peers = BTreeMap::new();
    for lower in 0..rank {
        let mut socket = patiently(|| UnixStream::connect_addr(&address(lower)?))?;
        socket.write_all(&(rank as u64).to_ne_bytes())?;
        peers.insert(lower, Peer::new(socket)?);
    }
    for _ in rank + 1..ranks {
        let (mut socket, _) = patiently(|| listener.accept())?;
        peers.insert(read_number(&mut socket)? as usize, Peer::new(socket)?);
    }
    Ok(peers)
}

fn patiently<T>(mut attempt: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < PATIENCE => thread::sleep(POLL),
            result => return result,
        }
    }
}

fn read_number(socket: &mut UnixStream) -> io::Result<u64> {
    let mut bytes = [0; 8];
    socket.read_exact(&mut bytes)?;
    Ok(u64::from_ne_bytes(bytes))
}

fn read_message(socket: &mut UnixStream) -> io::Result<(u64, Message)> {
    let (round, shape) = (read_number(socket)?, read_number(socket)?);
    let mut bytes = vec![0; read_number(socket)? as usize];
    socket.read_exact(&mut bytes)?;
    Ok((round, Message { shape, bytes }))
}

/// The other rank has closed its end without sending what is asked for.
pub struct Gone;

impl Peer {
    fn new(socket: UnixStream) -> io::Result<Self> {
        let (sender, arrivals) = mpsc::channel();
        let mut reader = socket.try_clone()?;
        thread::Builder::new()
            .name("nccl-wire".into())
            .spawn(move || {
                while read_message(&mut reader).is_ok_and(|message| sender.send(message).is_ok()) {}
            })?;
        Ok(Self {
            socket,
            arrivals,
            arrived: BTreeMap::new(),
        })
    }

    /// A failure shows when the answer is awaited.
    pub fn send(&mut self, round: u64, message: &Message) {
        let header = [round, message.shape, message.bytes.len() as u64].map(u64::to_ne_bytes);
        let _ = self.socket.write_all(header.as_flattened());
        let _ = self.socket.write_all(&message.bytes);
    }

    pub fn has_sent(&mut self, round: u64) -> Result<bool, Gone> {
        while !self.arrived.contains_key(&round) {
            match self.arrivals.try_recv() {
                Ok((round, message)) => _ = self.arrived.insert(round, message),
                Err(TryRecvError::Empty) => return Ok(false),
                Err(TryRecvError::Disconnected) => return Err(Gone),
            }
        }
        Ok(true)
    }

    pub fn take(&mut self, round: u64) -> Option<Message> {
        self.arrived.remove(&round)
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // The reader has a handle of its own, so closing this one would end neither side.
        let _ = self.socket.shutdown(Shutdown::Both);
    }
}
