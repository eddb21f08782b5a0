//! `cargo xtask bench`: what viptrace costs. It prints figures, and asserts none of them.

mod api;
mod audit;
mod breakage;
mod commands;
mod contender;
mod flood;
mod idle;
mod load;
mod memory;
mod overhead;
mod processors;
mod programs;
mod sample;
mod scale;
mod soak;
mod stage;

use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Part {
    /// The tc program alone, under BPF_PROG_TEST_RUN
    Programs,
    /// Throughput and rates, beside other tracers
    Overhead,
    /// Floods of drops
    Flood,
    /// A Service that breaks on a busy node
    Breakage,
    /// Start-up and idling on a large node
    Idle,
    /// `check` and `report`
    Commands,
    /// The audit of 10,000 Services; only when named
    Audit,
    /// The load on a real API server with 5,000 Nodes; only when named
    Api,
    /// Memory under lookups, a scan and a million flows; only when named
    Memory,
    /// Each doubling of pods and Services; only when named
    Scale,
    /// New connections on one processor, and on each doubling; only when named
    Processors,
    /// 50,000 routes that change; only when named
    Routes,
    /// Recordings of 100 MB and 1 GB; only when named
    Recordings,
    /// Twenty minutes of churn; only when named
    Soak,
}

const USUAL: [Part; 6] =
    [Part::Programs, Part::Overhead, Part::Flood, Part::Breakage, Part::Idle, Part::Commands];

#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    parts: Vec<Part>,
    /// How often each contender has its turn
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
    /// Measure on the bridged node, in place of the routed one
    #[arg(long)]
    bridged: bool,
    #[command(flatten)]
    overhead: overhead::Options,
    #[command(flatten)]
    api: api::Options,
    #[command(flatten)]
    memory: memory::Options,
}

fn main() {
    let options = Options::parse();
    let cpus = <procfs::CpuInfo as procfs::Current>::current().expect("/proc is mounted");
    let (major, minor) = lab::machine::kernel();
    let model = cpus.model_name(0).unwrap_or("an unknown CPU");
    println!("Linux {major}.{minor}, {} cores of {model}", cpus.num_cores());
    for part in if options.parts.is_empty() { &USUAL } else { &options.parts[..] } {
        println!("\n## {part:?}\n");
        let stage = stage::Stage::new(options.bridged);
        match part {
            Part::Programs => programs::run(&stage, options.rounds),
            Part::Overhead => overhead::run(&stage, options.rounds, &options.overhead),
            Part::Flood => flood::run(&stage),
            Part::Breakage => breakage::run(&stage),
            Part::Idle => idle::run(&stage),
            Part::Commands => commands::run(&stage),
            Part::Audit => audit::run(stage),
            Part::Api => api::run(&options.api),
            Part::Memory => memory::run(&stage, &options.memory),
            Part::Processors => processors::run(&stage, options.rounds),
            Part::Routes => scale::routes(&stage),
            Part::Scale => scale::run(&stage),
            Part::Recordings => commands::long_recordings(&stage),
            Part::Soak => soak::run(&stage),
        }
    }
}

/// Prints the head of a Markdown table.
fn heading(columns: &[&str]) {
    println!("| {} |\n|{}", columns.join(" | "), "---|".repeat(columns.len()));
}
