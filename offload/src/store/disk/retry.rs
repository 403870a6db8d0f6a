//! Carries a transfer through short counts and passing refusals.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use crate::plan::SECTOR_BYTES;

/// A shortage of kernel memory or threads passes well within this, if it passes at all.
pub(super) const PATIENCE: Duration = Duration::from_secs(60);
const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// Calls `transfer` with the bytes done so far until `len_bytes` are. `EAGAIN`, `EBUSY` and `EINTR`
/// are errors only after `patience` without progress.
pub(super) fn repeat(
    len_bytes: usize,
    patience: Duration,
    mut transfer: impl FnMut(usize) -> io::Result<usize>,
) -> io::Result<()> {
    let mut done = 0;
    while done < len_bytes {
        let moved = insist(patience, || transfer(done))?;
        if done + moved >= len_bytes {
            break;
        } else if moved < SECTOR_BYTES {
            return Err(io::Error::other("the file ends early"));
        }
        // Resuming inside a sector would break O_DIRECT's alignment.
        done += moved - moved % SECTOR_BYTES;
    }
    Ok(())
}

fn insist(patience: Duration, mut attempt: impl FnMut() -> io::Result<usize>) -> io::Result<usize> {
    let (mut pause, mut first_refusal) = (FIRST_PAUSE, None);
    loop {
        let refusal = match attempt() {
            Err(cause) if may_pass(&cause) => cause,
            other => return other,
        };
        if first_refusal.get_or_insert_with(Instant::now).elapsed() > patience {
            let cause = format!("{refusal}, at every try for {patience:?}");
            return Err(io::Error::new(refusal.kind(), cause));
        }
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(2 * pause);
    }
}

fn may_pass(cause: &io::Error) -> bool {
    matches!(
        cause.kind(),
        ErrorKind::WouldBlock | ErrorKind::ResourceBusy | ErrorKind::Interrupted
    )
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn a_refusal_that_lasts_is_an_error_after_a_few_tries() {
        for refusal in [Errno::AGAIN, Errno::BUSY, Errno::INTR] {
            let (start, patience, mut tries) = (Instant::now(), Duration::from_millis(50), 0);
            let refused = repeat(SECTOR_BYTES, patience, |_| {
                tries += 1;
                Err(refusal.into())
            });
            let message = refused.unwrap_err().to_string();
            assert_eq!(message, format!("{refusal}, at every try for 50ms"));
            assert!(start.elapsed() > patience && tries < 20, "{tries} tries");
        }
    }
}
