//! `--baseline`: reads what worked in an earlier recording.

use std::{collections::BTreeMap, path::Path};

use anyhow::{Context, Result, ensure};
use itertools::Itertools;
use tracer_core::{
    Engine, Output, Peers,
    model::{baseline::Baseline, filter::View, net::FlowId},
};

use crate::record::{Recording, Replayed, replay};

/// The results of each node's latest run.
pub struct Baselines(BTreeMap<String, Baseline>);

impl Baselines {
    /// `path` is a recording, or a folder of them.
    pub fn read(path: &Path) -> Result<Self> {
        let recordings = Recording::find(&[path.into()]).context("cannot use --baseline")?;
        let by_time = recordings.iter().sorted_by_key(|recording| recording.run().wall_clock);
        let latest: BTreeMap<&String, _> = by_time.map(|it| (&it.run().node, it)).collect();
        let results = latest.into_iter().map(|(node, it)| Ok((node.clone(), results_of(it)?)));
        results.collect::<Result<_>>().map(Self).context("cannot use --baseline")
    }

    /// A node's own baseline. The only one serves any node, since a replacement has another name.
    pub fn of(&self, node: &str) -> Result<Baseline> {
        let found = self.0.get(node).or(self.0.values().exactly_one().ok());
        let found = found.with_context(|| {
            format!("--baseline has several nodes, and {node} is not among them")
        })?;
        ensure!(
            !found.results.is_empty(),
            "--baseline has no flow with an outcome: record it with `viptrace check -w FILE`"
        );
        Ok(found.clone())
    }
}

/// What a cut file lacks would pass the gate unseen, so such a file is refused.
fn results_of(recording: &Recording) -> Result<Baseline> {
    let mut engine = Engine::replaying(View::default(), Peers::default(), FlowId(1));
    let mut results = Baseline::default();
    let damage =
        replay(recording, &mut engine, (false, &indicatif::ProgressBar::hidden()), |replayed| {
            if let Replayed::Output(Output::Verdict(verdict)) = replayed {
                results = Baseline::of(&verdict);
            }
            Ok(())
        })?;
    damage.first().map_or(Ok(results), |damage| Err(anyhow::anyhow!("it lacks {damage}")))
}
