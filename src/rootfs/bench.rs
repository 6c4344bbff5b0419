//! `rootfs bench`: the backends side by side.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::{Duration, Instant};

use mica_api::{Error, ErrorKind, Result};
use mica_node::units::format_size;
use serde::Serialize;

use super::backends::{provision, release};
use super::paths::snapshot_name;
use super::report::{Backend, Method, Provisioned, word};
use crate::args::{BenchArgs, Global};
use crate::context::{self, Context};
use crate::output::{Output, titled, warn};

#[derive(Default, Serialize)]
struct Results {
    backends: Vec<Row>,
    /// Why each of the others does not work here.
    skipped: BTreeMap<String, String>,
}

#[derive(Serialize)]
struct Row {
    rootfs_backend: Backend,
    count: usize,
    mean_ms: f64,
    p50_ms: f64,
    p95_ms: f64,
    max_ms: f64,
    /// How often each method was used.
    methods: BTreeMap<Method, u32>,
    /// How much fuller DIR's filesystem has become. For lazy forks, the root's counts too.
    growth_bytes: i64,
    apparent_bytes: u64,
}

struct Bench<'a> {
    global: &'a Global,
    args: &'a BenchArgs,
    folder: &'a Path,
    is_interrupted: Arc<AtomicBool>,
}

pub async fn run(global: &Global, output: &Output, args: BenchArgs) -> Result<()> {
    let is_file = args.source.metadata().is_ok_and(|found| !found.is_dir());
    let snapshot = if is_file { args.snapshot.clone() } else { snapshot_name(&args.source) };
    if !is_file && snapshot.is_none() {
        return Err(ErrorKind::NotFound.error(format!(
            "{} is neither an image file nor a snapshot's name.",
            args.source.display()
        )));
    }
    let folder = tempfile::Builder::new().prefix("mica-bench-").tempdir_in(&args.dir);
    let folder = folder.map_err(|cause| Error::file("write in", &args.dir)(cause.kind().into()))?;
    let bench =
        Bench { global, args: &args, folder: folder.path(), is_interrupted: Arc::default() };
    let is_interrupted = bench.is_interrupted.clone();
    tokio::spawn(
        async move { is_interrupted.store(tokio::signal::ctrl_c().await.is_ok(), Relaxed) },
    );

    let file = is_file.then(|| args.source.clone());
    let snapshot = snapshot.map(|name| PathBuf::from(format!("snapshot:{name}")));
    let (mut results, mut first_error) = (Results::default(), None);
    // The cheap ones come first, since a filesystem may take a while to free what was copied.
    for (backend, source, lack) in [
        (
            Backend::Lazy,
            snapshot.as_ref(),
            "it needs a snapshot of the image. Give one with --snapshot.",
        ),
        (Backend::Reflink, file.as_ref(), "it needs an image file."),
        (Backend::Auto, file.as_ref().or(snapshot.as_ref()), ""),
        (Backend::Copy, file.as_ref(), "it needs an image file."),
    ] {
        let Some(source) = source else {
            results.skipped.insert(word(backend), lack.into());
            continue;
        };
        match bench.measure(backend, source).await {
            Ok(row) => results.backends.push(row),
            Err(error) if bench.is_interrupted.load(Relaxed) => return Err(error),
            Err(error) => {
                _ = results.skipped.insert(word(backend), first_error.insert(error).message.clone())
            }
        }
    }
    first_error.filter(|_| results.backends.is_empty()).map_or(Ok(()), Err)?;
    output.print(&results, describe)
}

impl Bench<'_> {
    async fn measure(&self, backend: Backend, source: &Path) -> Result<Row> {
        let mut folders = vec![self.folder.to_owned()];
        if backend == Backend::Lazy || !source.exists() {
            // The daemon is started now, so that its start is not measured.
            Context::new(self.global.clone())?.daemon().await?;
            folders.push(context::root(self.global)?.path().into());
        }
        let before = used_bytes(&folders).await;
        let (sender, made) = tokio::sync::oneshot::channel();
        let (global, source, dests) = (self.global.clone(), source.to_owned(), self.dests());
        let (parallel, is_interrupted) = (self.args.parallel, self.is_interrupted.clone());
        std::thread::spawn(move || {
            sender
                .send(provision_all(&global, &source, &dests, backend, parallel, &is_interrupted))
                .ok()
        });
        let made = made.await.unwrap_or_default();
        let growth_bytes = used_bytes(&folders).await - before;
        for dest in self.dests().iter().filter(|dest| dest.symlink_metadata().is_ok()) {
            release(self.global, dest).await.map(drop).unwrap_or_else(warn);
        }
        let made: Vec<_> = made.into_iter().collect::<Result<_>>()?;
        if made.len() < self.args.count as usize {
            return Err(ErrorKind::Failed.error("the benchmark was interrupted, and left nothing."));
        }
        Ok(Row::of(backend, made, growth_bytes))
    }

    fn dests(&self) -> Vec<PathBuf> {
        (0..self.args.count).map(|number| self.folder.join(format!("{number}.raw"))).collect()
    }
}

