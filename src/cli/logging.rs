//! Sets up, once in each process, where log lines go and what a panic does. Writes to stderr.

pub fn log_to_stderr(level: tracing::Level) {
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false)
        .init();
}

/// A thread that died alone would stall its transfers in silence, whereas a restart resumes them.
pub fn abort_on_panic() {
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        // A damaged database can panic as it is opened, and the code that opens it recovers from that.
        if !crate::store::database::is_opening() {
            std::process::abort();
        }
    }));
}
