//! What an operator does to the pool as a whole. These commands call the catalogue and the workers, and use the clock.

mod configure;
mod messages;
mod remove;
mod scrub;
mod suspension;
mod wait;
mod workers;

pub use configure::configure;
pub use messages::Tell;
pub use remove::Removal;
pub use scrub::{WorkerScrub, scrub};
pub use suspension::await_end_of_suspension;
pub use wait::wait;
pub use workers::check_key;
