//! Tests that read real listings of `nft`, which `fixtures/make.sh` makes.

use std::{cell::RefCell, future::ready, io};

use anyhow::Result;
use tracer_core::datapath::Purpose;
use tracer_core::model::firewall::{Action, Backend, Condition, NetfilterHook, Ruleset, Table};

use crate::host::firewall::{iptables, tests::blame};

/// A stand-in for `nft` that answers with saved listings.
#[derive(Clone, Default)]
struct Listings {
    chains: String,
    /// The whole ruleset. A request for one table gets that table's lines.
    json: String,
    text: String,
    one_chain: String,
    /// The arguments of each run so far.
    runs: RefCell<Vec<String>>,
}

macro_rules! listings {
    ($name:literal) => {
        Listings {
            chains: include_str!(concat!("../fixtures/", $name, ".chains.json")).into(),
            json: include_str!(concat!("../fixtures/", $name, ".json")).into(),
            text: include_str!(concat!("../fixtures/", $name, ".txt")).into(),
            ..Listings::default()
        }
    };
}

impl Listings {
    /// What `nft` prints. An empty listing stands for a failure.
    fn run(&self, arguments: &[String]) -> io::Result<String> {
        let command = arguments.join(" ");
        let listing = match &*command {
            "-j list chains" => self.chains.clone(),
            "list chains" => self.text.lines().map(without_handle).collect(),
            _ if command.starts_with("-a ") => self.text.clone(),
            _ if command.contains(r#"{"chain":"#) => self.one_chain.clone(),
            _ if command.contains(r#"{"table":"#) => self.table(&arguments[1]),
            _ => String::new(),
        };
        self.runs.borrow_mut().push(command);
        if listing.is_empty() { Err(io::Error::other("nft failed")) } else { Ok(listing) }
    }

    fn table(&self, command: &str) -> String {
        let Ok(mut listing) = serde_json::from_str::<serde_json::Value>(&self.json) else {
            return self.json.clone();
        };
        let command: serde_json::Value = serde_json::from_str(command).unwrap();
        let name = &command["nftables"][0]["list"]["table"]["name"];
        listing["nftables"].as_array_mut().unwrap().retain(|object| {
            let mut fields = object.as_object().unwrap().values();
            fields.any(|fields| fields.get("table").unwrap_or(&fields["name"]) == name)
        });
        listing.to_string()
    }

    fn read(&self, known: &[&Table]) -> Result<Option<Vec<Table>>> {
        let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
        runtime.block_on(super::read(
            |arguments| ready(self.run(&arguments)),
            known,
            super::Part::Whole,
        ))
    }

    fn ruleset(&self) -> Ruleset {
        Ruleset { tables: self.read(&[]).unwrap().unwrap() }
    }
}

fn without_handle(line: &str) -> String {
    format!("{}\n", line.split(" # handle").next().unwrap())
}

fn texts(ruleset: &Ruleset, dst: &str) -> Vec<String> {
    blame(ruleset, dst).into_iter().map(|(text, _)| text).collect()
}

fn forms() -> Table {
    listings!("forms").ruleset().tables.remove(0)
}

/// Whether the first rule of a chain drops a SYN to `dst`. None if it cannot be told.
fn drops(table: &Table, chain: &str, dst: &str) -> Option<bool> {
    let mut table = table.clone();
    let chain = table.chains.get_mut(chain).unwrap();
    chain.hook = Some(NetfilterHook::Forward);
    // A rule that has no hits is blamed only if it surely matches.
    [(Some(0), Some(true)), (None, None)]
        .into_iter()
        .find_map(|(hits, answer)| {
            let mut table = table.clone();
            let hooked = table.chains.values_mut().filter(|chain| chain.hook.is_some());
            hooked.for_each(|chain| chain.rules[0].hits = hits);
            (!blame(&Ruleset { tables: vec![table] }, dst).is_empty()).then_some(answer)
        })
        .unwrap_or(Some(false))
}

#[test]
fn an_nft_rule_is_found_through_sets_and_verdict_maps() {
    let ruleset = listings!("proxy").ruleset();
    for (dst, expected, purpose) in [
        ("10.96.0.9:80", "reject", Purpose::NothingToServe),
        ("10.96.0.8:80", "10.96.0.8 . tcp . 80 : drop", Purpose::NothingToServe),
        ("10.1.2.3:80", "ip daddr @blocked drop comment \"no, never\"", Purpose::Other),
        ("10.3.0.1:22", "policy drop", Purpose::Other),
    ] {
        let blamed = blame(&ruleset, dst);
        assert!(
            blamed.len() == 1 && blamed[0].0.ends_with(expected) && blamed[0].1 == purpose,
            "{blamed:?}"
        );
    }
    assert_eq!(blame(&ruleset, "10.3.0.1:80"), []);
    assert!(ruleset.translates_to("10.244.2.3:8081".parse().unwrap()));
    assert!(!ruleset.translates_to("10.244.2.3:8080".parse().unwrap()));
}

#[test]
fn a_match_is_not_taken_for_a_verdict() {
    let table = forms();
    for (chain, text) in [
        ("not-dnat", "ct status != dnat drop"),
        (
            "after-log",
            "log prefix \"accept \" limit rate 1/second tcp dport 80 reject with tcp reset",
        ),
    ] {
        let rule = &table.chains[chain].rules[0];
        assert_eq!((&*rule.text, &rule.action), (text, &Action::Drop));
    }
}

#[test]
fn each_match_is_tested_or_else_only_it_is_unknown() {
    let table = forms();
    for (chain, dst, expected) in [
        ("not-dnat", "10.0.0.1:80", None),
        ("state-not", "10.0.0.1:80", Some(true)),
        ("state-none-of", "10.0.0.1:80", Some(true)),
        ("state-masked", "10.0.0.1:80", Some(false)),
        ("state-set", "10.0.0.1:80", Some(false)),
        ("before-nat", "10.0.0.1:80", None),
        ("range", "10.0.0.6:80", Some(true)),
        ("range", "10.0.0.7:80", Some(false)),
        ("range", "10.0.0.1:79", Some(false)),
        ("range", "10.0.0.1:81", Some(false)),
        ("prefix6", "[fd00::1]:80", Some(true)),
        ("prefix6", "[fd01::1]:80", Some(false)),
        ("prefix6", "10.0.0.1:80", Some(false)),
        ("pairs", "10.0.0.1:85", None),
        ("pairs", "10.0.0.1:91", Some(false)),
        ("not-pairs", "10.0.0.1:1", None),
        ("after-log", "10.0.0.1:80", None),
        ("after-log", "10.0.0.1:81", Some(false)),
        ("route", "10.0.0.1:80", None),
        ("route", "10.0.0.1:81", Some(false)),
        ("unknown-key", "10.0.0.1:80", None),
        ("unknown-key", "10.0.0.1:81", Some(false)),
        ("ping", "10.0.0.1:80", Some(false)),
        ("wildcard", "10.0.0.1:80", Some(true)),
        ("asterisk", "10.0.0.1:80", None),
        ("filled", "10.0.0.1:80", None),
        ("learned", "10.0.0.1:80", None),
        ("inline", "10.0.0.1:80", None),
        ("inline", "10.0.0.1:81", Some(false)),
        ("verdicts", "10.0.0.1:85", Some(true)),
        ("verdicts", "10.0.0.1:22", Some(false)),
    ] {
        assert_eq!(drops(&table, chain, dst), expected, "{chain} {dst}");
    }
}

#[test]
fn what_other_releases_print_costs_only_itself() {
    let port = r#"{"payload": {"protocol": "tcp", "field": "dport"}}"#;
    let tunneled = port.replace(r#"{"protocol""#, r#"{"tunnel": "vxlan", "protocol""#);
    let limit = r#"{"limit": {"#;
    for (from, to, chain, dst, expected) in [
        (limit, r#"{"novel": {"#, "after-log", "10.0.0.1:80", None),
        (limit, r#"{"novel": {"#, "after-log", "10.0.0.1:81", Some(false)),
        (r#"{"fib": {"#, r#"{"novel": {"#, "route", "10.0.0.1:81", Some(false)),
        (r#"{"set": {"family""#, r#"{"novel": {"family""#, "state-set", "10.0.0.1:80", None),
        (r#"{"drop": null}"#, r#"{"queue": null}"#, "wildcard", "10.0.0.1:80", Some(true)),
        (port, &tunneled, "route", "10.0.0.1:81", None),
    ] {
        let mut listings = listings!("forms");
        assert!(listings.json.contains(from), "{from}");
        listings.json = listings.json.replace(from, to);
        assert_eq!(drops(&listings.ruleset().tables[0], chain, dst), expected, "{to}");
    }
}

#[test]
fn rules_are_quoted_as_nft_prints_them() {
    let table = forms();
    let quoted = |chain: &str| -> Vec<&str> {
        table.chains[chain].rules.iter().map(|rule| &*rule.text).collect()
    };
    assert_eq!(quoted("inline"), ["tcp dport 80 jump { ip saddr 10.0.0.0/8 drop }"]);
    assert_eq!(quoted("named-counter"), ["counter name \"seen\" drop"]);
    assert_eq!(
        quoted("verdicts"),
        [
            "tcp dport vmap {...}: 80-90 comment \"a : b\" : drop",
            "tcp dport vmap {...}: * : accept",
            "iifname . meta mark vmap {...}: \"eth0\" . 0x00000001 : jump ping",
        ]
    );
}

#[test]
fn counters_are_read_by_name_too() {
    assert_eq!(forms().chains["named-counter"].rules[0].hits, Some(7));
    assert_eq!(listings!("proxy").ruleset().tables[0].chains["forward"].rules[3].hits, Some(5));
}

#[test]
fn every_form_of_dnat_gives_its_targets() {
    let targets: Vec<String> = forms().nat_targets.iter().map(ToString::to_string).collect();
    assert_eq!(
        targets,
        ["10.9.0.1:8080", "10.9.0.2:81", "10.9.0.3:81", "10.9.0.4:0", "[fd09::1]:82"]
    );
}

#[test]
fn a_table_with_a_comment_keeps_its_first_chain_and_a_dormant_one_does_nothing() {
    let ruleset = listings!("headers").ruleset();
    assert_eq!(texts(&ruleset, "10.0.0.1:1"), ["tcp dport 1 drop"]);
    assert_eq!(blame(&ruleset, "10.0.0.1:2"), []);
    assert!(!ruleset.translates_to("10.9.0.1:80".parse().unwrap()));
}

#[test]
fn a_table_whose_json_stops_at_its_flags_is_read_chain_by_chain() {
    let one_chain = include_str!("../fixtures/owned.first.json").into();
    let listings = Listings { one_chain, ..listings!("owned") };
    assert!(listings.json.trim_end().ends_with("\"flags\":"));
    assert_eq!(texts(&listings.ruleset(), "10.0.0.1:2"), ["tcp dport 2 drop"]);
    assert_eq!(blame(&listings.ruleset(), "10.0.0.1:3"), []);
}

#[test]
fn a_chain_that_nft_cannot_list_may_drop_anything() {
    let listings = Listings { one_chain: r#"{"nftables": []}"#.into(), ..listings!("owned") };
    assert_eq!(texts(&listings.ruleset(), "10.0.0.1:3"), ["(not listed by nft -j)"]);
}

#[test]
fn odd_names_and_comments_are_only_data() {
    let listings = listings!("odd");
    let rules = &listings.ruleset().tables[0].chains["c \"{\nd"].rules;
    let comment = "a\"b\n\t\taccept # handle 3\n\t}\n}\ncounter packets 1 bytes 2";
    assert_eq!(rules[0].text, format!("return comment \"{comment}\""));
    assert_eq!(rules[1].text, "drop");
    let runs = listings.runs.borrow();
    assert!(runs.iter().all(|run| !run.contains("flush") || run.starts_with("-j {")), "{runs:?}");
}

#[test]
fn a_rule_that_the_text_lacks_is_asked_for_again_and_then_named_by_its_handle() {
    let mut listings = listings!("odd");
    listings.text = listings.text.replace("drop # handle 3", "drop # handle 4");
    assert_eq!(listings.ruleset().tables[0].chains["c \"{\nd"].rules[1].text, "# handle 3");
    assert_eq!(listings.runs.borrow().iter().filter(|run| run.starts_with("-a")).count(), 2);
}

#[test]
fn the_tables_of_iptables_are_listed_only_if_iptables_did_not_read_them() {
    let known = iptables::parse(include_str!("../fixtures/xt.save"), Backend::IptablesNft, "ip");
    let listings = listings!("xt");
    assert_eq!(listings.read(&[&known[0]]).unwrap(), Some(vec![]));
    assert_eq!(*listings.runs.borrow(), ["-j list chains"]);

    let chains = &listings.ruleset().tables[0].chains;
    let (commented, rejects) = (&chains["#it's"].rules[0], &chains["\"a"].rules[0]);
    assert_eq!((&commented.action, &commented.conditions[..]), (&Action::Drop, &[][..]));
    assert_eq!(
        (&rejects.action, &rejects.conditions[..]),
        (&Action::Drop, &[Condition::Unknown][..])
    );
}

#[test]
fn an_nft_without_json_is_an_error_only_if_it_hides_a_table() {
    let listings = Listings { text: listings!("xt").text, ..Listings::default() };
    assert!(listings.read(&[]).unwrap_err().to_string().contains("JSON"));
    let known = Table::new(Backend::IptablesNft, "ip", "filter");
    assert_eq!(listings.read(&[&known]).unwrap(), Some(vec![]));
    assert_eq!(Listings::default().read(&[]).unwrap(), None);
}

#[test]
fn a_listing_cut_anywhere_gives_no_more_than_its_tables() {
    let whole = listings!("proxy");
    let parse = |json: &str, text: &str| {
        let outlines = super::Outline::all_in(&whole.chains).unwrap();
        assert_eq!(outlines.len(), 1);
        super::table::parse(&outlines[0], &[json.into()], text)
    };
    for cut in 0..whole.json.trim_end().len() {
        assert!(parse(&whole.json[..cut], &whole.text).is_none());
    }
    for cut in 0..whole.text.len() {
        assert!(parse(&whole.json, &whole.text[..cut]).is_some());
    }
}
