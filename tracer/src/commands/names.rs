//! Checks the names that the user typed, and offers the nearest real one.

use anyhow::{Result, ensure};
use itertools::Itertools;
use tracer_core::model::{service::Name, text::nearest};

/// Such as "; did you mean shop/web?". Empty if there is nothing to choose from.
pub fn suggestion<T: AsRef<str>>(typed: &str, known: impl IntoIterator<Item = T>) -> String {
    nearest(typed, known)
        .map(|name| format!("; did you mean {}?", name.as_ref()))
        .unwrap_or_default()
}

/// Suggests the object whose own name is nearest, in a form such as `svc/web -n shop`.
pub fn suggestion_as<'a>(
    kind: &str,
    typed: &Name,
    known: impl Iterator<Item = &'a Name>,
) -> String {
    let is_elsewhere = |name: &Name| name.namespace() != typed.namespace();
    let nearest = known.min_by_key(|name| {
        (strsim::damerau_levenshtein(typed.name(), name.name()), is_elsewhere(name))
    });
    let spelled = nearest.map(|name| match is_elsewhere(name) {
        true => format!("{kind}/{} -n {}", name.name(), name.namespace()),
        false => format!("{kind}/{}", name.name()),
    });
    suggestion("", spelled)
}

/// Whether a word is one of `kubectl`'s for a pod.
pub fn means_pod(word: &str) -> bool {
    matches!(word, "pod" | "pods" | "po")
}

pub fn check_interface(name: &str) -> Result<()> {
    let interfaces = nix::net::if_::if_nameindex()?;
    let names = interfaces
        .iter()
        .map(|interface| interface.name().to_string_lossy().into_owned())
        .collect_vec();
    ensure!(
        names.iter().any(|known| known == name),
        "no interface is named {name}{}",
        suggestion(name, &names)
    );
    Ok(())
}
