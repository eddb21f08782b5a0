//! A kernel booted with `lockdown=confidentiality`, where BPF programs may not read its memory.

use lab::API;

#[test]
fn nothing_is_called_healthy_and_the_lockdown_is_named() {
    let lab = crate::lab();
    let said = lab.doctors_blind_spots(&lab.n1);
    assert!(said.contains("drops: the drop hook is off") && said.contains("lockdown"), "{said}");
    let run = lab.run(&lab.n1, "check");
    assert!(run.not_seen().contains("lockdown=confidentiality"), "{run}");
    run.expect_end("unknown", 3);

    lab.n1.sh_both("$iptables -I FORWARD -p tcp --dport 6443 -j DROP");
    let run = lab.trace(&lab.n1).finds(lab.call(&lab.client, &API.both(), ""), "unexplained", &[]);
    run.expect_end("unknown", 3);
}

#[test]
fn an_untranslated_vip_is_still_named() {
    let lab = crate::lab();
    lab.edit(API, |api| api.missing_on = vec!["n1"]);
    let run = lab.run(&lab.n1, "check");
    run.expect("vip_not_translated", &[API.0]);
    run.expect_end("broken", 1);
}
