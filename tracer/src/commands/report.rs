//! `viptrace report`

use std::{
    io::{self, BufWriter, IsTerminal},
    path::PathBuf,
    sync::Arc,
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Result, bail, ensure};
use indicatif::{ProgressBar, ProgressStyle};
use tracer_core::{
    Engine, NodeTraffic, Output, Peers,
    model::{
        cluster::Cluster,
        filter::{Moment, View},
        net::{FlowId, Time},
        observation::{Observation, Run},
        report::Verdict,
    },
};

use super::{
    Exit,
    baseline::Baselines,
    flows::{Chosen, FilterOptions},
    options::duration,
};
use crate::{
    output::{
        Format, Printer,
        html::Html,
        one_per_packet::OnePerPacket,
        pcapng::{Causes, Pcapng},
    },
    record::{Damage, Recording, Replayed, replay},
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Export {
    Text,
    /// One object a line
    Json,
    /// For Wireshark, with an interface for each hop
    Pcapng,
    /// One page that needs no network
    Html,
}

const EXAMPLES: &str = "\
Examples:
  # Give the verdict of the live run again
  viptrace report n1.vtr

  # Join two nodes' views in one page
  viptrace report n1.vtr n2.vtr -o html > report.html

  # Read the last part of a flight recording
  viptrace report /var/lib/viptrace/recordings --last 30m

  # List what has ceased to work
  viptrace report after.vtr --baseline before.vtr";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Report {
    /// Recordings, or folders of them; - for stdin
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The form of the result
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Export,
    /// For pcapng, write each packet once, as its client saw it, and not once for each hop
    #[arg(long)]
    one_per_packet: bool,
    /// Only flows that began after this: a time into the run, such as 30s, or a UTC time
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<Moment>,
    /// Only flows that began this long before the recording's end, or later
    #[arg(long, value_name = "D", value_parser = duration, conflicts_with = "since")]
    last: Option<Duration>,
    /// Only flows that began before this
    #[arg(long, value_name = "TIME", value_parser = moment)]
    until: Option<Moment>,
    /// Compare with this earlier recording, and exit with 1 if anything that worked then fails now
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    #[command(flatten)]
    flows: FilterOptions,
}

fn moment(text: &str) -> Result<Moment, &'static str> {
    let absolute = || {
        humantime::parse_rfc3339_weak(text)
            .ok()?
            .duration_since(UNIX_EPOCH)
            .ok()
            .map(Moment::SinceEpoch)
    };
    let moment = humantime::parse_duration(text).ok().map(Moment::IntoRun).or_else(absolute);
    moment.ok_or(
        "expected a time into the run, such as 30s, or a UTC time, such as 2026-01-31T09:30:00Z",
    )
}

/// The recordings, and what a first pass learnt of each where there are several.
struct Replays {
    recordings: Vec<Recording>,
    traffic: Vec<Arc<NodeTraffic>>,
    /// One for each recording.
    views: Vec<View>,
    /// It counts the bytes of every pass, and is drawn only on a terminal.
    progress: ProgressBar,
}

impl Report {
    pub fn run(self) -> Result<Exit> {
        ensure!(
            self.output != Export::Pcapng || !io::stdout().is_terminal(),
            "-o pcapng is binary: redirect it to a file"
        );
        ensure!(
            !self.one_per_packet || self.output == Export::Pcapng,
            "--one-per-packet needs -o pcapng"
        );
        let replays = self.prepare()?;
        let mut printer =
            Printer::new(if self.output == Export::Json { Format::Json } else { Format::Text });
        let (mut html, mut causes, mut verdicts) =
            (Html::default(), Causes::default(), Vec::<Verdict>::new());
        let damage = replays.each(false, |_, replayed| {
            match (replayed, self.output) {
                (Replayed::Output(Output::Start(start)), _) => printer.start(&start),
                (Replayed::Output(Output::Flow(flow)), Export::Html) => html.flow(flow),
                (Replayed::Output(Output::Flow(flow)), Export::Pcapng) => causes.note(&flow),
                (Replayed::Output(Output::Flow(flow)), _) => printer.flow(&flow),
                (Replayed::Output(Output::Verdict(verdict)), _) => verdicts.push(*verdict),
                _ => {}
            }
            Ok(())
        })?;
        if self.output != Export::Pcapng {
            replays.progress.finish_and_clear();
        }
        // The text has these with each verdict, where they are hard to miss.
        for damage in damage.iter().filter(|_| self.output != Export::Text) {
            tracing::warn!("not seen: {damage}");
        }
        match self.output {
            Export::Text | Export::Json => {
                verdicts.iter().for_each(|verdict| printer.verdict(verdict))
            }
            Export::Html => printer.write(&html.page(&verdicts)),
            Export::Pcapng => match replays.write_pcapng(causes, self.one_per_packet) {
                Err(error)
                    if error
                        .downcast_ref()
                        .is_some_and(|e: &io::Error| e.kind() == io::ErrorKind::BrokenPipe) => {}
                result => result?,
            },
        }
        printer.finish()?;
        let exit = |it| Exit::by_baseline(it).unwrap_or_else(|| Exit::by_findings(it));
        Ok(verdicts.iter().map(exit).min().unwrap_or(Exit::NoEvidence))
    }

