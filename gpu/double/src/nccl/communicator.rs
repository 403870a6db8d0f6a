//! One rank of a group. In each round it sends every other rank a message, and gets one from each.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::wire::{self, Message, Peer};
use crate::machine::{Locked, Machine, Outcome, fresh_numbers, require, violation};

pub struct Communicator {
    pub group: u64,
    pub device: usize,
    pub rank: usize,
    /// A round has failed, which the program learns only if it asks.
    pub has_failed: bool,
    rounds_begun: u64,
    peers: BTreeMap<usize, Peer>,
    /// This rank's messages to itself, for the rounds in which it has sent and not yet received.
    own: BTreeMap<u64, Message>,
}

/// The same in every process, since they all run this library.
pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Communicator {
    pub fn ranks(&self) -> usize {
        self.peers.len() + 1
    }

    pub fn begin_round(&mut self) -> u64 {
        self.rounds_begun += 1;
        self.rounds_begun
    }

    pub fn has_sent(&self, round: u64) -> bool {
        self.own.contains_key(&round)
    }

    pub fn send(&mut self, round: u64, shape: u64, mut bytes_for: impl FnMut(usize) -> Vec<u8>) {
        let mut message_for = |rank| Message {
            shape,
            bytes: bytes_for(rank),
        };
        for (&rank, peer) in &mut self.peers {
            peer.send(round, &message_for(rank));
        }
        self.own.insert(round, message_for(self.rank));
    }

    /// What every rank sent this one, once all have. This one must have sent already.
    pub fn receive(&mut self, round: u64) -> Outcome<Option<Vec<Vec<u8>>>> {
        for (rank, peer) in &mut self.peers {
            let gone = |_| violation(&format!("rank {rank} left without making this call"));
            if !peer.has_sent(round).map_err(gone)? {
                return Ok(None);
            }
        }
        let mut messages: Vec<_> = self
            .peers
            .values_mut()
            .flat_map(|peer| peer.take(round))
            .collect();
        messages.insert(
            self.rank,
            self.own.remove(&round).expect("this rank has sent"),
        );
        let agree = messages
            .iter()
            .all(|message| message.shape == messages[0].shape);
        require(agree, "the ranks disagree about this collective")?;
        Ok(Some(
            messages.into_iter().map(|message| message.bytes).collect(),
        ))
    }
}

impl Machine {
    pub fn communicator(&mut self, handle: usize) -> Outcome<&mut Communicator> {
        self.communicators
            .get_mut(&handle)
            .ok_or_else(|| violation("no such communicator"))
    }
}

impl Locked {
    /// Returns a new communicator on `device`, once all ranks have joined.
    pub fn join(&mut self, group: u64, device: usize, rank: usize, ranks: usize) -> Outcome<usize> {
        let peers = self.unlocked(|| wire::connect(group, rank, ranks));
        let peers = peers.map_err(|error| violation(&format!("the ranks do not meet: {error}")))?;
        let communicator = Communicator {
            group,
            device,
            rank,
            has_failed: false,
            rounds_begun: 0,
            peers,
            own: BTreeMap::new(),
        };
        let handle = fresh_numbers(1);
        self.communicators.insert(handle, communicator);
        let card = self.devices[device].card as i64;
        let cards = self.exchange(handle, card)?;
        if cards.iter().filter(|&&other| other == card).count() > 1 {
            self.communicators.remove(&handle);
            return Err(violation("two ranks share a device"));
        }
        Ok(handle)
    }

    /// Every rank's `number`, for which the host waits.
    pub fn exchange(&mut self, handle: usize, number: i64) -> Outcome<Vec<i64>> {
        let communicator = self.communicator(handle)?;
        let round = communicator.begin_round();
        communicator.send(round, hash("exchange"), |_| number.to_ne_bytes().into());
        let mut received = Ok(None);
        self.block_until(|machine| {
            received = machine
                .communicator(handle)
                .and_then(|found| found.receive(round));
            !matches!(received, Ok(None))
        })?;
        let bytes = received?.unwrap_or_default().concat();
        Ok(bytes
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(i64::from_ne_bytes)
            .collect())
    }
}
