//! Attaching a disk: with a claim, or with a pin for one that is read-only or ephemeral.

use std::path::PathBuf;
use std::sync::Arc;

use mica_format::Name;
use mica_format::node::Root;
use mica_store::{Claimed, Head, Origin, Pin, Purpose, Subject, When};

use crate::catalog::despite_collection;
use crate::disk::ledger::{self, Ledger, State};
use crate::engine::Shared;
use crate::pins::Share;
use crate::settings::Edit;
use crate::{Disk, Engine, Result, Source};

/// A share in a pin, and what a disk notes of it.
type Pinned = (Arc<Share>, (Origin, Pin));

#[derive(Clone, Debug, Default)]
pub struct AttachOptions {
    pub read_only: bool,
    /// Replaces whoever holds the disk.
    pub force: bool,
    /// Refuses a disk that was written after this.
    pub expect: Option<When>,
    /// Kept with the disk for the caller. See [`Disk::attachment`].
    pub attachment: String,
    /// How many downloads bring the boot profile of a fork. It may be 0.
    pub prefetch: usize,
}

impl Engine {
    /// Costs the same few requests whatever the size of the disk.
    pub async fn attach(&self, name: &Name, options: AttachOptions) -> Result<Arc<Disk>> {
        self.check_detached(name)?;
        if let Some(disk) = self.attach_device(name, &options).await? {
            return Ok(disk);
        }
        let (store, subject) = (self.store(), Subject::disk(name));
        let expected = match options.expect {
            Some(when) => Some(store.unchanged_since(&subject, when).await?),
            None => None,
        };
        if options.read_only {
            let (pinned, head) =
                despite_collection(|| self.pin_newest(&subject, expected.as_ref())).await?;
            return self
                .begin_unclaimed(
                    name,
                    State::new(None, None, head, options.attachment),
                    Some(pinned),
                    options.prefetch,
                )
                .await;
        }
        let purpose = if options.force { Purpose::Force } else { Purpose::Open };
        let operation = self.node.journal.begin_on(&subject).await;
        let Claimed { claim, head } =
            operation.store.claim_at(&subject, self.holder(), purpose, expected.as_ref()).await?;
        let head = head.ok_or(mica_store::Error::NotFound(subject))?;
        let state = State::new(Some(claim), None, head, options.attachment);
        self.begin(name, state, options.prefetch).await.inspect(|_| operation.hand_over())
    }

    /// Creates a disk that exists on this node only, until it is detached or persisted. Of the
    /// store it needs only a pin, which all forks of one commit share. It ignores all `options`
    /// that concern a claim.
    pub async fn attach_ephemeral(
        &self,
        name: &Name,
        source: &Source,
        traits: &Edit,
        options: AttachOptions,
    ) -> Result<Arc<Disk>> {
        self.check_detached(name)?;
        let (subject, contents) = (Subject::disk(name), self.described(traits)?);
        if self.is_on_device(name) {
            return Err(mica_store::Error::Exists(subject).into());
        }
        let fork = || async {
            let (contents, origin) =
                self.derive(&subject, contents.clone(), source, options.prefetch).await?;
            let Some(origin) = origin else { return Ok((contents, None)) };
            let pinned = self.pin(origin, &contents.root).await?;
            Ok((contents, Some(pinned)))
        };
        let (contents, pinned) = despite_collection(fork).await?;
        let state = State { ephemeral: true, ..State::local(contents, options.attachment) };
        self.begin_unclaimed(name, state, pinned, options.prefetch).await
    }

    async fn begin_unclaimed(
        &self,
        name: &Name,
        state: State,
        pinned: Option<Pinned>,
        prefetch: usize,
    ) -> Result<Arc<Disk>> {
        let (share, pin) = pinned.unzip();
        let begun = self.begin(name, State { pin, ..state }, prefetch).await;
        // The disk has taken a share of its own.
        if let Some(share) = share {
            share.give_up().await;
        }
        begun
    }

    pub(crate) async fn begin(
        &self,
        name: &Name,
        state: State,
        prefetch: usize,
    ) -> Result<Arc<Disk>> {
        let (store, claim) = (self.store(), state.claim.clone());
        match self.on_ssd(name, move |node, name, dir| begin(node, name, dir, state)).await {
            Ok(disk) => {
                disk.confirmed();
                disk.begin_boot(prefetch);
                self.adopt(disk.clone());
                Ok(disk)
            }
            Err(error) => {
                // While a folder remains, a restart could resume the claim.
                let erased =
                    self.on_ssd(name, |node, _, dir| ledger::erase(&*node.files, &dir)).await;
                if let Some(claim) = claim.filter(|_| erased.is_ok()) {
                    claim.withdraw(store).await?;
                }
                Err(error)
            }
        }
    }

    async fn pin_newest(
        &self,
        subject: &Subject,
        expected: Option<&Head>,
    ) -> Result<(Pinned, Head)> {
        let head = self.store().summary(subject).await?.head;
        if expected.is_some_and(|expected| expected.id != head.id) {
            return Err(
                mica_store::Error::Moved { subject: subject.clone(), to: head.id.point() }.into()
            );
        }
        let origin = Origin { subject: subject.clone(), id: head.id };
        Ok((self.pin(origin, &head.contents.root).await?, head))
    }

    async fn pin(&self, origin: Origin, root: &Root) -> Result<Pinned> {
        let share = Arc::new(self.node.pins.share(&origin, root, None));
        match share.secure().await {
            Ok((pin, _)) => Ok((share, (origin, pin))),
            Err(error) => {
                share.give_up().await;
                Err(error.into())
            }
        }
    }
}

fn begin(
    node: &Arc<Shared>,
    name: &Name,
    dir: PathBuf,
    state: State,
) -> std::io::Result<Arc<Disk>> {
    node.files.create_dir(&dir)?;
    let ledger = Ledger::open(&*node.files, &dir)?;
    Disk::open(node, name, dir, ledger, state)
}
