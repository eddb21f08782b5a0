//! Any bytes, as a file or as the contents of a block, are read and judged without a panic.
#![no_main]

// The binary offers no library, so its reader is compiled in.
#[path = "../../tracer/src/record/format.rs"]
mod format;
#[path = "../../tracer/src/record/reader.rs"]
mod reader;
#[path = "../../tracer/src/record/stored/mod.rs"]
#[expect(unused_imports, reason = "only `api.json` needs the cluster's type by name")]
mod stored;

use tracer_core::Engine;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Random bytes never pass a block's checksum, so they are also tried inside a sound block.
    let wrapped = [format::header(), format::block(bytes).expect("a small block")].concat();
    for file in [bytes, &wrapped] {
        let mut engine = Engine::default();
        reader::Reader::new(file).into_iter().flatten().for_each(|observation| {
            format::record(&observation).expect("what was read can be written");
            engine.handle(observation);
        });
        let verdict = engine.verdict();
        assert!(verdict.failed <= verdict.flows);
    }
});
