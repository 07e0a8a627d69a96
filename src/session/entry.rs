//! The entries of the `session` setting.

use std::str::FromStr;
use std::time::Duration;

use super::carrier::{BODY_HEADER, Carrier, SOURCE_HEADER, parse_name};
use super::preset::{PRESETS, Preset};
use super::request_body::BodyCarrier;
use super::scheme::{Entry, Scheme};
use super::settings::{list, nearest};
use super::time::parse_duration;

pub(super) const DEFAULT_IDLE_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const DEFAULT_STICKY_COOKIE: &str = "drainkeeper";
const SPECIAL_NAMES: [&str; 3] = ["sticky-cookie", "source-ip", "minted-url"];

/// An [`Entry`], and what it asks for that an `Entry` cannot say.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct SessionEntry {
    pub entry: Entry,
    pub bodies: Vec<BodyCarrier>,
    pub sticky_cookie: Option<String>,
}

impl SessionEntry {
    fn plain(entry: Entry) -> Self {
        Self { entry, bodies: Vec::new(), sticky_cookie: None }
    }

    fn of_preset(preset: &Preset) -> Result<Self, String> {
        let parts: Vec<Self> = list(preset.session)?;
        let entries: Vec<Entry> = parts.iter().map(|part| part.entry.clone()).collect();
        let scheme = Scheme {
            carriers: Scheme::all_of(&entries).into_iter().flat_map(|scheme| scheme.carriers).collect(),
            minted_in: list(preset.minted_in)?,
            ended_by: list(preset.ended_by)?,
        };
        Ok(Self {
            entry: Entry::Preset(scheme, parse_duration(preset.idle_timeout)?),
            sticky_cookie: parts.iter().find_map(|part| part.sticky_cookie.clone()),
            bodies: parts.into_iter().flat_map(|part| part.bodies).collect(),
        })
    }

    /// The entry `text` in the words that store format 1 has. What it has no words for is left out.
    pub fn in_format_1(text: &str) -> Vec<String> {
        if PRESETS.iter().any(|preset| preset.name.eq_ignore_ascii_case(text)) || text.parse::<Carrier>().is_ok() {
            return vec![text.into()];
        }
        let carriers = match text.parse().map(|parsed: Self| parsed.entry) {
            Ok(Entry::Carrier(carrier)) => vec![carrier],
            Ok(Entry::Preset(scheme, _)) => scheme.carriers,
            Err(_) => Vec::new(),
        };
        carriers.iter().filter(|carrier| !carrier.is_synthetic()).map(Carrier::to_string).collect()
    }
}

impl FromStr for SessionEntry {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(preset) = Preset::named(text) {
            return Self::of_preset(preset);
        }
        let (kind, detail) = text.split_once(':').unwrap_or((text, ""));
        match (kind.trim().to_ascii_lowercase().replace(['_', ' '], "-").as_str(), detail.trim()) {
            ("body", detail) => {
                let entry = Entry::Carrier(Carrier::Header(BODY_HEADER.into()));
                Ok(Self { bodies: vec![detail.parse()?], ..Self::plain(entry) })
            }
            ("sticky-cookie", name) => {
                let name =
                    if text.contains(':') { parse_name("sticky-cookie", name)? } else { DEFAULT_STICKY_COOKIE.into() };
                Ok(Self { sticky_cookie: Some(name.clone()), ..Self::plain(Entry::Carrier(Carrier::Cookie(name))) })
            }
            // A scheme of its own, so that nothing replaces or ends it.
            ("source-ip", "") => {
                let scheme = Scheme { carriers: vec![Carrier::Header(SOURCE_HEADER.into())], ..Scheme::default() };
                Ok(Self::plain(Entry::Preset(scheme, DEFAULT_IDLE_TIMEOUT)))
            }
            ("source-ip", _) => Err("takes no name; write source-ip alone".into()),
            _ => text.parse().map(Entry::Carrier).map(Self::plain).map_err(|cause| explain(text, cause)),
        }
    }
}

fn explain(text: &str, cause: String) -> String {
    let presets: Vec<&str> = Preset::all().map(|preset| preset.name).collect();
    match nearest(&text.to_ascii_lowercase(), &[&presets[..], &SPECIAL_NAMES].concat()) {
        _ if text.contains(':') => cause,
        Some(name) => format!("names no preset; did you mean {name}?"),
        None => format!("{cause}, sticky-cookie, or a preset: {}", presets.join(", ")),
    }
}
