//! What the benchmarks share.

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;

use super::job::Target;
use super::{Nbd, Node, Process, run};
use crate::{MIB, noise};

/// It is prime, and so steps through any smaller number of blocks without a repeat.
pub(super) const STRIDE: u64 = 2_654_435_761;

/// From the environment.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Whether `name` holds one of the words on the command line, if there are any.
pub fn is_wanted(name: &str) -> bool {
    let words: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with("--")).collect();
    words.is_empty() || words.iter().any(|word| name.contains(word))
}

/// Starts a table, whose other columns hold figures.
pub fn titles(titles: &[&str]) {
    println!("\n| {} |\n|---|{}", titles.join(" | "), "--:|".repeat(titles.len() - 1));
}

/// Takes a figure of each of the `subjects` in turn, `ROUNDS` times.
pub fn interleave<S, const N: usize>(
    subjects: [S; N],
    measure: impl FnMut(&S) -> f64,
) -> [Spread; N] {
    let spreads = take_turns(&subjects, measure);
    std::array::from_fn(|index| spreads[index])
}

fn take_turns<S>(subjects: &[S], mut measure: impl FnMut(&S) -> f64) -> Vec<Spread> {
    let mut figures = vec![Vec::new(); subjects.len()];
    for _ in 0..setting("ROUNDS", 5) {
        subjects
            .iter()
            .zip(&mut figures)
            .for_each(|(subject, figures)| figures.push(measure(subject)));
    }
    figures.into_iter().map(Spread::of).collect()
}

/// As [`interleave`], and returns a table's cells. After the figures come ratios of the first: to each
/// subject from `rivals_end` on, and to the best of the other subjects.
pub fn compare<S>(subjects: &[S], rivals_end: usize, measure: impl FnMut(&S) -> f64) -> String {
    let spreads = take_turns(subjects, measure);
    let best = spreads[1..rivals_end].iter().map(|it| it.median).fold(0.0, f64::max);
    let others = spreads[rivals_end..].iter().map(|it| it.median).chain([best]);
    let ratios = others.map(|other| format!("{:.2}", spreads[0].median / other));
    spreads.iter().map(Spread::to_string).chain(ratios).collect::<Vec<_>>().join(" | ")
}

#[derive(Clone, Copy)]
pub struct Spread {
    pub median: f64,
    /// Half the distance from the least to the greatest, in percent of the median.
    percent: f64,
}

impl Spread {
    pub fn of(mut figures: Vec<f64>) -> Self {
        figures.sort_by(f64::total_cmp);
        let median = figures[figures.len() / 2];
        Self { median, percent: (figures[figures.len() - 1] - figures[0]) / median * 50.0 }
    }
}

impl std::fmt::Display for Spread {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:.*} ±{:.0}%", usize::from(self.median < 20.0), self.median, self.percent)
    }
}

/// `target` is an NBD address, or the path of a device or a file.
fn fio_command(target: &str, options: &str, seconds: u64) -> Command {
    let mut fio = Command::new("fio");
    fio.args("--name=job --time_based --output-format=json --randrepeat=0 --thread".split(' '));
    match target.starts_with("nbd") {
        true => fio.args(["--ioengine=nbd", &format!("--uri={target}")]),
        false => fio.args(["--ioengine=libaio", "--direct=1", &format!("--filename={target}")]),
    };
    fio.arg(format!("--runtime={seconds}")).args(options.split(' '));
    fio
}

/// What a job of fio that only reads, or only writes, has reached in `RUNTIME` seconds.
pub struct Fio(Value);

impl Fio {
    pub fn run(target: &str, options: &str) -> Self {
        let report = run(&mut fio_command(target, options, setting("RUNTIME", 2)));
        let report: Value = serde_json::from_str(&report[report.find('{').unwrap()..]).unwrap();
        let job = &report["jobs"][0];
        Self(job[if job["read"]["total_ios"] == 0 { "write" } else { "read" }].clone())
    }

    /// It runs until the result is dropped.
    pub fn start(target: &str, options: &str) -> Process {
        Process::spawn(fio_command(target, options, 3600).stdout(Stdio::null()))
    }

    pub fn iops(&self) -> f64 {
        self.0["iops"].as_f64().unwrap()
    }

    pub fn p99_us(&self) -> f64 {
        self.0["clat_ns"]["percentile"]["99.000000"].as_f64().unwrap() / 1e3
    }
}

/// Writes `mib` MiB that neither compress nor equal those of another `seed`.
pub fn fill(client: &mut Nbd, seed: u64, mib: usize) {
    (0..mib).for_each(|at| client.write((at * MIB) as u64, &noise(seed << 32 | at as u64, MIB)));
}

/// Writes `count` pages, each at a place of its own among the first `pages`.
pub fn scatter(client: &mut Nbd, seed: u64, count: u64, pages: u64, data: impl Fn(u64) -> Vec<u8>) {
    let numbers: Vec<_> = (seed * count..(seed + 1) * count).collect();
    for batch in numbers.chunks(32) {
        batch.iter().for_each(|&it| {
            _ = client.send(Nbd::WRITE, it * STRIDE % pages * 4096, 4096, &data(it)).unwrap()
        });
        batch.iter().for_each(|_| assert_eq!(client.receive().unwrap().1, 0));
    }
}

fn drop_from_memory(path: &Path) {
    if path.is_dir() {
        path.read_dir().into_iter().flatten().flatten().for_each(|it| drop_from_memory(&it.path()));
    } else if let Some(Ok(file)) = path.is_file().then(|| std::fs::File::open(path)) {
        file.sync_data().unwrap();
        rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    }
}

impl Node {
    /// Attaches the disk on this front end, whose name may be in capitals.
    pub fn serve(&self, disk: &str, frontend: &str) -> Target {
        let attached =
            self.run(&format!("disk attach {disk} --frontend {}", frontend.to_lowercase()));
        let field = |name| attached[name].as_str().unwrap().into();
        match attached["frontend"].as_str().unwrap() {
            "nbd" => Target::Fio(field("uri")),
            "vhost-user" => Target::VhostUser(field("path")),
            _ => Target::Fio(field("path")),
        }
    }

    /// Syncs every file in the node's folder, and drops it from the page cache.
    pub fn drop_from_memory(&self) {
        drop_from_memory(self.dir.path());
    }

    /// How many entries its daemon has in this folder of `/proc`, such as `task` or `fd`.
    pub fn count_in_proc(&self, folder: &str) -> usize {
        std::fs::read_dir(format!("/proc/{}/{folder}", self.pid().unwrap())).unwrap().count()
    }

    /// The sum of a `field` of `/v1/activity` over these kinds of request to the store.
    pub fn store_total(&self, kinds: &[&str], field: &str) -> u64 {
        let activity = self.api("GET /v1/activity", &[], Value::Null).body;
        kinds.iter().map(|kind| activity["store"][kind][field].as_u64().unwrap()).sum()
    }
}
