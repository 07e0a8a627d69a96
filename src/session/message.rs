//! The parts of an HTTP exchange that sessions are read from. None of them can be printed.

/// Header fields in their order, with names in lower case. Pseudo-headers such as `:path` are among them.
#[derive(Clone, Default)]
pub struct Headers(Vec<(String, String)>);

impl Headers {
    pub fn all<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(move |(key, _)| key == name).map(|(_, value)| value.as_str())
    }

    pub fn first<'a>(&'a self, name: &'a str) -> Option<&'a str> {
        self.all(name).next()
    }

    pub fn method(&self) -> &str {
        self.first(":method").unwrap_or_default()
    }

    /// The request's host, without its port.
    pub(crate) fn host(&self) -> &str {
        let authority = self.first(":authority").unwrap_or_default();
        authority.rsplit_once(':').filter(|(_, port)| !port.contains(']')).map_or(authority, |(host, _)| host)
    }

    /// Replaces every field called `name`, or removes them.
    pub(crate) fn set(&mut self, name: &str, value: Option<String>) {
        self.0.retain(|(key, _)| key != name);
        self.0.extend(value.map(|value| (name.to_owned(), value)));
    }

    /// The path without its query.
    pub fn path(&self) -> &str {
        self.target().0
    }

    /// The values of a query parameter, still encoded.
    pub fn query<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let pairs = self.target().1.split('&').filter_map(|pair| pair.split_once('='));
        pairs.filter(move |(key, _)| percent_encoding::percent_decode_str(key).eq(name.bytes())).map(|(_, value)| value)
    }

    /// The values of a `;name=` parameter, on whichever segments of the path have it.
    pub fn path_parameters<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let parameters = self.path().split('/').flat_map(|segment| segment.split(';').skip(1));
        let pairs = parameters.filter_map(|pair| pair.split_once('='));
        pairs.filter(move |(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    /// The values of a cookie, from however many `Cookie` fields there are.
    pub fn cookies<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a str> {
        let pairs = self.all("cookie").flat_map(|field| field.split(';')).filter_map(|pair| pair.split_once('='));
        pairs.filter(move |(key, _)| key.trim() == name).map(|(_, value)| value)
    }

    pub fn status(&self) -> u16 {
        self.first(":status").and_then(|status| status.parse().ok()).unwrap_or(0)
    }

    /// Whether a gRPC call succeeded, if these headers or trailers say.
    pub fn grpc_ok(&self) -> Option<bool> {
        self.first("grpc-status").map(|status| status.trim() == "0")
    }

    pub fn has_content_type(&self, prefix: &str) -> bool {
        let start = self.first("content-type").and_then(|value| value.get(..prefix.len()));
        start.is_some_and(|start| start.eq_ignore_ascii_case(prefix))
    }

    pub fn is_event_stream(&self) -> bool {
        self.has_content_type("text/event-stream")
    }

    fn target(&self) -> (&str, &str) {
        let target = self.first(":path").unwrap_or_default();
        let target = target.split_once('#').map_or(target, |(before, _)| before);
        target.split_once('?').unwrap_or((target, ""))
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Headers {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(fields: I) -> Self {
        let lower = |(name, value): (K, V)| {
            let mut name: String = name.into();
            name.make_ascii_lowercase();
            (name, value.into())
        };
        Self(fields.into_iter().map(lower).collect())
    }
}