/// Returns each outcome with the milliseconds that it took. A thread stops at its first error.
fn provision_all(
    global: &Global,
    source: &Path,
    dests: &[PathBuf],
    backend: Backend,
    parallel: u32,
    is_interrupted: &AtomicBool,
) -> Vec<Result<(Provisioned, f64)>> {
    let next = AtomicU32::new(0);
    let work = async || {
        let mut outcomes: Vec<Result<_>> = Vec::new();
        while let Some(dest) = dests.get(next.fetch_add(1, Relaxed) as usize)
            && outcomes.last().is_none_or(Result::is_ok)
            && !is_interrupted.load(Relaxed)
        {
            let began = Instant::now();
            let made = provision(global, source, dest, backend, &Default::default()).await;
            outcomes.push(made.map(|made| (made, began.elapsed().as_micros() as f64 / 1e3)));
        }
        outcomes
    };
    let thread = || match tokio::runtime::Builder::new_current_thread().enable_all().build() {
        Ok(runtime) => runtime.block_on(work()),
        Err(cause) => vec![Err(ErrorKind::Failed.error(format!("cannot start: {cause}.")))],
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..parallel).map(|_| scope.spawn(thread)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap_or_default()).collect()
    })
}

/// Adds up the used bytes of the filesystems that `folders` are on, once those have stopped changing.
async fn used_bytes(folders: &[PathBuf]) -> i64 {
    let measure = || {
        let mut seen = BTreeSet::new();
        let opened = folders.iter().filter_map(|folder| File::open(folder).ok());
        let distinct =
            opened.filter(|folder| folder.metadata().is_ok_and(|it| seen.insert(it.dev())));
        let stats = distinct.filter_map(|folder| {
            rustix::fs::syncfs(&folder).and_then(|()| rustix::fs::fstatvfs(&folder)).ok()
        });
        stats.map(|it| ((it.f_blocks - it.f_bfree) * it.f_frsize) as i64).sum()
    };
    let mut last = measure();
    for _ in 0..20 {
        tokio::time::sleep(Duration::from_millis(50)).await;
        if std::mem::replace(&mut last, measure()) == last {
            break;
        }
    }
    last
}

impl Row {
    fn of(rootfs_backend: Backend, mut made: Vec<(Provisioned, f64)>, growth_bytes: i64) -> Self {
        made.sort_by(|a, b| a.1.total_cmp(&b.1));
        let (count, mut methods) = (made.len(), BTreeMap::new());
        made.iter().for_each(|(made, _)| *methods.entry(made.method).or_default() += 1);
        let [p50_ms, p95_ms, max_ms] =
            [50, 95, 100].map(|percent| made[(count * percent).div_ceil(100) - 1].1);
        let mean_ms = (made.iter().map(|it| it.1).sum::<f64>() / count as f64 * 1e3).round() / 1e3;
        let apparent_bytes = made.iter().map(|(made, _)| made.size_bytes).sum();
        Self {
            rootfs_backend,
            count,
            mean_ms,
            p50_ms,
            p95_ms,
            max_ms,
            methods,
            growth_bytes,
            apparent_bytes,
        }
    }
}

fn describe(results: &Results) -> String {
    let row = |row: &Row| {
        let [mean, p50, p95, max] =
            [row.mean_ms, row.p50_ms, row.p95_ms, row.max_ms].map(|ms| format!("{ms:.1} ms"));
        let methods: Vec<_> =
            row.methods.iter().map(|(method, count)| format!("{count} {}", word(method))).collect();
        let growth = format!(
            "{}{}",
            if row.growth_bytes < 0 { "-" } else { "" },
            format_size(row.growth_bytes.unsigned_abs())
        );
        [
            word(row.rootfs_backend),
            mean,
            p50,
            p95,
            max,
            methods.join(", "),
            growth,
            format_size(row.apparent_bytes),
        ]
    };
    let titles = ["BACKEND", "MEAN", "P50", "P95", "MAX", "METHODS", "GROWTH", "APPARENT"];
    let skipped =
        results.skipped.iter().map(|(backend, why)| format!("\n\n{backend} was skipped: {why}"));
    titled(titles, results.backends.iter().map(row).collect(), "") + &skipped.collect::<String>()
}
