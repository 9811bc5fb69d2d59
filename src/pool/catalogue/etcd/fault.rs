//! How a request to one member of etcd can fail, and what an operator can do about it. Touches nothing.

use std::error::Error;

use tonic::{Code, Status};

/// The variants differ in whether the request may have been carried out. Each holds the cause.
#[derive(Debug)]
pub enum MemberFault {
    /// The request was not sent, so another member can safely be asked.
    Unsent(String),
    /// The request may or may not have been carried out.
    OutcomeUnknown(String),
    /// etcd said no, and any other member would say the same.
    Refused(String),
}

impl MemberFault {
    pub fn cause(&self) -> &str {
        let (Self::Unsent(cause) | Self::OutcomeUnknown(cause) | Self::Refused(cause)) = self;
        cause
    }
}

/// The innermost error's text, because the layers of HTTP/2 around it say only that something failed.
fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    error.to_string()
}

impl From<Status> for MemberFault {
    fn from(status: Status) -> Self {
        if let Some(broken_connection) = status.source() {
            return Self::OutcomeUnknown(root_cause(broken_connection));
        }
        let cause = status.message().to_owned();
        match status.code() {
            // Early releases of etcd 3.4 have no code for some refusals of a token.
            Code::Unknown if cause.starts_with("auth: ") => Self::Refused(cause),
            Code::Unimplemented => Self::Refused(format!("{NOT_ETCD} ({cause})")),
            Code::Unknown
            | Code::Cancelled
            | Code::DeadlineExceeded
            | Code::Internal
            | Code::Unavailable
            | Code::DataLoss => Self::OutcomeUnknown(cause),
            _ => Self::Refused(cause),
        }
    }
}

pub const NOT_ETCD: &str = "it does not answer as etcd does";

const WANTS_CERTIFICATE: &str = "; it wants a client certificate that it trusts, in ETCD_CERT and ETCD_KEY";
const MAY_WANT_CERTIFICATE: &str = "; check that it runs, that POOL names it, and whether it wants a client \
                                    certificate in ETCD_CERT and ETCD_KEY";

/// Words of a cause in lower case, and the advice that follows it. The first match counts.
const CURES: [(&str, &str); 11] = [
    ("peer certificate", "; name its authority in ETCD_CA, and use a host name that its certificate has"),
    ("alert: badcertificate", WANTS_CERTIFICATE),
    ("alert: certificate", WANTS_CERTIFICATE),
    ("alert: unknownca", WANTS_CERTIFICATE),
    // TLS 1.3 refuses a client only after the handshake, and its alert may be lost to the close.
    ("broken pipe", MAY_WANT_CERTIFICATE),
    ("connection reset", MAY_WANT_CERTIFICATE),
    ("connection closed", MAY_WANT_CERTIFICATE),
    ("user name is empty", "; put USER:PASSWORD in a file, and name it in ETCD_AUTH_FILE"),
    ("authentication failed", "; correct ETCD_AUTH_FILE"),
    (
        "permission denied",
        "; grant readwrite on the prefix /pts/ to the user in ETCD_AUTH_FILE, or without that file to ETCD_CERT's CN",
    ),
    (NOT_ETCD, "; POOL must name the client URL of etcd 3.4 or later"),
];

/// Advice to append to a message that gives `cause`.
pub fn cure(cause: &str) -> Option<&'static str> {
    let cause = cause.to_lowercase();
    let (_, cure) = CURES.into_iter().find(|(words, _)| cause.contains(words))?;
    Some(cure)
}
