//! What the `Set-Cookie` fields of a response do to a browser's jar (RFC 6265bis, and partitioned cookies).

use cookie::{Cookie, SameSite};

use super::cookie_date::unix_seconds;
use super::id::SessionId;
use super::message::Headers;
use super::slot::Slot;
use super::time::Time;

/// A response with more cookies of one name than this is not read to its end.
const MAX_SLOTS: usize = 16;

/// The last word of a response on one slot of the jar.
pub(crate) struct SetCookie {
    pub slot: Slot,
    /// `None` if the cookie is removed.
    pub value: Option<SessionId>,
    /// A cookie in this slot would have been sent with the request.
    pub is_in_scope: bool,
}

/// What `response` does to the cookies called `name`.
pub(crate) fn set_cookies(name: &str, request: &Headers, response: &Headers, now: Time) -> Vec<SetCookie> {
    let mut jar: Vec<SetCookie> = Vec::new();
    let host = request.host().to_ascii_lowercase();
    let cookies = response.all("set-cookie").filter_map(|field| Some((field, Cookie::parse(field).ok()?)));
    for (field, cookie) in cookies.filter(|(_, cookie)| cookie.name() == name) {
        let value = SessionId::new(cookie.value()).filter(|_| !has_expired(field, &cookie, now));
        // A client that is not a browser may still send a cookie that a browser refuses, so only its removal is void.
        if value.is_none() && is_refused(&cookie) {
            continue;
        }
        let domain = cookie.domain().filter(|domain| !domain.is_empty()).map(|it| format!(".{}", it.to_lowercase()));
        let path = cookie.path().filter(|path| path.starts_with('/')).unwrap_or(default_path(request.path()));
        let slot = Slot::of_cookie(name, domain.as_ref().unwrap_or(&host), path, cookie.partitioned() == Some(true));
        let in_domain = domain.is_none_or(|domain| host.is_empty() || format!(".{host}").ends_with(&domain));
        jar.retain(|earlier| earlier.slot != slot);
        if jar.len() < MAX_SLOTS {
            jar.push(SetCookie { slot, value, is_in_scope: in_domain && path_is_within(request.path(), path) });
        }
    }
    jar
}

fn is_refused(cookie: &Cookie<'_>) -> bool {
    let name = cookie.name().to_ascii_lowercase();
    let is_for_host = name.starts_with("__host-");
    let needs_secure = is_for_host
        || name.starts_with("__secure-")
        || cookie.partitioned() == Some(true)
        || cookie.same_site() == Some(SameSite::None);
    (needs_secure && cookie.secure() != Some(true))
        || (is_for_host && (cookie.domain().is_some() || cookie.path() != Some("/")))
}

fn has_expired(field: &str, cookie: &Cookie<'_>, now: Time) -> bool {
    if let Some(age) = cookie.max_age() {
        return !age.is_positive();
    }
    let attributes = field.split(';').skip(1).filter_map(|attribute| attribute.split_once('='));
    let dates = attributes.filter(|(name, _)| name.trim().eq_ignore_ascii_case("expires"));
    dates.filter_map(|(_, date)| unix_seconds(date)).last().is_some_and(|at| at <= (now.0 / 1000) as i64)
}

/// The path of a cookie that names none: the directory of the request's.
fn default_path(path: &str) -> &str {
    path.rsplit_once('/').map(|(directory, _)| directory).filter(|directory| !directory.is_empty()).unwrap_or("/")
}

fn path_is_within(path: &str, scope: &str) -> bool {
    path.strip_prefix(scope).is_some_and(|rest| scope.ends_with('/') || rest.is_empty() || rest.starts_with(['/', ';']))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn jar(name: &str, fields: &[&str]) -> Vec<SetCookie> {
        let request = Headers::from_iter([(":authority", "Shop.example.com:8443"), (":path", "/app/page?x=/y/z")]);
        set_cookies(name, &request, &fields.iter().map(|field| ("set-cookie", *field)).collect(), Time(0))
    }

    #[test]
    fn cookies_are_told_apart_as_a_browser_does() {
        for (first, second, slots) in [
            ("s=a", "s=b; Path=/app", 1),
            ("s=a", "s=b; Path=relative", 1),
            ("s=a; Domain=.Example.com", "s=b; domain=example.com", 1),
            ("s=a; Secure; HttpOnly", "s=b", 1),
            ("s=a", "s=b; Path=/", 2),
            ("s=a; Path=/app", "s=b; Path=/app/", 2),
            ("s=a", "s=b; Domain=shop.example.com", 2),
            ("s=a; Secure", "s=b; Secure; Partitioned", 2),
        ] {
            assert_eq!(jar("s", &[first, second]).len(), slots, "{first} | {second}");
        }
    }

    #[test]
    fn a_removal_that_a_browser_refuses_is_void() {
        for (name, field) in
            [("s", "s=; Partitioned"), ("__Host-s", "__Host-s=; Secure"), ("__Secure-s", "__Secure-s=")]
        {
            assert!(jar(name, &[field]).is_empty(), "{field}");
        }
    }

    #[test]
    fn a_cookie_for_another_domain_or_path_is_out_of_scope() {
        let is_in_scope = |field| jar("s", &[field])[0].is_in_scope;
        assert!(is_in_scope("s=a; Domain=example.com; Path=/"));
        assert!(!is_in_scope("s=a; Domain=ample.com") && !is_in_scope("s=a; Path=/ap"));
        assert!(is_in_scope("s=a; Path=/app/") && !is_in_scope("s=a; Path=/app/page/"));
    }
}