    fn prepare(&self) -> Result<Replays> {
        let found = Recording::find(&self.files)?;
        let (recordings, starts): (Vec<_>, Vec<_>) = match self.last {
            Some(length) => (Recording::last(found, length)?.into_iter())
                .map(|(recording, start)| (recording, Some(Moment::SinceEpoch(start))))
                .unzip(),
            None => found.into_iter().map(|recording| (recording, self.since)).unzip(),
        };
        let baselines = self.baseline.as_deref().map(Baselines::read).transpose()?;
        // A name need be known to only one of the recordings.
        let mut resolved = Err(anyhow::anyhow!("no recording"));
        for recording in &recordings {
            let cluster = Cluster::new(recording.cluster()?.unwrap_or_default());
            resolved = resolved.or_else(|_| self.choose(&cluster));
        }
        let Chosen { filter, ignore, .. } = resolved?;
        let view = View {
            filter,
            ignore,
            thresholds: self.flows.thresholds(),
            until: self.until,
            ..View::default()
        };
        let view_of = |(recording, since): (&Recording, _)| {
            let baseline =
                baselines.as_ref().map(|all| all.of(&recording.run().node)).transpose()?;
            Ok(View { since, baseline, ..view.clone() })
        };
        let views = recordings.iter().zip(starts).map(view_of).collect::<Result<_>>()?;
        let progress = self.progress(&recordings)?;
        let first_pass = |recording| {
            let mut engine = Engine::first_pass();
            replay(recording, &mut engine, (false, &progress), |_| Ok(()))
                .map(|_| Arc::new(engine.into_traffic()))
        };
        let traffic = recordings
            .iter()
            .filter(|_| recordings.len() > 1)
            .map(first_pass)
            .collect::<Result<_>>()?;
        Ok(Replays { recordings, traffic, views, progress })
    }

    fn choose(&self, cluster: &Cluster) -> Result<Chosen> {
        let chosen = self.flows.choose(cluster, None, &[])?;
        match &chosen.outside {
            Some(outside) => bail!(
                "{} has no address in the recording, and a replay looks no name up: give its address{}",
                outside.described(),
                outside.suggestion
            ),
            None => Ok(chosen),
        }
    }

    fn progress(&self, recordings: &[Recording]) -> Result<ProgressBar> {
        if self.output == Export::Json && io::stdout().is_terminal() {
            return Ok(ProgressBar::hidden());
        }
        let passes = 1 + u64::from(recordings.len() > 1) + u64::from(self.output == Export::Pcapng);
        let bytes: u64 = recordings.iter().map(Recording::size).sum();
        let style = ProgressStyle::with_template("replaying {wide_bar} {percent}%, {eta} left")?;
        Ok(ProgressBar::new(passes * bytes).with_style(style))
    }
}

impl Replays {
    fn each(
        &self,
        with_packets: bool,
        mut emit: impl FnMut(&Run, Replayed<'_>) -> Result<()>,
    ) -> Result<Vec<Damage>> {
        let (mut next_id, mut damage) = (FlowId(1), Vec::new());
        for (at, recording) in self.recordings.iter().enumerate() {
            let peers =
                self.traffic.get(at).map(|own| Peers::of(own, &self.traffic)).unwrap_or_default();
            let mut engine = Engine::replaying(self.views[at].clone(), peers, next_id);
            if self.traffic.iter().any(|node| node.was_too_long_to_join()) {
                engine.handle(Observation::Blind(
                    "other nodes' hops of later flows: their recordings hold too many to join"
                        .into(),
                ));
            }
            let emit = |replayed: Replayed<'_>| emit(recording.run(), replayed);
            damage.extend(replay(recording, &mut engine, (with_packets, &self.progress), emit)?);
            next_id = engine.next_id();
        }
        Ok(damage)
    }

    fn write_pcapng(&self, causes: Causes, one_per_packet: bool) -> Result<()> {
        let mut pcapng = Pcapng::new(BufWriter::new(io::stdout()), causes)?;
        let mut waiting = OnePerPacket::default();
        self.each(true, |run, replayed| {
            let now = match replayed {
                Replayed::Packet(sighting, owner) if one_per_packet => {
                    waiting.add(sighting, owner);
                    sighting.time
                }
                Replayed::Packet(sighting, owner) => return pcapng.packet(run, sighting, &owner),
                Replayed::Output(Output::Verdict(_)) => Time(u64::MAX),
                Replayed::Output(_) => return Ok(()),
            };
            waiting.take_ended(now).try_for_each(|chosen| pcapng.chosen(run, &chosen))
        })?;
        pcapng.finish()
    }
}
