//! Checking a name against the bucket itself, bypassing every cache.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use futures::{StreamExt, TryStreamExt, stream};
use mica_format::frame::FrameRef;
use mica_format::node::{Node, ObjectUse, Root};
use mica_format::record::{Point, RecordId};
use mica_format::{Hash, ObjectId, PAGE_BYTES, pack};
use parking_lot::Mutex;

use crate::bucket::Metadata;
use crate::host::Work;
use crate::map::{self, Frames};
use crate::ownership::check_origin;
use crate::{Error, Head, Origin, Result, Store, Subject};

const OBJECTS_IN_FLIGHT: usize = 8;
const SCAN_EXTENTS: usize = 1 << 14;
const REMEMBERED_NODES: usize = 1024;
const MAX_PROBLEMS_PER_POINT: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    pub subject: Subject,
    pub point: Option<Point>,
    /// The bytes of the disk that cannot be read, if any and if they are known.
    pub range: Option<Range<u64>>,
    pub cause: String,
}

pub struct Verifier {
    store: Store,
    read_data: bool,
    /// The size of each object that was checked, or what is wrong with it.
    objects: HashMap<ObjectId, Result<u64, Damage>>,
    /// The table nodes under which no damage was found.
    intact_tables: HashSet<FrameRef>,
    pub checked_bytes: u64,
}

/// Why something cannot be read.
#[derive(Clone, PartialEq, Eq)]
struct Damage {
    /// The key of the object that the message names.
    key: Option<String>,
    /// The object is missing or archived, so none of its frames can be downloaded.
    is_total: bool,
    message: String,
}

impl From<Error> for Damage {
    fn from(error: Error) -> Self {
        let (message, is_total) = (error.to_string(), matches!(error, Error::Missing(_)));
        let key = match error {
            Error::Missing(key) | Error::Format { key, .. } => Some(key),
            _ => None,
        };
        Self { key, is_total, message }
    }
}

/// Separates damage, which is reported, from a store that does not answer, which ends the check.
fn damage<T>(outcome: Result<T>) -> Result<Result<T, Damage>> {
    match outcome {
        Err(error) if error.is_transient() => Err(error),
        outcome => Ok(outcome.map_err(Damage::from)),
    }
}

/// What was found in one root.
#[derive(Default)]
struct Findings(Vec<(Option<Range<u64>>, Damage)>);

impl Findings {
    fn add(&mut self, pages: Option<Range<u64>>, cause: &Damage) {
        let has_room = self.0.len() < MAX_PROBLEMS_PER_POINT;
        match (self.0.last_mut(), &pages) {
            (Some((Some(last), last_cause)), Some(pages))
                if last.end == pages.start && last_cause == cause =>
            {
                last.end = pages.end
            }
            _ if has_room => self.0.push((pages, cause.clone())),
            _ => {}
        }
    }
}

impl Verifier {
    /// With `read_data` it downloads every object and checks every frame.
    pub fn new(store: &Store, read_data: bool) -> Self {
        Self {
            store: store.patient(),
            read_data,
            objects: HashMap::new(),
            intact_tables: HashSet::new(),
            checked_bytes: 0,
        }
    }

    pub fn checked_objects(&self) -> u64 {
        self.objects.len() as u64
    }

    /// Checks the map of the newest commit, and the objects of every restore point.
    pub async fn check(&mut self, subject: &Subject) -> Result<Vec<Problem>> {
        let (history, damaged) = self.store.points(subject).await?;
        if history.is_empty() && damaged.is_empty() {
            return Err(Error::NotFound(subject.clone()));
        }
        let of_record = |(id, error): (RecordId, Error)| Problem {
            subject: subject.clone(),
            point: Some(id.point()),
            range: None,
            cause: error.to_string(),
        };
        let mut problems: Vec<_> = damaged.into_iter().map(of_record).collect();
        for (index, Head { id, contents, .. }) in history.iter().enumerate() {
            let findings = self.check_root(&contents.root, index == 0).await?;
            if findings.0.is_empty() {
                continue;
            }
            match check_origin(&self.store, &Origin { subject: subject.clone(), id: *id }).await {
                // The commit expired during the check. Objects that were missing may be uploaded
                // again later.
                Err(Error::Collected(_)) => self.objects.retain(|_, verdict| verdict.is_ok()),
                checked => problems.extend(checked.map(|()| findings.0)?.into_iter().map(
                    |(pages, cause)| Problem {
                        subject: subject.clone(),
                        point: Some(id.point()),
                        range: pages.map(|pages| {
                            pages.start * PAGE_BYTES
                                ..(pages.end * PAGE_BYTES).min(contents.root.size_bytes)
                        }),
                        cause: cause.message,
                    },
                )),
            }
        }
        Ok(problems)
    }

