//! Finds a YAML text's anchors, and counts what its aliases stand for without expanding them.

use std::collections::{BTreeSet, HashMap};

use serde_saphyr::granit_parser::{Event, Parser};

/// The most keys, values, lists and maps that a file may have with its aliases expanded.
pub const MAX_NODES: usize = 1_000_000;

/// The place at which the count passed [`MAX_NODES`].
pub struct TooLarge {
    pub line: u64,
    pub column: u64,
}

/// The top-level keys that have an anchor in their value. It stops at a syntax error, which `read_yaml` then reports.
pub fn fields_with_anchors(text: &str) -> Result<BTreeSet<String>, TooLarge> {
    let (mut fields, mut field) = (BTreeSet::new(), String::new());
    // Each list or map that is open: its anchor, and the count before it.
    let mut open: Vec<(Option<usize>, usize)> = Vec::new();
    let mut sizes: HashMap<usize, usize> = HashMap::new();
    let (mut count, mut at_key) = (0, true);
    for (event, span) in Parser::new_from_str(text).map_while(Result::ok) {
        let (anchor, is_top_level) = (event.anchor_id(), open.len() == 1);
        let size = match &event {
            Event::Scalar(text, ..) => {
                if is_top_level && at_key {
                    field = text.to_string();
                }
                sizes.extend(anchor.map(|anchor| (anchor, 1)));
                1
            }
            Event::Alias(anchor) => sizes.get(anchor).copied().unwrap_or(1),
            Event::SequenceStart(..) | Event::MappingStart(..) => {
                open.push((anchor, count));
                1
            }
            Event::SequenceEnd | Event::MappingEnd => {
                sizes.extend(open.pop().and_then(|(anchor, before)| Some((anchor?, count - before))));
                continue;
            }
            _ => continue,
        };
        at_key ^= is_top_level;
        fields.extend(anchor.map(|_| field.clone()));
        count += size;
        if count > MAX_NODES {
            return Err(TooLarge { line: span.start.line() as u64, column: span.start.col() as u64 + 1 });
        }
    }
    Ok(fields)
}
