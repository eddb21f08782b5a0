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

use super::kernel::{DropReasons, Kernel};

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
        for line in BufReader::new(file).lines().map_while(Result::ok) {
            let mut words = line.split_ascii_whitespace();
            let address = words.next().and_then(|word| u64::from_str_radix(word, 16).ok());
            if let (Some(address @ 1..), Some("t" | "T" | "w" | "W"), Some(name)) =
                (address, words.next(), words.next())
                && !name.starts_with("__pfx_")
            {
                symbols
                    .starts
                    .push(([(address >> 32) as u32, address as u32], symbols.names.len() as u32));
                // The compiler adds suffixes such as `.isra.0` to the copies that it makes.
                symbols.names.extend(name.split('.').take(1).chain(["\n"]));
            }
        }
        symbols.starts.sort_unstable();
        symbols.starts.shrink_to_fit();
        symbols.names.shrink_to_fit();
        symbols
    }
}

pub struct Names {
    reasons: DropReasons,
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

    fn has_reasons(&self) -> bool {
        !self.reasons.is_empty()
    }

    pub fn reason(&self, value: u32) -> Option<String> {
        self.has_reasons()
            .then(|| self.reasons.get(&value).cloned().unwrap_or_else(|| format!("reason {value}")))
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
