//! Reads nftables tables by running `nft`.
//!
//! Each table is listed twice. The JSON listing says what the rules mean. The text listing says how
//! to quote them, and whether the table is dormant. Tables are listed one by one, so that a table
//! that `nft` fails on does not hide the others, and so that iptables-nft's can be left out.

mod conditions;
mod json;
mod rules;
mod sets;
mod table;
#[cfg(test)]
mod tests;
mod text;

use std::{io, sync::Arc};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::task::spawn_blocking;
use tracer_core::model::firewall::{Backend, Table};

use self::table::{Outline, Parsed};
use super::Part;

/// The most chains that a table may have to be listed chain by chain. Each takes a run of `nft`.
const MAX_SINGLE_CHAINS: usize = 256;

/// Reads the tables that are not among those `known` from iptables. None if `nft` does not run.
///
/// `run` runs `nft` with some arguments, and returns its output.
pub async fn read<Run, Output>(run: Run, known: &[&Table], part: Part) -> Result<Option<Vec<Table>>>
where
    Run: Fn(Vec<String>) -> Output,
    Output: Future<Output = io::Result<String>>,
{
    // nft lists iptables-nft's tables too, but only iptables can print all their matches.
    let is_known = |family: &str, name: &str| {
        let mut tables = known.iter().filter(|table| table.backend == Backend::IptablesNft);
        tables.any(|table| table.family == family && table.name == name)
    };
    let nft = Nft(run);
    // `list chains` is used because `list tables` fetches every rule in nft 1.0.6.
    let chains = nft.run(&["-j", "list", "chains"]).await.unwrap_or_default();
    let Some(outlines) = spawn_blocking(move || Outline::all_in(&chains)).await? else {
        let Ok(text) = nft.run(&["list", "chains"]).await else { return Ok(None) };
        let none_missed = text::table_names(&text).all(|(family, name)| is_known(family, name));
        ensure!(none_missed, "the node's nft cannot list its tables as JSON");
        return Ok(Some(Vec::new()));
    };
    let mut tables = Vec::new();
    for outline in outlines.into_iter().filter(|table| !is_known(&table.family, &table.name)) {
        let outline = Arc::new(outline);
        if part == Part::Nat {
            let has_nat = outline.chains.iter().any(|chain| chain.kind.as_deref() == Some("nat"));
            if has_nat {
                tables.push(nft.table_without_text(outline).await?);
            }
            continue;
        }
        let mut parsed = nft.table(&outline).await?;
        // The table changed between its two listings. A second try is likely to find it at rest.
        if parsed.as_ref().is_some_and(|parsed| parsed.lacks_text) {
            parsed = nft.table(&outline).await?;
        }
        tables.extend(parsed.map(|parsed| parsed.table));
    }
    Ok(Some(tables))
}

/// The listings that `nft` is asked for.
struct Nft<Run>(Run);

impl<Run, Output> Nft<Run>
where
    Run: Fn(Vec<String>) -> Output,
    Output: Future<Output = io::Result<String>>,
{
    async fn run(&self, arguments: &[&str]) -> io::Result<String> {
        self.0(arguments.iter().map(|argument| argument.to_string()).collect()).await
    }

    /// Reads one table. None if it has been deleted.
    async fn table(&self, outline: &Arc<Outline>) -> Result<Option<Parsed>> {
        let Outline { family, name, .. } = &**outline;
        let whole = self.json(json!({"table": {"family": family, "name": name}}));
        // The two run at once. That saves time, and leaves the table less time to change.
        let (whole, text) = tokio::join!(whole, self.text(family, name));
        // Without any text, the rules can still be named by their handles.
        let text = text.map_or(Some(String::new()), |text| text::from_table(text, family, name));
        let Some(text) = text.map(Arc::new) else { return Ok(None) };
        if text::is_dormant(&text) {
            let table = Table::new(Backend::Nftables, family, name);
            return Ok(Some(Parsed { table, lacks_text: false }));
        }
        let parse = |listings: Vec<String>| {
            let (outline, text) = (outline.clone(), text.clone());
            spawn_blocking(move || table::parse(&outline, &listings, &text))
        };
        let parsed = match parse(vec![whole]).await? {
            Some(parsed) => Some(parsed),
            None => parse(self.json_in_parts(outline).await?).await?,
        };
        parsed.map(Some).with_context(|| format!("nft cannot list table {family} {name} as JSON"))
    }

    /// Reads one table in half the time, for a caller that quotes no rule.
    async fn table_without_text(&self, outline: Arc<Outline>) -> Result<Table> {
        let Outline { family, name, .. } = &*outline;
        let failure = format!("nft cannot list table {family} {name} as JSON");
        let whole = self.json(json!({"table": {"family": family, "name": name}})).await;
        let outline_too = outline.clone();
        let parsed = match spawn_blocking(move || table::parse(&outline_too, &[whole], "")).await? {
            Some(parsed) => Some(parsed),
            None => self.table(&outline).await?,
        };
        parsed.map(|parsed| parsed.table).context(failure)
    }

    /// A JSON listing, which is empty if `nft` fails. The command is JSON too, which can hold any
    /// name.
    async fn json(&self, object: serde_json::Value) -> String {
        let command = json!({"nftables": [{"list": object}]}).to_string();
        self.run(&["-j", &command]).await.unwrap_or_default()
    }

    /// JSON listings of a table's contents, for when the listing of the whole table is broken.
    ///
    /// nft 1.0.6 prints freed memory for a table with one flag, and may stop there and still exit
    /// with 0. It also aborts on a rule that matches a name that is not UTF-8.
    async fn json_in_parts(&self, outline: &Outline) -> Result<Vec<String>> {
        let Outline { family, name, chains } = outline;
        let few_enough = chains.len() <= MAX_SINGLE_CHAINS;
        ensure!(few_enough, "nft cannot list table {family} {name} as JSON");
        let mut listings = Vec::new();
        for kind in ["sets", "maps", "counters"] {
            listings.push(self.run(&["-j", "list", kind, family]).await.unwrap_or_default());
        }
        for chain in chains {
            let chain = json!({"family": family, "table": name, "name": chain.name});
            listings.push(self.json(json!({"chain": chain})).await);
        }
        Ok(listings)
    }

    /// A text listing with handles that holds the table, unless the table has been deleted.
    async fn text(&self, family: &str, name: &str) -> io::Result<String> {
        // nft reads its arguments as a script, so a name such as `a; flush ruleset` must never be
        // passed. A plain name is refused too if it is one of nft's keywords.
        let is_plain = name.chars().all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c))
            && name.starts_with(|c: char| c.is_ascii_alphabetic());
        if is_plain && let Ok(text) = self.run(&["-a", "list", "table", family, name]).await {
            return Ok(text);
        }
        self.run(&["-a", "list", "ruleset", family]).await
    }
}
