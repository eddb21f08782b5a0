//! Runs the user's `kubectl`.

use std::{os::unix::process::CommandExt, process::Output};

use anyhow::{Context, Result, ensure};
use duct::{Expression, Handle};
use serde_json::Value;

use crate::{
    cli::Access,
    name::Name,
    terminal::{self, MOMENT},
};

pub struct Kubectl {
    flags: Vec<String>,
    /// The one that the user gave.
    pub namespace: Option<Name>,
}

/// What `kubectl` said as it failed.
#[derive(Debug)]
struct Refusal(String);

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl std::error::Error for Refusal {}

impl Kubectl {
    pub fn new(access: &Access) -> Self {
        let flags = [
            access.kubeconfig.as_ref().map(|file| format!("--kubeconfig={file}")),
            access.context.as_ref().map(|name| format!("--context={name}")),
            access.namespace.as_ref().map(|name| format!("--namespace={name}")),
        ];
        Self { flags: flags.into_iter().flatten().collect(), namespace: access.namespace.clone() }
    }

    /// A namespace among the words overrides the user's.
    pub fn command(&self, words: &str, more: &[String]) -> Expression {
        let flags = self.flags.iter().map(String::as_str);
        let all = flags.chain(words.split_whitespace()).chain(more.iter().map(String::as_str));
        duct::cmd("kubectl", all).unchecked()
    }

    pub fn get(&self, words: &str) -> Result<Value> {
        let json = finish(self.command(&format!("get {words} -o json"), &[]).stdout_capture())?;
        serde_json::from_slice(&json).context("kubectl printed no JSON")
    }

    /// The namespace that the user gave, or else that of their context.
    pub fn usual_namespace(&self) -> String {
        let of_context = || {
            let view = self.command("config view --minify -o jsonpath={..namespace}", &[]);
            view.stdin_null().stderr_null().read().ok().filter(|name| name.parse::<Name>().is_ok())
        };
        self.namespace.as_ref().map(Name::to_string).or_else(of_context).unwrap_or("default".into())
    }

    /// For what can be done without. It gives null on any failure but an interrupt.
    pub fn get_if_possible(&self, words: &str) -> Result<Value> {
        self.get(words).or_else(|error| match terminal::was_interrupted() {
            true => Err(error),
            false => Ok(Value::Null),
        })
    }
}

/// Keeps the terminal's Ctrl-C from it. A credential plugin could not prompt from there, so this is
/// not for a first request.
pub fn shielded(command: Expression) -> Expression {
    command.before_spawn(|command| {
        command.process_group(0);
        Ok(())
    })
}

/// Ended when dropped.
pub struct Running(Handle);

impl Running {
    pub fn start(command: &Expression) -> Result<Self> {
        command.start().map(Self).context("cannot run kubectl: is it on the PATH?")
    }

    /// Waits until it ends, or `go_on` fails.
    pub fn wait(&self, go_on: impl Fn() -> Result<()>) -> Result<&Output> {
        loop {
            let ended = self.0.wait_timeout(MOMENT)?;
            go_on()?;
            if let Some(output) = ended {
                return Ok(output);
            }
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
    }
}

/// Gives what was captured of its stdout. An interrupt ends it.
pub fn finish(command: Expression) -> Result<Vec<u8>> {
    finish_while(command, terminal::go_on)
}

pub fn finish_while(command: Expression, go_on: impl Fn() -> Result<()>) -> Result<Vec<u8>> {
    let running = Running::start(&command.stderr_capture())?;
    let output = running.wait(go_on)?;
    let said = String::from_utf8_lossy(&output.stderr);
    let last = said.lines().rev().find(|line| !line.is_empty() && !is_exit_notice(line));
    let ended = || format!("kubectl ended with {}", output.status);
    ensure!(output.status.success(), Refusal(last.map_or_else(ended, Into::into)));
    Ok(output.stdout.clone())
}

/// `kubectl exec` adds this to what its command said.
pub fn is_exit_notice(line: &str) -> bool {
    line.starts_with("command terminated with exit code")
}

pub fn is_forbidden(error: &anyhow::Error) -> bool {
    said(error, "(Forbidden)")
}

/// Whether `kubectl` failed with this phrase.
pub fn said(error: &anyhow::Error, phrase: &str) -> bool {
    error.downcast_ref().is_some_and(|Refusal(words)| words.contains(phrase))
}
