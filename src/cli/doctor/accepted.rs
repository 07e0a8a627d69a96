//! A finding that an annotation on its object accepts becomes a note, so that doctor can gate a pipeline.

use clap::ValueEnum;
use serde_json::Value;

use super::survey::{Survey, is_istiod, name_of, text};
use super::{Check, Findings, Severity};
use crate::cluster::PREFIX;
use crate::cluster::service::ACCEPTED_FINDINGS;
use crate::session::settings::excerpt;

pub fn apply(survey: &Survey, findings: &mut Findings) {
    let (key, mut misspelt): (String, Vec<(String, String)>) = (format!("{PREFIX}{ACCEPTED_FINDINGS}"), Vec::new());
    for finding in &mut findings.0 {
        let Some(annotation) = annotation(survey, &finding.object) else { continue };
        for check in checks_in(annotation) {
            match check {
                Ok(check) if check == finding.check && finding.severity != Severity::Note => {
                    finding.severity = Severity::Note;
                    finding.problem += &format!(". Its annotation {key} accepts this");
                }
                Ok(_) => {}
                Err(name) => misspelt.push((finding.object.clone(), excerpt(name))),
            }
        }
    }
    for (object, name) in misspelt {
        let problem: String = format!("annotation {key}: {name} is not one of doctor's checks");
        findings.add(Severity::Warning, Check::BadSetting, &object, &problem, "write the name that is in brackets");
    }
}

/// The annotation of the object that a finding names: by its kind and its name, or as one of the two programs.
pub fn annotation<'a>(survey: &'a Survey, object: &str) -> Option<&'a str> {
    let found: &Value = match object.split_once(' ') {
        None => survey.own_deployment(object)?,
        Some(("istiod", place)) => {
            survey.all("deployments").find(|it| is_istiod(it) && place == format!("in {}", name_of(it).namespace))?
        }
        Some((kind, name)) => {
            // Every plural begins with its kind, but for a last y.
            let stem: String = kind.to_ascii_lowercase().trim_end_matches('y').into();
            survey.find(survey.objects.keys().find(|plural| plural.starts_with(&stem))?, &name.into())?
        }
    };
    Some(text(&found["metadata"]["annotations"][format!("{PREFIX}{ACCEPTED_FINDINGS}")]))
}

/// The checks that an annotation names. The error is a word that names none.
pub fn checks_in(annotation: &str) -> impl Iterator<Item = Result<Check, &str>> {
    let names = annotation.split([',', ' ', '\n', '\r', '\t']).filter(|name| !name.is_empty());
    names.map(|name| Check::from_str(&name.replace('_', "-"), true).map_err(|_| name))
}
