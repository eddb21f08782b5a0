//! Recordings that are cut, damaged, or from another version.

use std::{fs, sync::LazyLock};

use proptest::{prelude::*, test_runner::RngSeed};
use tracer_core::{
    Engine, Output,
    model::{
        cause::Cause,
        net::Protocol,
        observation::{Observation, SocketStep},
        packet::Kind,
        report::{Status, Verdict},
    },
};

use super::{
    Recorder, Recording, Replayed,
    format::{self, HEADER_BYTES},
    reader::Reader,
    replay,
};

/// Every later release must open this, unchanged.
const VERSION_1: &[u8] = include_bytes!("../../tests/fixtures/version-1.vtr");

static WHOLE: LazyLock<Vec<Observation>> =
    LazyLock::new(|| Reader::new(VERSION_1).unwrap().collect());

fn verdict_of(bytes: &[u8]) -> anyhow::Result<Verdict> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, bytes)?;
    let mut verdict = None;
    replay(
        &Recording::find(&[file.path().into()])?[0],
        &mut Engine::default(),
        (false, &indicatif::ProgressBar::hidden()),
        |replayed| {
            if let Replayed::Output(Output::Verdict(last)) = replayed {
                verdict = Some(*last);
            }
            Ok(())
        },
    )?;
    Ok(verdict.expect("every replay ends with a verdict"))
}

fn block(records: &[&[u8]]) -> Vec<u8> {
    format::block(
        &records.iter().flat_map(|record| format::with_length(record)).collect::<Vec<u8>>(),
    )
    .unwrap()
}

#[test]
fn the_version_1_fixture_opens_whole() {
    let mut reader = Reader::new(VERSION_1).unwrap();
    assert_eq!((reader.by_ref().count(), reader.skipped, reader.damage), (WHOLE.len(), 0, None));
    let verdict = verdict_of(VERSION_1).unwrap();
    let causes: Vec<Cause> = verdict.findings.iter().map(|finding| finding.cause).collect();
    assert_eq!(
        (verdict.status, causes),
        (Status::Broken, vec![Cause::VipNotTranslated, Cause::FirewallDrop])
    );
    assert!(!verdict.not_seen.concat().contains("record"), "{:?}", verdict.not_seen);
}

#[test]
fn what_is_written_reads_back_the_same() {
    let folder = tempfile::tempdir().unwrap();
    let mut recorder = Recorder::create(&folder.path().join("copy"), false, None).unwrap();
    WHOLE.iter().for_each(|observation| recorder.write(observation));
    recorder.flush();
    assert_eq!(
        Reader::new(fs::File::open(folder.path().join("copy")).unwrap())
            .unwrap()
            .collect::<Vec<_>>(),
        *WHOLE
    );
}

#[test]
fn both_encodings_of_version_1_hold_the_same() {
    let packed = include_bytes!("../../tests/fixtures/version-1-postcard.vtr");
    assert_eq!(Vec::from_iter(Reader::new(&packed[..]).unwrap()), *WHOLE);
}

#[test]
fn a_kind_of_record_from_a_later_release_is_skipped() {
    let unknown =
        rmp_serde::to_vec(&std::collections::BTreeMap::from([("Teleported", 7)])).unwrap();
    let verdict = verdict_of(
        &[&VERSION_1[..HEADER_BYTES], &block(&[&unknown]), &VERSION_1[HEADER_BYTES..]].concat(),
    )
    .unwrap();
    assert_eq!(verdict.findings, verdict_of(VERSION_1).unwrap().findings);
    assert!(verdict.not_seen.concat().contains("1 records"));
}

#[test]
fn replies_that_cannot_be_read_give_no_certain_silence() {
    let is_answer = |observation: &Observation| match observation {
        Observation::Packet(seen) => {
            seen.packet.kind != Kind::Syn && seen.packet.tuple.proto == Protocol::Tcp
        }
        Observation::Socket(event) => event.step == SocketStep::Established,
        _ => false,
    };
    let record = |observation| match is_answer(observation) {
        true => vec![0xc1, 0xff],
        false => format::record(observation).unwrap().split_off(4),
    };
    let records: Vec<Vec<u8>> = WHOLE.iter().map(record).collect();
    let records: Vec<&[u8]> = records.iter().map(Vec::as_slice).collect();
    let verdict = verdict_of(&[&VERSION_1[..HEADER_BYTES], &block(&records)].concat()).unwrap();
    let findings = Vec::from_iter(verdict.findings.iter().map(|f| (f.cause, f.certain)));
    assert_eq!(
        findings,
        [(Cause::VipNotTranslated, true), (Cause::FirewallDrop, true), (Cause::NoReply, false)]
    );
}

#[test]
fn other_files_newer_versions_and_oversized_blocks_are_refused() {
    let header = &VERSION_1[..HEADER_BYTES];
    let bomb = zstd::bulk::compress(&vec![0; 257 << 20], 1).unwrap();
    for (bytes, phrase) in [
        (b"{\"kind\": \"List\"}".to_vec(), "not a viptrace recording"),
        (Vec::new(), "empty"),
        ([&header[..12], &[2, 0, 0, 0]].concat(), "newer version"),
        ([header, &[0xff; 4]].concat(), "over the limit"),
        ([header, &(bomb.len() as u32).to_le_bytes(), &bomb].concat(), "over the limit"),
    ] {
        let error = format!("{:#}", verdict_of(&bytes).unwrap_err());
        assert!(error.contains(phrase), "{error}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::with_cases(200) })]

    #[test]
    fn a_cut_at_any_byte_keeps_every_whole_block_and_is_told(cut in prop_oneof![1..40_usize, 1..VERSION_1.len()]) {
        let read: Vec<Observation> = Reader::new(&VERSION_1[..cut]).unwrap().collect();
        prop_assert!(WHOLE.starts_with(&read));
        let mut end = HEADER_BYTES;
        while let Some(len) = VERSION_1[end..].first_chunk().map(|len| 4 + u32::from_le_bytes(*len) as usize).filter(|len| end + len <= cut) {
            end += len;
        }
        prop_assert_eq!(read.len(), Reader::new(&VERSION_1[..end]).unwrap().count());
        prop_assert!(verdict_of(&VERSION_1[..cut]).unwrap().not_seen.concat().contains("it was cut"));
    }

    #[test]
    fn a_damaged_byte_never_gives_a_wrong_record(at in HEADER_BYTES..VERSION_1.len(), flip in 1..=u8::MAX) {
        let mut bytes = VERSION_1.to_vec();
        bytes[at] ^= flip;
        let mut reader = Reader::new(&bytes[..]).unwrap();
        let read: Vec<Observation> = reader.by_ref().collect();
        prop_assert!(WHOLE.starts_with(&read) && (reader.damage.is_some() || read == *WHOLE));
    }

    #[test]
    fn records_in_any_order_still_give_a_verdict(swaps: Vec<(prop::sample::Index, prop::sample::Index)>) {
        let mut records: Vec<Vec<u8>> = WHOLE.iter().map(|observation| format::record(observation).unwrap().split_off(4)).collect();
        for (a, b) in swaps {
            records.swap(1 + a.index(WHOLE.len() - 1), 1 + b.index(WHOLE.len() - 1));
        }
        let records: Vec<&[u8]> = records.iter().map(Vec::as_slice).collect();
        let verdict = verdict_of(&[&VERSION_1[..HEADER_BYTES], &block(&records)].concat()).unwrap();
        prop_assert!(verdict.failed <= verdict.flows);
    }
}
