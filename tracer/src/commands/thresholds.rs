//! Reads the value of `--threshold`.

use std::time::Duration;

use strum::VariantNames;
use tracer_core::model::threshold::{Share, Threshold};

use super::{names, options::duration};

pub fn threshold(text: &str) -> Result<Threshold, String> {
    let all = Threshold::VARIANTS;
    let (name, value) = text.split_once('=').unwrap_or((text, ""));
    Ok(match name {
        "slow-time" => Threshold::SlowTime(time(value)?),
        "slow-factor" => Threshold::SlowFactor(count(value)?),
        "give-up-time" => Threshold::GiveUpTime(time(value)?),
        "slow-requests" => Threshold::SlowRequests(count(value)?),
        "reset-requests" => Threshold::ResetRequests(count(value)?),
        "reset-share" => Threshold::ResetShare(share(value)?),
        "loss-packets" => Threshold::LossPackets(count(value)?),
        "loss-flows" => Threshold::LossFlows(flows(value)?),
        "loss-share" => Threshold::LossShare(share(value)?),
        "queue-time" => Threshold::QueueTime(time(value)?),
        "queue-flows" => Threshold::QueueFlows(flows(value)?),
        "warm-up" => Threshold::WarmUp(time(value)?),
        _ => {
            let (suggestion, all) = (names::suggestion(name, all), all.join(", "));
            return Err(format!("no threshold is named {name}{suggestion} (there are {all})"));
        }
    })
}

fn time(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(3600);
    Some(duration(text)?).filter(|time| *time <= LONGEST).ok_or("expected at most 1h".into())
}

fn count(text: &str) -> Result<u32, &'static str> {
    text.parse().ok().filter(|count| *count > 0).ok_or("expected a whole number from 1")
}

/// Only so many flows are told apart.
fn flows(text: &str) -> Result<u32, &'static str> {
    count(text).ok().filter(|count| *count <= 64).ok_or("expected a whole number from 1 to 64")
}

fn share(text: &str) -> Result<Share, &'static str> {
    let percent = text.strip_suffix('%').and_then(|number| number.parse::<f64>().ok());
    let percent = percent.filter(|percent| (0.0..=100.0).contains(percent));
    let share = percent.map(|percent| Share { millionths: (percent * 10_000.0).round() as u32 });
    share.ok_or("expected a percentage, such as 0.5%")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_threshold_can_be_set() {
        for name in Threshold::VARIANTS {
            let set = ["2", "2s", "2%"].map(|value| threshold(&format!("{name}={value}")));
            assert_eq!(set.iter().flatten().count(), 1, "{name}: {set:?}");
        }
        assert_eq!(
            threshold("loss-share=0.25%"),
            Ok(Threshold::LossShare(Share { millionths: 2500 }))
        );
    }

    #[test]
    fn a_bad_one_is_refused_with_its_cause() {
        for (text, cause) in [
            ("slow-tim=1s", "slow-time"),
            ("slow-time", "write it like 500ms"),
            ("slow-time=2h", "at most 1h"),
            ("loss-share=101%", "a percentage"),
            ("loss-share=NaN%", "a percentage"),
            ("loss-flows=65", "1 to 64"),
            ("slow-requests=0", "from 1"),
        ] {
            assert!(threshold(text).is_err_and(|error| error.contains(cause)), "{text}");
        }
    }
}