    async fn check_root(&mut self, root: &Root, with_map: bool) -> Result<Findings> {
        let mut findings = Findings::default();
        let (rows, table_nodes) = match damage(self.read_table(root, with_map).await)? {
            Ok(table) => table,
            Err(cause) => {
                findings.add(None, &cause);
                Default::default()
            }
        };
        let objects: Vec<_> =
            rows.keys().copied().chain(table_nodes.iter().map(|node| node.object)).collect();
        self.check_objects(&objects).await?;
        let damaged: BTreeMap<_, _> =
            objects.iter().filter_map(|id| Some((*id, self.objects[id].clone().err()?))).collect();
        if with_map {
            let table = findings.0.is_empty().then_some(&rows);
            self.check_map(root, table, &mut findings).await?;
        }
        for (id, cause) in &damaged {
            if !findings.0.iter().any(|(_, found)| found.key == Some(id.key())) {
                findings.add(None, cause);
            }
        }
        if findings.0.is_empty() {
            self.intact_tables.extend(table_nodes);
        }
        Ok(findings)
    }

    /// Reads the table's rows and nodes. Unless `whole`, it skips the subtrees already found
    /// intact.
    async fn read_table(
        &self,
        root: &Root,
        whole: bool,
    ) -> Result<(BTreeMap<ObjectId, ObjectUse>, Vec<FrameRef>)> {
        let (mut rows, mut nodes, mut unread) =
            (BTreeMap::new(), Vec::new(), Vec::from_iter(root.table));
        while let Some(frame) = unread.pop() {
            if !whole && self.intact_tables.contains(&frame) {
                continue;
            }
            match &*self.store.node(&frame).await? {
                Node::Branch(children) => unread.extend(children.iter().map(|child| child.node)),
                Node::Objects(uses) => rows.extend(uses.iter().map(|row| (row.object, *row))),
                Node::Extents(_) => return Err(map::misplaced(&frame)),
            }
            nodes.push(frame);
        }
        Ok((rows, nodes))
    }

    async fn check_objects(&mut self, objects: &[ObjectId]) -> Result<()> {
        let mut seen = HashSet::new();
        let new =
            objects.iter().copied().filter(|id| !self.objects.contains_key(id) && seen.insert(*id));
        let checks: Vec<_> = new.map(|id| check_object(&self.store, id, self.read_data)).collect();
        let in_flight = if self.read_data { OBJECTS_IN_FLIGHT } else { 4 * OBJECTS_IN_FLIGHT };
        let verdicts: Vec<_> = stream::iter(checks).buffered(in_flight).try_collect().await?;
        for (id, verdict) in verdicts {
            let verdict = verdict.and_then(|metadata| {
                if !metadata.is_archived {
                    return Ok(metadata.bytes);
                }
let message = format!(
                    "object {} is in an archive storage class. Copy it back to a class that can be read at once, and remove the lifecycle rule.",
id.key());
Err(Damage { key: Some(id.key()), is_total: true, message })
            });
            self.checked_bytes += verdict.as_ref().unwrap_or(&0);
            self.objects.insert(id, verdict);
        }
        Ok(())
    }

