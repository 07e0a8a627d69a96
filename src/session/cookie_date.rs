//! Reads a cookie's `Expires` as a browser does (RFC 6265, 5.1.1). The `cookie` crate knows only four exact forms.

use std::ops::RangeInclusive;

use cookie::time::{Date, Month};

const MONTHS: [&str; 12] = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];

pub(super) fn unix_seconds(text: &str) -> Option<i64> {
    let (mut time, mut day, mut month, mut year) = (None, None, None, None);
    for token in text.split(|c: char| !c.is_ascii_alphanumeric() && c != ':') {
        let _ = fill(&mut time, time_of_day(token))
            || fill(&mut day, number(token, 1..=2))
            || fill(&mut month, month_named(token))
            || fill(&mut year, number(token, 2..=4));
    }
    let year = match year? {
        year @ 0..70 => year + 2000,
        year @ 70..100 => year + 1900,
        year => year,
    };
    let [hour, minute, second] = time?;
    let date = Date::from_calendar_date(year.into(), month?, day? as u8).ok().filter(|_| year > 1600)?;
    Some(date.with_hms(hour, minute, second).ok()?.assume_utc().unix_timestamp())
}

/// Returns whether the field was empty and now has the value.
fn fill<T>(field: &mut Option<T>, value: Option<T>) -> bool {
    field.is_none() && value.map(|value| *field = Some(value)).is_some()
}

/// The digits that `token` starts with, if there are that many.
fn number(token: &str, digits: RangeInclusive<usize>) -> Option<u16> {
    let length = token.bytes().take_while(u8::is_ascii_digit).count();
    token[..length].parse().ok().filter(|_| digits.contains(&length))
}

fn time_of_day(token: &str) -> Option<[u8; 3]> {
    let mut parts = token.split(':').map(|part| number(part, 1..=2).map(|value| value as u8));
    Some([parts.next()??, parts.next()??, parts.next()??])
}

fn month_named(token: &str) -> Option<Month> {
    let start = token.get(..3)?;
    Some(Month::January.nth_next(MONTHS.iter().position(|name| name.eq_ignore_ascii_case(start))? as u8))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_date_is_read_as_servers_write_it() {
        for text in [
            "Sun, 06 Nov 1994 08:49:37 GMT",
            "Sunday, 06-Nov-94 08:49:37 GMT",
            "Sun, 06-Nov-94 08:49:37 GMT",
            "Sun Nov  6 08:49:37 1994",
            "Sun, 6 Nov 1994 08:49:37 UTC",
            "Sun, 06 Nov 1994 08:49:37 -0000",
            "Sun Nov 06 1994 08:49:37 GMT+0000 (Coordinated Universal Time)",
            "6 NOVEMBER 1994 8:49:37",
        ] {
            assert_eq!(unix_seconds(text), Some(784_111_777), "{text}");
        }
    }

    #[test]
    fn what_a_browser_ignores_is_no_date() {
        for text in ["", "0", "-1", "06 Nov 1994", "31 Feb 1994 08:49:37", "1 Jan 1600 00:00:00", "é:é:é"] {
            assert_eq!(unix_seconds(text), None, "{text}");
        }
    }
}
