//! A wide-area link between two network namespaces, with a rate, a queue, delay and random loss. Needs root.
//!
//! It makes a TUN device named `wire` in each namespace, prints `ready`, and carries packets until its input closes.
//! The caller gives the devices their addresses. Each direction has a bottleneck of its own.

mod lane;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use tun_rs::{DeviceBuilder, SyncDevice};

use lane::Lane;

/// An offloaded packet of 64 KiB, with its headers.
const LARGEST_PACKET_BYTES: usize = 66_000;
/// Below this rate, one offloaded packet would hold the link for more than 2.5 ms.
const LEAST_OFFLOAD_MBIT: f64 = 200.0;
/// Packets that fall due within this time share one wake-up.
const SHORTEST_SLEEP: Duration = Duration::from_micros(250);
/// A flood in one direction must not hold up the deliveries.
const MOST_PACKETS_PER_TURN: usize = 128;
/// The kernel drops what a device cannot hold, which would add loss whenever this process waits for a core.
const DEVICE_QUEUE_PACKETS: u32 = 20_000;

#[derive(Parser)]
struct Options {
    /// The first namespace, such as /run/netns/east
    near: PathBuf,
    /// The second namespace
    far: PathBuf,
    /// The rate of each direction
    #[arg(long)]
    mbit: f64,
    #[arg(long)]
    round_trip_ms: u32,
    /// The share of packets that each direction loses
    #[arg(long, default_value_t = 0.0)]
    loss_percent: f64,
}

impl Options {
    /// Whether TCP may hand over 64 KiB at a time, which makes a gigabit cheap. A real link loses single packets.
    fn allows_offload(&self) -> bool {
        self.loss_percent == 0.0 && self.mbit >= LEAST_OFFLOAD_MBIT
    }
}

/// A lane between two devices.
struct Direction<'a> {
    entrance: &'a SyncDevice,
    lane: Lane,
    exit: &'a SyncDevice,
}

impl Direction<'_> {
    fn take_in(&mut self, buffer: &mut [u8]) -> io::Result<()> {
        for _ in 0..MOST_PACKETS_PER_TURN {
            match self.entrance.recv(buffer) {
                Ok(length) => self.lane.admit(&buffer[..length], Instant::now()),
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn deliver(&mut self) {
        let now = Instant::now();
        while let Some(packet) = self.lane.take_arrived(now) {
            // A device that is down refuses the packet, which is then lost as it would be on a real link.
            let _ = self.exit.send(&packet);
        }
    }
}

fn device_in(namespace: &Path, options: &Options) -> io::Result<SyncDevice> {
    move_into_link_name_space(File::open(namespace)?.as_fd(), Some(LinkNameSpaceType::Network))?;
    let builder = DeviceBuilder::new().name("wire").offload(options.allows_offload());
    let device = builder.with(|linux| _ = linux.tx_queue_len(DEVICE_QUEUE_PACKETS)).build_sync()?;
    device.set_nonblocking(true)?;
    Ok(device)
}

/// Returns when standard input closes, so that the link cannot outlive its caller.
fn carry(mut directions: [Direction; 2]) -> Result<()> {
    let input = io::stdin();
    let mut buffer = vec![0; LARGEST_PACKET_BYTES];
    loop {
        let next_arrival = directions.iter().filter_map(|direction| direction.lane.next_arrival()).min();
        let sleep = next_arrival.map(|at| at.saturating_duration_since(Instant::now()).max(SHORTEST_SLEEP));
        let sources = [directions[0].entrance.as_fd(), directions[1].entrance.as_fd(), input.as_fd()];
        let mut watched = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
        let timeout = sleep.map(Timespec::try_from).transpose()?;
        rustix::io::retry_on_intr(|| poll(&mut watched, timeout.as_ref()))?;
        if !watched[2].revents().is_empty() {
            return Ok(());
        }
        for direction in &mut directions {
            direction.take_in(&mut buffer)?;
            direction.deliver();
        }
    }
}

fn main() -> Result<()> {
    let options = Options::parse();
    ensure!(options.mbit >= 0.001, "--mbit must be at least 0.001");
    ensure!((0.0..=100.0).contains(&options.loss_percent), "--loss-percent must be from 0 to 100");
    let open = |namespace: &Path| {
        device_in(namespace, &options).with_context(|| format!("cannot make a device in {}", namespace.display()))
    };
    let near = open(&options.near)?;
    let far = open(&options.far)?;
    println!("ready");
    let round_trip = Duration::from_millis(options.round_trip_ms.into());
    let lane = || Lane::new(options.mbit, round_trip, options.loss_percent);
    carry([(&near, &far), (&far, &near)].map(|(entrance, exit)| Direction { entrance, lane: lane(), exit }))
}
