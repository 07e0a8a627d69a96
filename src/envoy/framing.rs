//! gRPC's framing, for ext_proc. It has a call for each request, and tonic's set-up of one costs more than the rest.

use std::convert::Infallible;
use std::error::Error;

use bytes::{BufMut, Bytes};
use futures::{FutureExt, Stream, StreamExt, stream};
use http::{HeaderMap, HeaderName, HeaderValue, Response, header};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body, Frame};
use prost::Message;
use tokio::task::unconstrained;

/// Whatever part of a body arrived while the proxy waited for us comes as one message.
const MAX_MESSAGE_BYTES: usize = 32 * 1024 * 1024;
/// A flag that says whether the message is compressed, and its length.
const PREFIX_BYTES: usize = 5;

/// The messages of a call's request.
pub struct Reader<B> {
    body: B,
    pending: Vec<u8>,
    is_connection_lost: bool,
}

impl<B: Body<Data = Bytes, Error: Error> + Unpin> Reader<B> {
    pub fn new(body: B) -> Self {
        Self { body, pending: Vec::new(), is_connection_lost: false }
    }

    /// `None` at the end, on a cancel, and for a message that is malformed, compressed or too long.
    pub async fn next<M: Message + Default>(&mut self) -> Option<M> {
        loop {
            if let Some((&[compressed, length @ ..], rest)) = self.pending.split_first_chunk::<PREFIX_BYTES>() {
                let length = u32::from_be_bytes(length) as usize;
                if compressed != 0 || length > MAX_MESSAGE_BYTES {
                    return None;
                }
                if let Some((message, rest)) = rest.split_at_checked(length) {
                    let message = M::decode(message).ok();
                    // A call may be quiet for hours, and keeps no buffer meanwhile.
                    self.pending = rest.into();
                    return message;
                }
            }
            let data = self.next_data().await?;
            self.pending.extend_from_slice(&data);
        }
    }

    /// Whether the call has ended because its connection did, and not because the caller ended or cancelled it.
    pub fn has_lost_its_connection(&mut self) -> bool {
        while let Some(Some(_)) = unconstrained(self.next_data()).now_or_never() {}
        self.is_connection_lost
    }

    async fn next_data(&mut self) -> Option<Bytes> {
        let is_cancel =
            |error: &B::Error| error.source().and_then(|it| it.downcast_ref()).is_some_and(h2::Error::is_reset);
        let frame = self.body.frame().await?.inspect_err(|error| self.is_connection_lost |= !is_cancel(error));
        frame.ok()?.into_data().ok()
    }
}

pub fn encode(message: &impl Message) -> Bytes {
    let length = message.encoded_len();
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + length);
    bytes.put_u8(0);
    bytes.put_u32(length as u32);
    message.encode(&mut bytes).expect("a Vec takes any length");
    bytes.into()
}

/// A call's response: the encoded `messages`, and then success.
pub fn respond(messages: impl Stream<Item = Bytes> + Send + 'static) -> Response<axum::body::Body> {
    let success = stream::once(async {
        Frame::trailers(HeaderMap::from_iter([(HeaderName::from_static("grpc-status"), HeaderValue::from_static("0"))]))
    });
    let frames = messages.map(Frame::data).chain(success).map(Ok::<_, Infallible>);
    let mut response = Response::new(axum::body::Body::new(StreamBody::new(frames)));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    response
}

#[cfg(test)]
mod tests {
    use futures::executor::block_on;

    use super::*;

    fn read(bytes: &[u8], piece: usize) -> Vec<String> {
        let frames = bytes.chunks(piece).map(|piece| Ok::<_, Infallible>(Frame::data(Bytes::copy_from_slice(piece))));
        let mut reader = Reader::new(StreamBody::new(stream::iter(frames)));
        std::iter::from_fn(|| block_on(reader.next())).collect()
    }

    #[test]
    fn messages_are_whole_however_the_frames_cut_them() {
        let messages = ["one".to_owned(), String::new(), "x".repeat(300)];
        let bytes = messages.iter().map(encode).collect::<Vec<_>>().concat();
        assert_eq!(bytes[..10], *b"\0\0\0\0\x05\x0a\x03one");
        for piece in 1..=bytes.len() {
            assert_eq!(read(&bytes, piece), messages, "{piece}");
        }
        assert_eq!(read(&bytes[..bytes.len() - 1], 7), messages[..2]);
    }

    #[test]
    fn a_bad_message_ends_the_call_without_waiting_for_more() {
        for bad in [&b"\x01\0\0\0\x05"[..], b"\0\x02\0\0\x01", b"\0\0\0\0\x01\xff"] {
            let frames = stream::iter([Ok::<_, Infallible>(Frame::data(Bytes::from(bad)))]).chain(stream::pending());
            let mut reader = Reader::new(StreamBody::new(frames));
            assert_eq!(futures::FutureExt::now_or_never(reader.next::<String>()), Some(None));
        }
    }
}
