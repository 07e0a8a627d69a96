//! The cookies that drainkeeper itself hands out: its `sticky-cookie`, and the hash cookie that Envoy owes a client.

use super::SessionScope;
use crate::drain::exchange::Exchange;
use crate::drain::model::GeneratedCookie;
use crate::drain::placement::Route;
use crate::session::carrier::Carrier;
use crate::session::id::SessionId;
use crate::session::message::Headers;
use crate::session::reading::{Mint, Reading, is_preflight};
use crate::session::time::Time;

impl SessionScope<'_> {
    /// Whether the id is a cookie that we or Envoy made, which many clients never return.
    pub(super) fn is_offered(&self, mint: &Mint) -> bool {
        let Some(Carrier::Cookie(name)) = mint.carrier() else { return false };
        let generated = self.endpoints.spec.generated_cookie.as_ref();
        self.settings().sticky_cookie() == Some(name) || generated.is_some_and(|cookie| cookie.name == *name)
    }

    /// Returns the `Set-Cookie` that the client is owed, and adds it to the reading as if the pod had sent it.
    pub(super) fn offer_cookie(&mut self, exchange: &Exchange, reading: &mut Reading, now: Time) -> Option<String> {
        if exchange.owner.is_some() || exchange.has_ended || is_preflight(&exchange.request) {
            return None;
        }
        let cookie = self.sticky_cookie_owed(exchange).or_else(|| self.hash_cookie_owed(exchange, reading))?;
        let seed = SessionId::new(&format!("{}-{}-{}", self.common.nonce, exchange.serial.0.0, exchange.serial.1))?;
        let field = set_cookie(&cookie, &self.common.key.hash(&seed).to_string());
        let ours = Reading::of_headers(
            self.settings(),
            &exchange.request,
            &Headers::from_iter([("set-cookie", field.as_str())]),
            now,
        );
        reading.mints.retain(|mint| !matches!(mint.carrier(), Some(Carrier::Cookie(name)) if *name == cookie.name));
        reading.mints.extend(ours.mints);
        Some(field)
    }

    fn sticky_cookie_owed(&self, exchange: &Exchange) -> Option<GeneratedCookie> {
        let name =
            self.settings().sticky_cookie().filter(|_| !exchange.ids.iter().any(|id| self.is_sticky(&id.used)))?;
        Some(GeneratedCookie { name: name.into(), ttl_seconds: 0, path: "/".into(), attributes: Vec::new() })
    }

    fn hash_cookie_owed(&self, exchange: &Exchange, reading: &Reading) -> Option<GeneratedCookie> {
        let cookie = self.endpoints.spec.generated_cookie.as_ref().filter(|_| exchange.ids.is_empty())?;
        // Envoy makes its cookie while it hashes, which a request that we placed has skipped.
        let is_unhashed = exchange.may_be_unhashed || matches!(exchange.route, Route::Placed(..));
        // If the cookie is no carrier, `ids` does not show whether the client has one.
        let is_carrier = self.settings().carriers.contains(&Carrier::Cookie(cookie.name.clone()));
        let is_missing = is_unhashed && is_carrier && reading.mints.is_empty();
        // Envoy makes it from the connection's addresses, and a caller's port is soon used again.
        let is_anothers = |mint: &Mint| {
            self.is_offered(mint)
                && mint.id.could_be_envoys()
                && self.table.pin(self.common.key.hash(&mint.id)).is_some()
        };
        (is_missing || reading.mints.iter().any(is_anothers)).then(|| cookie.clone())
    }
}

/// The field as Envoy would have written it.
fn set_cookie(cookie: &GeneratedCookie, value: &str) -> String {
    let mut field = format!("{}=\"{value}\"", cookie.name);
    if cookie.ttl_seconds > 0 {
        field += &format!("; Max-Age={}", cookie.ttl_seconds);
    }
    if !cookie.path.is_empty() {
        field += &format!("; Path={}", cookie.path);
    }
    for (name, value) in &cookie.attributes {
        field += &if value.is_empty() { format!("; {name}") } else { format!("; {name}={value}") };
    }
    field + "; HttpOnly"
}
