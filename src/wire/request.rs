//! The one way to ask another process something: each request's type names its reply's type.
//!
//! This module only encodes and decodes. A [`Call`] travels as the hello of a connection, over a
//! link (`link::ask`), or inside a session (`Source::ask`).
//!
//! To add a request, declare its struct and a [`request!`] line beside the others of its service, and
//! add an arm to that service's [`route!`]. There is no central list. `PROTOCOL` stays as it is,
//! because a peer that lacks the request says so by name.

use std::marker::PhantomData;

use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser};

use super::{Violation, decode, encode};

pub trait Request: Serialize + DeserializeOwned {
    /// Tells this request from the others of its service.
    const NAME: &'static str;
    /// A marker for who answers, so that a caller such as `World::ask` can take only its own service's requests.
    type Service;
    type Reply: Serialize + DeserializeOwned;
    /// What the caller may hear, any number of times, before the reply.
    type Update: Serialize + DeserializeOwned;
}

/// Implements [`Request`]: `request!(Service: Name => Reply)`, optionally with `, updates Type`.
macro_rules! request {
    ($service:ty: $name:ident => $reply:ty) => {
        $crate::wire::request::request!($service: $name => $reply, updates ());
    };
    ($service:ty: $name:ident => $reply:ty, updates $update:ty) => {
        impl $crate::wire::request::Request for $name {
            const NAME: &'static str = stringify!($name);
            type Service = $service;
            type Reply = $reply;
            type Update = $update;
        }
    };
}
pub(crate) use request;

/// Matches a [`Call`] against request patterns, and gives a `Result` of the matching arm's [`Answer`].
///
/// Each arm's value must have its request's reply type. An arm that sends updates names its
/// [`Responder`] after the pattern: `Check { copies }, responder => …`.
macro_rules! route {
    ($call:expr, { $($request:pat $(, $responder:ident)? => $reply:expr),+ $(,)? }) => {{
        let call: &$crate::wire::request::Call = $call;
        $(if let Some(($request, responder)) = call.open()? {
            $(let $responder = responder;)?
            Ok(responder.answer(&$reply))
        } else)+ {
            Err(call.unknown().into())
        }
    }};
}
pub(crate) use route;

/// An encoded request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Call {
    name: String,
    #[serde(with = "serde_bytes")]
    body: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
#[error("it does not take the request {0}")]
pub struct UnknownRequest(String);

impl Call {
    pub fn new<R: Request>(request: &R) -> Self {
        Self { name: R::NAME.into(), body: encode(request) }
    }

    pub fn is<R: Request>(&self) -> bool {
        self.name == R::NAME
    }

    /// The request and the only means to answer it, or `None` if the call is of another type.
    pub fn open<R: Request>(&self) -> Result<Option<(R, Responder<R>)>, Violation> {
        if !self.is::<R>() {
            return Ok(None);
        }
        Ok(Some((decode(&self.body)?, Responder(PhantomData))))
    }

    pub fn unknown(&self) -> UnknownRequest {
        UnknownRequest(self.name.escape_default().take(64).collect())
    }
}

/// Encodes what is sent back for an `R`. Nothing else can make an [`Answer`] or an [`Update`].
pub struct Responder<R>(PhantomData<fn(R)>);

impl<R> Clone for Responder<R> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<R> Copy for Responder<R> {}

impl<R: Request> Responder<R> {
    pub fn answer(self, reply: &R::Reply) -> Answer {
        Answer(encode(reply))
    }

    pub fn update(self, update: &R::Update) -> Update {
        Update(encode(update))
    }
}

/// An encoded reply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Answer(#[serde(with = "serde_bytes")] Vec<u8>);

impl Answer {
    pub fn open<R: Request>(&self) -> Result<R::Reply, Violation> {
        decode(&self.0)
    }

    pub fn size_bytes(&self) -> usize {
        self.0.len()
    }

    /// Cuts an answer that may be too long for one message. [`Self::append`] joins the pieces.
    pub fn pieces(&self, most_bytes: usize) -> impl DoubleEndedIterator<Item = Self> {
        self.0.chunks(most_bytes).map(|piece| Self(piece.into()))
    }

    pub fn append(&mut self, mut piece: Self) {
        self.0.append(&mut piece.0);
    }
}

/// An encoded update.
#[derive(Debug, Serialize, Deserialize)]
pub struct Update(#[serde(with = "serde_bytes")] Vec<u8>);

impl Update {
    pub fn open<R: Request>(&self) -> Result<R::Update, Violation> {
        decode(&self.0)
    }
}

/// Carries a value as its JSON text.
pub struct AsJson<T>(pub T);

impl<T: Serialize> Serialize for AsJson<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let text = serde_json::to_string(&self.0).map_err(ser::Error::custom)?;
        serializer.serialize_str(&text)
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for AsJson<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        serde_json::from_str(&text).map(Self).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    enum Calculator {}

    #[derive(Serialize, Deserialize)]
    struct Double(u32);
    request!(Calculator: Double => u64);

    #[derive(Serialize, Deserialize)]
    struct Spell(u32);
    request!(Calculator: Spell => String);

    #[derive(Serialize, Deserialize)]
    struct Halve(u32);
    request!(Calculator: Halve => u32);

    fn serve(call: &Call) -> anyhow::Result<Answer> {
        route!(call, {
            Double(number) => 2 * u64::from(number),
            Spell(number) => number.to_string(),
        })
    }

    #[test]
    fn requests_with_equal_bodies_reach_their_own_arms() {
        assert_eq!(serve(&Call::new(&Double(21))).unwrap().open::<Double>().unwrap(), 42);
        assert_eq!(serve(&Call::new(&Spell(21))).unwrap().open::<Spell>().unwrap(), "21");
    }

    #[test]
    fn an_unknown_or_malformed_call_is_an_error() {
        assert_eq!(serve(&Call::new(&Halve(2))).unwrap_err().to_string(), "it does not take the request Halve");
        assert!(serve(&Call { name: Double::NAME.into(), body: vec![1, 2] }).is_err());
    }
}
