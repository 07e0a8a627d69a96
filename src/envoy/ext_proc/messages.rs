//! Reads the parts of ext_proc's questions, and builds those of its answers.

use std::net::SocketAddr;
use std::time::Duration;

use envoy_types::pb::envoy::config::core::v3::{HeaderMap, HeaderValue, HeaderValueOption};
use envoy_types::pb::envoy::extensions::filters::http::ext_proc::v3::ProcessingMode;
use envoy_types::pb::envoy::extensions::filters::http::ext_proc::v3::processing_mode::{BodySendMode, HeaderSendMode};
use envoy_types::pb::envoy::service::ext_proc::v3::processing_response::Response as Answer;
use envoy_types::pb::envoy::service::ext_proc::v3::{
    CommonResponse, HeaderMutation, ImmediateResponse, ProcessingRequest, ProcessingResponse,
};
use envoy_types::pb::envoy::r#type::v3::HttpStatus;
use envoy_types::pb::google::protobuf::value::Kind;
use envoy_types::pb::google::protobuf::{self, BoolValue};
use percent_encoding::{CONTROLS, percent_encode};

use crate::session::message::Headers;

const RETRY_AFTER_SECONDS: &str = "5";

pub(super) fn headers(map: Option<HeaderMap>) -> Headers {
    let read =
        |field: HeaderValue| (field.key, if field.raw_value.is_empty() { field.value } else { text(field.raw_value) });
    map.into_iter().flat_map(|map| map.headers).map(read).collect()
}

/// Bytes that are not UTF-8 are spelled as a URL would spell them, so that two ids stay two.
pub(in crate::envoy) fn text(bytes: Vec<u8>) -> String {
    String::from_utf8(bytes).unwrap_or_else(|error| percent_encode(error.as_bytes(), CONTROLS).to_string())
}

/// The attribute of that name, if it is an address.
pub(super) fn address(message: &ProcessingRequest, name: &str) -> Option<SocketAddr> {
    text_attribute(message, name)?.parse().ok()
}

pub(super) fn text_attribute<'a>(message: &'a ProcessingRequest, name: &str) -> Option<&'a str> {
    match attribute(message, name)? {
        Kind::StringValue(text) => Some(text),
        _ => None,
    }
}

pub(super) fn attribute<'a>(message: &'a ProcessingRequest, name: &str) -> Option<&'a Kind> {
    message.attributes.values().find_map(|attributes| attributes.fields.get(name))?.kind.as_ref()
}

/// The response's `Set-Cookie` fields, with `cookie` in place of any of its name.
pub(super) fn with_cookie<'a>(response: &'a Headers, cookie: &'a str) -> impl Iterator<Item = &'a str> {
    let name = |field: &'a str| field.split('=').next();
    response.all("set-cookie").filter(move |field| name(field) != name(cookie)).chain([cookie])
}

pub(super) fn field(name: &str, value: &str, append: bool) -> HeaderValueOption {
    let header = HeaderValue { key: name.into(), raw_value: value.into(), ..Default::default() };
    // ext_proc reads the deprecated `append`, and would otherwise overwrite the application's own cookies.
    #[allow(deprecated)]
    HeaderValueOption { header: Some(header), append: Some(BoolValue { value: append }), ..Default::default() }
}

/// Envoy removes before it sets.
pub(super) fn changing(set_headers: Vec<HeaderValueOption>, remove_headers: Vec<String>) -> Option<CommonResponse> {
    let any = !set_headers.is_empty() || !remove_headers.is_empty();
    let header_mutation = any.then_some(HeaderMutation { set_headers, remove_headers });
    Some(CommonResponse { header_mutation, ..Default::default() })
}

pub(super) fn answer(answer: Answer) -> ProcessingResponse {
    ProcessingResponse { response: Some(answer), ..Default::default() }
}

pub(super) fn refusal() -> ProcessingResponse {
    let set_headers = vec![field("retry-after", RETRY_AFTER_SECONDS, false)];
    answer(Answer::ImmediateResponse(ImmediateResponse {
        status: Some(HttpStatus { code: 503 }),
        headers: Some(HeaderMutation { set_headers, ..Default::default() }),
        body: b"every pod of this service is draining\n".to_vec(),
        details: "drainkeeper_all_pods_draining".into(),
        ..Default::default()
    }))
}

/// Has the proxy wait this long for the real answer.
pub(super) fn more_time(patience: Duration) -> ProcessingResponse {
    let timeout = protobuf::Duration { seconds: patience.as_secs() as i64, nanos: patience.subsec_nanos() as i32 };
    ProcessingResponse { override_message_timeout: Some(timeout), ..Default::default() }
}

/// Envoy sends as much of the request's body as its buffer holds. The fully buffered mode would refuse a larger one.
pub(super) fn with_request_body() -> ProcessingMode {
    ProcessingMode {
        request_body_mode: BodySendMode::BufferedPartial.into(),
        response_header_mode: HeaderSendMode::Send.into(),
        response_trailer_mode: HeaderSendMode::Send.into(),
        ..Default::default()
    }
}

/// The buffered modes hold an event stream back, and hang on a large body.
pub(super) fn with_response_body() -> ProcessingMode {
    ProcessingMode {
        response_body_mode: BodySendMode::Streamed.into(),
        response_trailer_mode: HeaderSendMode::Send.into(),
        ..Default::default()
    }
}
