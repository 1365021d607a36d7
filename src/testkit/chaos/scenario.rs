//! Deterministic faults from a TOML file.

use super::{Action, DEFAULT_STALL, Fault, When};
use crate::testkit::{Direction, ParseError};
use crate::wire::Kind;
use serde::Deserialize;
use std::num::NonZeroU64;
use std::time::Duration;
use toml::Spanned;

const MAX_DURATION: Duration = Duration::from_hours(24);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ScenarioFile {
    fault: Vec<Spanned<FaultEntry>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FaultEntry {
    action: ActionName,
    direction: Option<Direction>,
    #[serde(rename = "type")]
    kind: Option<String>,
    acks: Option<String>,
    nth: Option<NonZeroU64>,
    #[serde(rename = "for")]
    duration: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum ActionName {
    Drop,
    Duplicate,
    Reorder,
    Delay,
    Cut,
    Stall,
}

/// Parses a scenario: one `[[fault]]` table for each fault, which is injected once in each session.
///
/// ```
/// let text = "[[fault]]\naction = 'drop'\ndirection = 'down'\nnth = 5";
/// assert_eq!(haip_gateway::testkit::chaos::parse_scenario(text).unwrap().len(), 1);
/// ```
pub fn parse_scenario(text: &str) -> Result<Vec<Fault>, ParseError> {
    let error_at = |offset: usize, cause: &str| ParseError::new(1 + text[..offset].matches('\n').count(), cause);
    let file: ScenarioFile =
        toml::from_str(text).map_err(|error| error_at(error.span().map_or(0, |span| span.start), error.message()))?;
    file.fault
        .iter()
        .map(|entry| entry.get_ref().to_fault().map_err(|cause| error_at(entry.span().start, &cause)))
        .collect()
}

impl FaultEntry {
    fn to_fault(&self) -> Result<Fault, String> {
        let duration = self.duration.as_deref().map(|text| {
            let duration = humantime::parse_duration(text).ok().filter(|duration| *duration <= MAX_DURATION);
            duration.ok_or_else(|| format!("`for` is {text:?}; expected a duration such as 500ms or 2s, up to a day"))
        });
        let action = match (&self.action, duration.transpose()?) {
            (ActionName::Delay, delay) => Action::Delay(delay.ok_or("a delay needs `for`, such as \"500ms\"")?),
            (ActionName::Stall, stall) => Action::Stall(stall.unwrap_or(DEFAULT_STALL)),
            (_, Some(_)) => return Err("only a delay or a stall takes `for`".into()),
            (ActionName::Drop, None) => Action::Drop,
            (ActionName::Duplicate, None) => Action::Duplicate,
            (ActionName::Reorder, None) => Action::Reorder,
            (ActionName::Cut, None) => Action::Cut,
        };
        if self.nth.is_none() && self.kind.is_none() && self.acks.is_none() {
            return Err("the fault names no frame; give `nth`, `type` or `acks`".into());
        }
        let kind = |name: &Option<String>| {
            name.as_ref()
                .map(|name| Kind::from_name(name).ok_or_else(|| format!("unknown frame type {name:?}")))
                .transpose()
        };
        let when = When::Nth(self.nth.unwrap_or(NonZeroU64::MIN));
        Ok(Fault { action, when, direction: self.direction, kind: kind(&self.kind)?, acks: kind(&self.acks)? })
    }
}
