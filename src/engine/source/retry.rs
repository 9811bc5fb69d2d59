//! Decides what follows a spoiled attempt at an operation: another one, a halt, or giving up.

use std::sync::Arc;
use std::time::Duration;

use super::events::SourceEvent;
use crate::engine::origin::{Origin, Spoil};
use crate::session::Suspended;
use crate::wire::control::Halt;

/// An origin that spoils this many attempts is passed over for now.
const MOST_ATTEMPTS: u32 = 6;
/// The pause before a third attempt. It doubles from there.
const FIRST_PAUSE: Duration = Duration::from_millis(20);

/// Blocks until the origin has described itself anew, or cannot.
pub(super) fn retry(suspended: Suspended<Arc<dyn Origin>>, mut why: Spoil) -> SourceEvent {
    let Suspended { lane, number, op, origin, holds_lane, mut attempts } = suspended;
    let outcome = loop {
        match why {
            Spoil::Unreadable { cause, may_pass } => {
                let cause = format!("cannot read {}: {cause}", op.path);
                if may_pass && holds_lane {
                    return SourceEvent::Halted(Halt { lineage: op.lineage, ..Halt::new(lane, &op.path, cause) });
                }
                break Err(cause);
            }
            Spoil::Changed | Spoil::Grew if attempts >= MOST_ATTEMPTS => {
                break Err(format!("{} changes faster than it can be sent", op.path));
            }
            Spoil::Changed | Spoil::Grew if attempts > 1 => std::thread::sleep(FIRST_PAUSE * (1 << (attempts - 2))),
            Spoil::Changed | Spoil::Grew => {}
        }
        match origin.renew(&op.action) {
            Ok(renewal) => break Ok(renewal),
            Err(spoil) => why = spoil,
        }
        attempts += 1;
    };
    SourceEvent::Renewed { lane, number, outcome }
}
