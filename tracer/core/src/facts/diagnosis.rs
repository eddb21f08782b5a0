//! A rule's result: the cause, the facts behind it, and their explanation in sentences.

use std::{
    fmt::{Debug, Display},
    sync::{Arc, OnceLock},
};

use super::{Command, Note};
use crate::model::cause::{Cause, Scope};

/// What one rule found.
pub trait Facts: Debug + Send + Sync + 'static {
    const CAUSE: Cause;

    fn explain(&self) -> Explanation;
}

/// The part of [`Facts`] that can be called without knowing the type.
trait Explain: Debug + Send + Sync {
    fn sentences(&self) -> Explanation;
}

impl<F: Facts> Explain for F {
    fn sentences(&self) -> Explanation {
        self.explain()
    }
}

/// Why a flow failed, or what is wrong with the node.
#[derive(Clone, Debug)]
pub struct Diagnosis {
    pub cause: Cause,
    pub scope: Scope,
    pub certain: bool,
    /// Whether another flow of the run speaks against it.
    pub is_contradicted: bool,
    /// Whether it comes from the audit, and not from a packet.
    pub is_from_rules: bool,
    facts: Arc<dyn Explain>,
    notes: Vec<Note>,
    /// Made when first needed, since most flows are counted and never shown as an example.
    explanation: OnceLock<Explanation>,
}

impl Diagnosis {
    /// A certain diagnosis, with its cause's usual scope.
    pub fn of<F: Facts>(facts: F) -> Self {
        Self {
            cause: F::CAUSE,
            scope: F::CAUSE.scope(),
            certain: true,
            is_contradicted: false,
            is_from_rules: false,
            facts: Arc::new(facts),
            notes: Vec::new(),
            explanation: OnceLock::new(),
        }
    }

    pub fn scope(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    pub fn certain(self, certain: bool) -> Self {
        Self { certain, ..self }
    }

    /// Marks it as the audit's, whose facts can show any of several causes.
    pub fn in_rules(self, cause: Cause) -> Self {
        Self { cause, scope: cause.scope(), is_from_rules: true, ..self }
    }

    /// A diagnosis that is contradicted is not certain.
    pub fn contradicted(self, is_contradicted: bool) -> Self {
        Self { is_contradicted, certain: self.certain && !is_contradicted, ..self }
    }

    pub fn notes(mut self, notes: impl IntoIterator<Item = Note>) -> Self {
        self.notes.extend(notes);
        Self { explanation: OnceLock::new(), ..self }
    }

    pub fn explanation(&self) -> &Explanation {
        self.explanation.get_or_init(|| self.facts.sentences().evidence(&self.notes))
    }
}

/// The sentences of a finding.
#[derive(Clone, Debug)]
pub struct Explanation {
    /// What is inferred.
    pub summary: String,
    pub seen: String,
    pub expected: String,
    pub evidence: Vec<String>,
    pub next: Vec<Command>,
}

impl Explanation {
    pub fn new(summary: String, seen: impl Display, expected: impl Display) -> Self {
        let (seen, expected) = (seen.to_string(), expected.to_string());
        Self { summary, seen, expected, evidence: Vec::new(), next: Vec::new() }
    }

    pub fn evidence(mut self, lines: impl IntoIterator<Item: Display>) -> Self {
        self.evidence.extend(lines.into_iter().map(|line| line.to_string()));
        self
    }

    /// Adds a command, if there is one.
    pub fn next(mut self, command: impl Into<Option<Command>>) -> Self {
        self.next.extend(command.into());
        self
    }

    pub fn commands(mut self, commands: impl IntoIterator<Item = Command>) -> Self {
        self.next.extend(commands);
        self
    }
}