    /// Walks what a guest would see, and finds the ranges that it could not read.
    async fn check_map(
        &self,
        root: &Root,
        table: Option<&BTreeMap<ObjectId, ObjectUse>>,
        findings: &mut Findings,
    ) -> Result<()> {
        let nodes =
            Uncached { store: self.store.clone(), nodes: Mutex::default(), used: Mutex::default() };
        let (mut from, end) = (0, root.size_bytes.div_ceil(PAGE_BYTES));
        let mut last_frame = None;
        while from < end {
            let (extents, stopped) =
                map::extents_until_error(&nodes, &root.layers, from..end, SCAN_EXTENTS).await;
            from = extents
                .last()
                .filter(|_| extents.len() == SCAN_EXTENTS)
                .map_or(end, |last| last.end());
            for (extent, data) in extents.iter().filter_map(|extent| Some((extent, extent.data?))) {
                nodes.used.lock().insert(data.frame.object);
                if last_frame.as_ref().is_none_or(|(frame, _)| *frame != data.frame) {
                    last_frame = Some((data.frame, self.check_frame(&data.frame).await?));
                }
                let lost = (data.lost_sectors != 0).then(|| Damage {
                    key: None,
                    is_total: false,
                    message: "sectors there were unreadable when they were saved".into(),
                });
                if let Some(cause) =
                    last_frame.as_ref().and_then(|(_, cause)| cause.as_ref()).or(lost.as_ref())
                {
                    findings.add(Some(extent.start..extent.end()), cause);
                }
            }
            if let Some((pages, error)) = stopped {
                from = pages.end;
                if error.is_transient() {
                    return Err(error);
                }
                findings.add(Some(pages), &error.into());
            }
        }
        let mut uncounted: Vec<_> = nodes
            .used
            .into_inner()
            .into_iter()
            .filter(|id| table.is_some_and(|rows| !rows.contains_key(id)))
            .collect();
        uncounted.sort();
        for key in uncounted.iter().map(ObjectId::key) {
            let message =
                format!("{key} is in use, but the root's table lacks it, so GC would delete it.");
            findings.add(None, &Damage { key: Some(key), is_total: false, message });
        }
        Ok(())
    }

    /// Returns what is wrong with the frame. It is downloaded only if its object is damaged.
    async fn check_frame(&self, frame: &FrameRef) -> Result<Option<Damage>> {
        match self.objects.get(&frame.object) {
            Some(Ok(size)) if frame.range().end <= *size => Ok(None),
            Some(Err(cause)) if cause.is_total => Ok(Some(cause.clone())),
            _ => Ok(damage(self.store.frame(frame).await)?.err()),
        }
    }
}

async fn check_object(
    store: &Store,
    id: ObjectId,
    read_data: bool,
) -> Result<(ObjectId, Result<Metadata, Damage>)> {
    let key = id.key();
    let check = async {
        let metadata =
            store.client.metadata(&key).await?.ok_or_else(|| Error::Missing(key.clone()))?;
        if !read_data || metadata.is_archived {
            return Ok(metadata);
        }
        let (bytes, codec) =
            (store.get(&key, Some(0..metadata.bytes.max(1))).await?, store.codec().clone());
        let check_bytes = move || match id {
            ObjectId::Chunk(hash) if codec.hash(&bytes) == hash => Ok(()),
            ObjectId::Chunk(_) => Err(mica_format::Error::Damaged("it does not match its hash")),
            ObjectId::Pack { .. } => {
                pack::directory(&codec, id, &bytes)?.iter().try_for_each(|frame| {
                    codec
                        .decode(frame, bytes.get(frame.offset as usize..).unwrap_or_default())
                        .map(drop)
                })
            }
        };
        store
            .host()
            .run(Work::Background, check_bytes)
            .await
            .map(|()| metadata)
            .map_err(Error::format(&key))
    };
    let verdict = check.await;
    if matches!(verdict, Err(Error::Format { .. })) {
        store.report_damaged(id).await;
    }
    Ok((id, damage(verdict)?))
}

/// Reads nodes from the bucket, and records the objects that they are in.
struct Uncached {
    store: Store,
    nodes: Mutex<HashMap<FrameRef, Arc<Node>>>,
    used: Mutex<HashSet<ObjectId>>,
}

#[async_trait]
impl Frames for Uncached {
    fn cached_node(&self, frame: &FrameRef) -> Option<Arc<Node>> {
        self.nodes.lock().get(frame).cloned()
    }

    async fn load_nodes(&self, wanted: &[FrameRef], _: &[FrameRef]) -> Result<Vec<Arc<Node>>> {
        let loaded =
            futures::future::try_join_all(wanted.iter().map(|frame| self.store.node(frame)))
                .await?;
        self.used.lock().extend(wanted.iter().map(|frame| frame.object));
        let mut nodes = self.nodes.lock();
        if nodes.len() >= REMEMBERED_NODES {
            nodes.clear();
        }
        nodes.extend(wanted.iter().copied().zip(loaded.clone()));
        Ok(loaded)
    }

    fn keep(&self, _: &Hash, _: &[u8]) {}
}
