//! The stored formats, byte for byte.
//!
//! A failure here means that users' files would no longer open. Lines are only ever added to the
//! golden file, for a new kind of record or a new variant.

use std::collections::BTreeSet;

use itertools::Itertools;
use strum::VariantNames;
use tracer_core::model::{
    observation::Observation,
    query::{Answer, Setting},
};

use super::{
    format, samples, state,
    stored::{Record, Stored},
};

/// A line for each sample: its kind, and its record in hexadecimal.
const RECORDS: &str = include_str!("../../tests/fixtures/golden/records.txt");
const API_JSON: &str = include_str!("../../tests/fixtures/golden/api.json");

fn line_of(observation: &Observation) -> String {
    let kind: &str = Record::store(observation).into();
    format!("{kind} {:02x}", format::record(observation).unwrap()[4..].iter().format(""))
}

fn read(line: &str) -> Option<Observation> {
    let hex = line.split_once(' ').unwrap().1;
    let byte = |at| u8::from_str_radix(&hex[at..at + 2], 16).unwrap();
    format::observation(&(0..hex.len()).step_by(2).map(byte).collect_vec())
}

#[test]
fn each_record_is_written_as_it_always_was() {
    let written = samples::observations().iter().map(line_of).collect_vec();
    let new = written.iter().skip(RECORDS.lines().count()).join("\n");
    assert!(new.is_empty(), "add these lines to the golden file:\n{new}");
    written.iter().zip_eq(RECORDS.lines()).for_each(|(now, golden)| assert_eq!(now, golden));
}

#[test]
fn each_golden_record_is_read_as_it_always_was() {
    for (line, sample) in RECORDS.lines().zip_eq(samples::observations()) {
        assert_eq!(read(line), Some(sample));
    }
}

#[test]
fn every_kind_of_record_has_golden_bytes() {
    let kinds = BTreeSet::from_iter(RECORDS.lines().filter_map(|line| line.split(' ').next()));
    assert_eq!(kinds, Record::VARIANTS.iter().copied().collect());
}

#[test]
fn api_json_is_written_and_read_as_it_always_was() {
    assert_eq!(String::from_utf8(state::to_json(&samples::cluster()).unwrap()).unwrap(), API_JSON);
    assert_eq!(state::from_json(API_JSON).unwrap(), samples::cluster());
}

#[test]
fn a_sysctl_that_the_first_release_found_missing_is_read_as_absent() {
    let answer = |answer| Observation::Answer(Setting { path: "net/bridge".into() }.into(), answer);
    let released = answer(Answer::Unavailable("No such file or directory (os error 2)".into()));
    assert_eq!(read(&line_of(&released)), Some(answer(Answer::Absent)));
}
