//! Traffic from the lab's client.

use std::{
    io::{BufRead, BufReader},
    net::{SocketAddr, UdpSocket},
    process::{ChildStdout, Stdio},
};

use crate::{Lab, Namespace, Process, binary, cgroup::Cgroup};

/// Sockets that a client has open. They close when this is dropped.
pub struct Calls {
    /// How many flows they make.
    pub flows: usize,
    lines: BufReader<ChildStdout>,
    _process: Process,
}

impl Lab {
    /// `options` are `lab-client`'s.
    pub fn call(&self, from: &Namespace, addresses: &[SocketAddr], options: &str) -> Calls {
        Calls::start(&self.cgroup, from, addresses, options)
    }

    /// Makes more events on n1 than the ring holds, if viptrace is stopped meanwhile. They are of
    /// datagrams from a pod to the node's own DNS port.
    pub fn overflow_ring(&self) {
        const DATAGRAMS: u32 = 60_000;
        let server = self.n1.enter(|| UdpSocket::bind("10.244.1.1:53")).expect("a free port");
        let client = self.client.enter(|| UdpSocket::bind("0.0.0.0:0")).expect("a socket");
        client.connect(server.local_addr().expect("an address")).expect("a route");
        server.set_read_timeout(Some(crate::machine::patience())).expect("a timeout");
        for number in 0..DATAGRAMS {
            client.send(&number.to_be_bytes()).expect("a route");
            server.recv(&mut [0; 8]).expect("the datagram");
        }
    }
}

impl Calls {
    pub(crate) fn start(
        cgroup: &Cgroup,
        from: &Namespace,
        addresses: &[SocketAddr],
        options: &str,
    ) -> Self {
        let mut command = from.command(binary("lab-client"));
        command.args(addresses.iter().map(ToString::to_string)).args(options.split_whitespace());
        cgroup.run_in(&mut command);
        let mut process = Process::spawn(command.stdout(Stdio::piped()));
        let count = options.split_whitespace().skip_while(|word| *word != "--count").nth(1);
        Calls {
            flows: addresses.len() * count.map_or(1, |count| count.parse().expect("a count")),
            lines: BufReader::new(process.0.stdout.take().expect("a pipe")),
            _process: process,
        }
    }

    /// Each socket's port, and its first answer or its error.
    pub fn results(&mut self) -> Vec<(u16, String)> {
        let lines = (&mut self.lines)
            .lines()
            .take(self.flows)
            .map(|line| line.expect("the client's output"));
        let parse = |line: String| {
            line.split_once(' ').map(|(port, rest)| (port.parse().expect("a port"), rest.into()))
        };
        lines.map(|line| parse(line).expect("a port and an answer")).collect()
    }

    pub fn all_answered(mut self) -> bool {
        self.results().iter().all(|(_, answer)| !answer.starts_with("error:"))
    }

    /// Waits until every socket has an answer.
    #[track_caller]
    pub fn answered(mut self) -> Self {
        let results = self.results();
        assert!(
            results.len() == self.flows
                && results.iter().all(|(_, answer)| !answer.starts_with("error:")),
            "{results:?}"
        );
        self
    }

    /// Waits until every socket has failed.
    #[track_caller]
    pub fn failed(mut self) -> Self {
        let results = self.results();
        assert!(
            results.len() == self.flows
                && results.iter().all(|(_, answer)| answer.starts_with("error:")),
            "{results:?}"
        );
        self
    }
}
