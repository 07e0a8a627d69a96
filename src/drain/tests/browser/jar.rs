//! A browser's cookie jar (RFC 6265bis), under one top-level site.

use std::cmp::Reverse;
use std::time::Duration;

use crate::session::time::Time;

#[derive(Default)]
pub struct Jar(Vec<Stored>);

struct Stored {
    place: Place,
    value: String,
    expires: Option<Time>,
}

#[derive(PartialEq)]
struct Place {
    name: String,
    domain: String,
    is_host_only: bool,
    path: String,
    is_partitioned: bool,
}

impl Jar {
    /// Takes a `Set-Cookie` from the response to a request for `path`.
    pub fn store(&mut self, field: &str, host: &str, path: &str, now: Time) {
        let cookie = cookie::Cookie::parse(field).unwrap();
        let directory = &path[..path.rfind('/').unwrap().max(1)];
        let place = Place {
            name: cookie.name().into(),
            domain: cookie.domain().unwrap_or(host).to_lowercase(),
            is_host_only: cookie.domain().is_none(),
            path: cookie.path().unwrap_or(directory).into(),
            is_partitioned: cookie.partitioned() == Some(true),
        };
        let by_age = cookie.max_age().map(|age| now + Duration::from_secs(age.whole_seconds() as u64));
        let expires = by_age.or(cookie.expires_datetime().map(|at| Time(at.unix_timestamp() as u64 * 1000)));
        let stored = Stored { place, value: cookie.value().into(), expires };
        match self.0.iter_mut().find(|earlier| earlier.place == stored.place) {
            Some(earlier) => *earlier = stored,
            None => self.0.push(stored),
        }
        self.0.retain(|cookie| cookie.is_fresh(now));
    }

    /// The `Cookie` field of a request: longer paths first, and then older cookies.
    pub fn field(&self, host: &str, path: &str, now: Time) -> String {
        let mut sent: Vec<&Stored> = self.0.iter().filter(|it| it.is_fresh(now) && it.place.fits(host, path)).collect();
        sent.sort_by_key(|cookie| Reverse(cookie.place.path.len()));
        sent.iter().map(|cookie| format!("{}={}", cookie.place.name, cookie.value)).collect::<Vec<_>>().join("; ")
    }
}

impl Stored {
    fn is_fresh(&self, now: Time) -> bool {
        self.expires.is_none_or(|at| now < at)
    }
}

impl Place {
    fn fits(&self, host: &str, path: &str) -> bool {
        let is_below = |rest: &str| self.path.ends_with('/') || rest.is_empty() || rest.starts_with('/');
        (host == self.domain || (!self.is_host_only && host.ends_with(&format!(".{}", self.domain))))
            && path.strip_prefix(&self.path).is_some_and(is_below)
    }
}
