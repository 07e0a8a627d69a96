//! A finding that an annotation on its object accepts becomes a note, so that doctor can gate a pipeline.

use clap::ValueEnum;

use super::survey::{Survey, text};
use super::{Check, Findings, Severity};
use crate::cluster::PREFIX;
use crate::cluster::service::ACCEPTED_FINDINGS;
use crate::session::settings::excerpt;

pub fn apply(survey: &Survey, findings: &mut Findings) {
    let (key, mut misspelt): (String, Vec<(String, String)>) = (format!("{PREFIX}{ACCEPTED_FINDINGS}"), Vec::new());
    for finding in &mut findings.0 {
        let Some(annotation) = annotation(survey, &finding.object, &key) else { continue };
        for name in annotation.split([',', ' ', '\n', '\r', '\t']).filter(|name| !name.is_empty()) {
            match Check::from_str(&name.replace('_', "-"), true) {
                Ok(check) if check == finding.check && finding.severity != Severity::Note => {
                    finding.severity = Severity::Note;
                    finding.problem += &format!(". Its annotation {key} accepts this");
                }
                Ok(_) => {}
                Err(_) => misspelt.push((finding.object.clone(), excerpt(name))),
            }
        }
    }
    for (object, name) in misspelt {
        let problem: String = format!("annotation {key}: {name} is not one of doctor's checks");
        findings.add(Severity::Warning, Check::BadSetting, &object, &problem, "write the name that is in brackets");
    }
}

/// `object` is as a finding names it: its kind, a space, and its name.
fn annotation<'a>(survey: &'a Survey, object: &str, key: &str) -> Option<&'a str> {
    let (kind, name) = object.split_once(' ')?;
    // Every plural begins with its kind, but for a last y.
    let stem: String = kind.to_ascii_lowercase().trim_end_matches('y').into();
    let plural: &str = survey.objects.keys().find(|plural| plural.starts_with(&stem))?;
    Some(text(&survey.find(plural, &name.into())?["metadata"]["annotations"][key]))
}
