//! Drops that no other rule names, with what is known to lie behind the kernel's reason.

use itertools::Itertools;

use super::{DropSite, Explanation, Facts, Place, Subject};
use crate::model::{cause::Cause, packet::frames_from};

/// What one of the kernel's reasons means.
#[derive(Debug)]
pub struct Meaning {
    /// The rest of a sentence that begins with "because".
    pub because: &'static str,
    /// The command that shows more, where the packet was dropped.
    pub command: &'static str,
}

/// A sysctl, as it is in one namespace.
#[derive(Debug)]
pub struct SettingValue {
    pub place: Place,
    /// As `sysctl` names it.
    pub name: String,
    pub value: String,
}

#[derive(Debug)]
pub struct KernelDrop {
    pub subject: Subject,
    pub drop: DropSite,
    pub meaning: Option<&'static Meaning>,
    pub settings: Vec<SettingValue>,
}

impl Facts for KernelDrop {
    const CAUSE: Cause = Cause::KernelDrop;

    fn explain(&self) -> Explanation {
        const CALLERS_SHOWN: usize = 5;
        let Self { subject, drop, meaning, settings } = self;
        let (place, reason, function) = (&drop.place, drop.reason(), drop.function());
        let callers = frames_from(function, &drop.drop.stack).unwrap_or_default();
        let stack = callers.iter().take(CALLERS_SHOWN).join(" < ");
        let why =
            meaning.map(|meaning| format!(", because {}", meaning.because)).unwrap_or_default();
        Explanation::new(
            format!("the kernel drops flows to {subject} in {place}{why}: {reason} in {function}"),
            drop,
            "the packet to go on",
        )
        .evidence(
            settings
                .iter()
                .map(|SettingValue { place, name, value }| format!("{name} = {value} in {place}")),
        )
        .evidence((!stack.is_empty()).then(|| format!("stack: {stack}")))
        .next(place.run(meaning.map_or("nstat -as; ip -s link", |meaning| meaning.command)))
    }
}
