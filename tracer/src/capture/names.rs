//! The names of the kernel's drop reasons and functions. A module that is loaded brings more.

use std::{
    cell::LazyCell,
    collections::BTreeSet,
    fs::{self, File},
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::kernel::{DropReasons, Kernel, Reasons, UNSPECIFIED};

const RECHECK_MODULES: Duration = Duration::from_secs(2);
/// The size of the longest function. An address further on belongs to code that was loaded since.
const LONGEST_FUNCTION: u64 = 64 << 10;

/// The kernel's functions by address. Empty where it hides its addresses.
#[derive(Default)]
struct Symbols {
    /// Each address, and where its name begins in `names`. As halves, an address needs no padding.
    starts: Vec<([u32; 2], u32)>,
    /// The functions' names, one to a line. One string is a fifth of the size of a string for each.
    names: String,
}

impl Symbols {
    fn read() -> Self {
        let mut symbols = Self::default();
        let Ok(file) = File::open("/proc/kallsyms") else { return symbols };
        let (mut file, mut line) = (BufReader::new(file), String::new());
        while file.read_line(&mut line).is_ok_and(|len| len > 0) {
            if let Some((address, name)) = function_in(&line) {
                let halves = [(address >> 32) as u32, address as u32];
                symbols.starts.push((halves, symbols.names.len() as u32));
                symbols.names.push_str(name);
                symbols.names.push('\n');
            }
            line.clear();
        }
        symbols.starts.sort_unstable();
        symbols.starts.shrink_to_fit();
        symbols.names.shrink_to_fit();
        symbols
    }
}

/// The address and the name in a line of `/proc/kallsyms`, if it is a function's and is not hidden.
fn function_in(line: &str) -> Option<(u64, &str)> {
    const DIGITS: usize = 16;
    let (address, rest) = line.split_at_checked(DIGITS)?;
    let (" t " | " T " | " w " | " W ", name) = rest.split_at_checked(3)? else { return None };
    if name.starts_with("__pfx_") {
        return None;
    }
    // The compiler adds suffixes such as `.isra.0` to the copies that it makes.
    let end = name.bytes().position(|byte| matches!(byte, b'.' | b'\t' | b'\n'))?;
    let address = u64::from_str_radix(address, 16).ok().filter(|address| *address != 0)?;
    Some((address, &name[..end]))
}

/// Whether `/proc/kallsyms` gives this process the functions' addresses, and not zeros.
pub fn kernel_shows_addresses() -> bool {
    let lines =
        File::open("/proc/kallsyms").into_iter().flat_map(|file| BufReader::new(file).lines());
    let function = lines.map_while(Result::ok).find(|line| line.contains(" T "));
    function.is_some_and(|line| !line.trim_start_matches('0').starts_with(' '))
}

pub struct Names {
    reasons: DropReasons,
    pub coverage: Reasons,
    symbols: LazyCell<Symbols, Box<dyn FnOnce() -> Symbols>>,
    btf: PathBuf,
    modules: BTreeSet<String>,
    checked: Instant,
    newer: Option<JoinHandle<(Option<Kernel>, Symbols)>>,
}

fn modules() -> BTreeSet<String> {
    let list = fs::read_to_string("/proc/modules").unwrap_or_default();
    list.lines().filter_map(|line| line.split(' ').next()).map(Into::into).collect()
}

impl Names {
    pub fn new(reasons: DropReasons, btf: &Path) -> Self {
        let modules = modules();
        // Reading them takes long enough to delay the start, or the loop at its first drop.
        let reading = thread::spawn(Symbols::read);
        Self {
            coverage: Reasons::of(&reasons),
            reasons,
            symbols: LazyCell::new(Box::new(|| reading.join().unwrap_or_default())),
            btf: btf.into(),
            modules,
            checked: Instant::now(),
            newer: None,
        }
    }

    /// Reads the names again if a module has been loaded. A monitor often starts before the CNI has
    /// loaded its modules.
    pub fn follow_modules(&mut self) {
        if let Some(Ok((kernel, symbols))) =
            self.newer.take_if(|reading| reading.is_finished()).map(JoinHandle::join)
        {
            self.reasons.extend(kernel.into_iter().flat_map(|kernel| kernel.drop_reasons));
            self.symbols = LazyCell::new(Box::new(|| symbols));
        }
        if self.newer.is_none() && self.checked.elapsed() >= RECHECK_MODULES {
            self.checked = Instant::now();
            let before = std::mem::replace(&mut self.modules, modules());
            if !self.modules.is_subset(&before) {
                let btf = self.btf.clone();
                self.newer =
                    Some(thread::spawn(move || (Kernel::read(&btf).ok(), Symbols::read())));
            }
        }
    }

    /// None if this kernel has no reason for such a drop. A kernel with only a few says
    /// [`UNSPECIFIED`] of drops that a newer one explains, so there it counts as none.
    pub fn reason(&self, value: u32) -> Option<String> {
        let name = self.reasons.get(&value).cloned().unwrap_or_else(|| format!("reason {value}"));
        match self.coverage {
            Reasons::None => None,
            Reasons::Few => Some(name).filter(|name| name != UNSPECIFIED),
            Reasons::Most => Some(name),
        }
    }

    /// Names the functions of a drop's stack, without those that lead to our own program.
    pub fn stack(&self, addresses: &[u64]) -> Vec<String> {
        const TRACING: [&str; 5] =
            ["bpf_prog_", "bpf_trace_run", "__bpf_trace_", "__traceiter_", "bpf_get_stack"];
        let functions = addresses.iter().filter_map(|address| self.function(*address));
        functions.filter(|name| !TRACING.iter().any(|prefix| name.starts_with(prefix))).collect()
    }

    /// `address` is where a call returns to, which may be just past its function's end.
    pub fn function(&self, address: u64) -> Option<String> {
        let Symbols { starts, names } = &*self.symbols;
        let whole = |[high, low]: [u32; 2]| u64::from(high) << 32 | u64::from(low);
        let (start, name) =
            starts[starts.partition_point(|(at, _)| whole(*at) < address).checked_sub(1)?];
        let name = names[name as usize..].lines().next();
        name.filter(|_| address - whole(start) < LONGEST_FUNCTION).map(Into::into)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reason_zero(reasons: &[&str]) -> Option<String> {
        let reasons = (0..).zip(reasons.iter().map(|name| name.to_string())).collect();
        Names::new(reasons, Path::new("")).reason(0)
    }

    #[test]
    fn only_functions_with_addresses_are_symbols() {
        for (line, function) in [
            ("ffffffff81000010 T ip_rcv\n", Some((0xffff_ffff_8100_0010, "ip_rcv"))),
            ("ffffffffc0000020 t poll.isra.0\t[nic]\n", Some((0xffff_ffff_c000_0020, "poll"))),
            ("ffffffff81000000 T __pfx_ip_rcv\n", None),
            ("ffffffff82000000 D init_net\n", None),
            ("0000000000000000 T ip_rcv\n", None),
        ] {
            assert_eq!(function_in(line), function);
        }
    }

    #[test]
    fn a_kernel_with_only_the_first_reasons_gives_none_for_its_other_drops() {
        assert_eq!(reason_zero(&[]), None);
        assert_eq!(reason_zero(&[UNSPECIFIED, "NO_SOCKET", "NETFILTER_DROP"]), None);
        assert_eq!(reason_zero(&["NO_SOCKET", UNSPECIFIED]).as_deref(), Some("NO_SOCKET"));
        assert_eq!(reason_zero(&[UNSPECIFIED, "TC_INGRESS"]).as_deref(), Some(UNSPECIFIED));
    }
}
