//! NBD's fixed newstyle negotiation.

use std::io::{Error, Result};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::wire::{ADVERTISED_PAYLOAD_BYTES, ALLOCATION_CONTEXT, Terms};

const OPTION_MAGIC: &[u8; 8] = b"IHAVEOPT";
const OPTION_REPLY_MAGIC: u64 = 0x0003_e889_0455_65a9;
const FIXED_NEWSTYLE: u16 = 1;
const NO_ZEROES: u16 = 2;
const EXPORT_NAME_PADDING: usize = 124;
const PREFERRED_BLOCK_BYTES: u32 = 4096;
const MAX_OPTION_BYTES: u32 = 64 << 10;

const EXPORT_NAME: u32 = 1;
const ABORT: u32 = 2;
const LIST: u32 = 3;
const INFO: u32 = 6;
const GO: u32 = 7;
const STRUCTURED_REPLY: u32 = 8;
const LIST_META_CONTEXT: u32 = 9;
const SET_META_CONTEXT: u32 = 10;

const ACK: u32 = 1;
const SERVER: u32 = 2;
const INFO_REPLY: u32 = 3;
const META_CONTEXT: u32 = 4;
const UNSUPPORTED: u32 = 1 << 31 | 1;
const INVALID: u32 = 1 << 31 | 3;
const UNKNOWN_EXPORT: u32 = 1 << 31 | 6;

const INFO_EXPORT: u16 = 0;
const INFO_NAME: u16 = 1;
const INFO_BLOCK_SIZE: u16 = 3;
const ALLOCATION: &[u8] = b"base:allocation";

/// The replies to one option before its ACK, or the error that answers it.
type Replies = std::result::Result<Vec<(u32, Vec<u8>)>, u32>;

/// What the handshake tells a client about the disk.
#[derive(Clone, Copy)]
pub struct ExportInfo<'a> {
    pub name: &'a str,
    pub size_bytes: u64,
    pub read_only: bool,
}

#[deprecated = "use `ExportInfo`"]
pub type Offer<'a> = ExportInfo<'a>;

struct Negotiation<'a> {
    export: ExportInfo<'a>,
    sector_bytes: u32,
    terms: Terms,
}

/// Returns `None` if the client left without choosing the disk. The empty name also chooses it.
pub async fn negotiate(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    export: ExportInfo<'_>,
) -> Result<Option<Terms>> {
    negotiate_with_sectors(stream, export, 512).await
}

/// As [`negotiate`], for a disk whose sectors have `sector_bytes`.
pub(crate) async fn negotiate_with_sectors(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    export: ExportInfo<'_>,
    sector_bytes: u32,
) -> Result<Option<Terms>> {
    let server_flags = FIXED_NEWSTYLE | NO_ZEROES;
    stream
        .write_all(&[b"NBDMAGIC", &OPTION_MAGIC[..], &server_flags.to_be_bytes()].concat())
        .await?;
    let client_flags = stream.read_u32().await?;
    if client_flags & !u32::from(server_flags) != 0 {
        return Err(Error::other("the client has flags that were not offered"));
    }
    let mut negotiation = Negotiation { export, sector_bytes, terms: Terms::default() };
    loop {
        let (option, data) = read_option(stream).await?;
        if option == EXPORT_NAME {
            if !negotiation.is_ours(&data) {
                return Ok(None);
            }
            let padding =
                if client_flags & u32::from(NO_ZEROES) == 0 { EXPORT_NAME_PADDING } else { 0 };
            stream.write_all(&[negotiation.size_and_flags(), vec![0; padding]].concat()).await?;
            return Ok(Some(negotiation.terms));
        }
        let replies = negotiation.answer(option, &data);
        let accepted = replies.is_ok();
        let last = (replies.as_ref().map_or_else(|error| *error, |_| ACK), Vec::new());
        let encode = |(kind, data): (u32, Vec<u8>)| {
            [
                &OPTION_REPLY_MAGIC.to_be_bytes()[..],
                &option.to_be_bytes(),
                &kind.to_be_bytes(),
                &length_prefixed(&data),
            ]
            .concat()
        };
        let bytes: Vec<u8> =
            replies.unwrap_or_default().into_iter().chain([last]).flat_map(encode).collect();
        stream.write_all(&bytes).await?;
        match option {
            GO if accepted => return Ok(Some(negotiation.terms)),
            ABORT => return Ok(None),
            _ => {}
        }
    }
}

async fn read_option(stream: &mut (impl AsyncRead + Unpin)) -> Result<(u32, Vec<u8>)> {
    if stream.read_u64().await?.to_be_bytes() != *OPTION_MAGIC {
        return Err(Error::other("the client does not speak NBD"));
    }
    let (option, len) = (stream.read_u32().await?, stream.read_u32().await?);
    if len > MAX_OPTION_BYTES {
        return Err(Error::other("an option is too long"));
    }
    let mut data = vec![0; len as usize];
    stream.read_exact(&mut data).await?;
    Ok((option, data))
}

impl Negotiation<'_> {
    fn answer(&mut self, option: u32, data: &[u8]) -> Replies {
        match option {
            ABORT => Ok(Vec::new()),
            LIST | STRUCTURED_REPLY if !data.is_empty() => Err(INVALID),
            LIST => Ok(vec![(SERVER, length_prefixed(self.export.name.as_bytes()))]),
            STRUCTURED_REPLY => {
                self.terms.structured_replies = true;
                Ok(Vec::new())
            }
            INFO | GO => self.describe(data),
            LIST_META_CONTEXT => self.contexts(data, false),
            SET_META_CONTEXT => {
                let replies = self.contexts(data, true);
                self.terms.block_status = replies.as_ref().is_ok_and(|replies| !replies.is_empty());
                replies
            }
            _ => Err(UNSUPPORTED),
        }
    }

    fn describe(&self, mut data: &[u8]) -> Replies {
        self.take_export(&mut data)?;
        let (count, asked) = data.split_first_chunk().ok_or(INVALID)?;
        if asked.len() != 2 * usize::from(u16::from_be_bytes(*count)) {
            return Err(INVALID);
        }
        let block_sizes = [self.sector_bytes, PREFERRED_BLOCK_BYTES, ADVERTISED_PAYLOAD_BYTES]
            .map(u32::to_be_bytes)
            .concat();
        let mut infos = vec![(INFO_EXPORT, self.size_and_flags()), (INFO_BLOCK_SIZE, block_sizes)];
        if asked.as_chunks().0.contains(&INFO_NAME.to_be_bytes()) {
            infos.push((INFO_NAME, self.export.name.into()));
        }
        Ok(infos
            .iter()
            .map(|(kind, info)| (INFO_REPLY, [&kind.to_be_bytes()[..], info].concat()))
            .collect())
    }

    fn contexts(&self, mut data: &[u8], select: bool) -> Replies {
        if select && !self.terms.structured_replies {
            return Err(INVALID);
        }
        self.take_export(&mut data)?;
        let count = take_u32(&mut data)?;
        let mut matches = count == 0 && !select;
        for _ in 0..count {
            let query = take_length_prefixed(&mut data)?;
            matches |= query == ALLOCATION || (query == b"base:" && !select);
        }
        let id = if select { ALLOCATION_CONTEXT } else { 0 };
        Ok(matches
            .then(|| (META_CONTEXT, [&id.to_be_bytes(), ALLOCATION].concat()))
            .into_iter()
            .collect())
    }

    fn take_export(&self, data: &mut &[u8]) -> std::result::Result<(), u32> {
        if self.is_ours(take_length_prefixed(data)?) { Ok(()) } else { Err(UNKNOWN_EXPORT) }
    }

    fn is_ours(&self, name: &[u8]) -> bool {
        name.is_empty() || name == self.export.name.as_bytes()
    }

    fn size_and_flags(&self) -> Vec<u8> {
        const HAS_FLAGS: u16 = 1;
        const READ_ONLY: u16 = 1 << 1;
        const FLUSH: u16 = 1 << 2;
        const FUA: u16 = 1 << 3;
        const TRIM: u16 = 1 << 5;
        const WRITE_ZEROES: u16 = 1 << 6;
        const DONT_FRAGMENT: u16 = 1 << 7;
        const MULTI_CONNECTION: u16 = 1 << 8;
        const FAST_ZERO: u16 = 1 << 11;
        let access =
            if self.export.read_only { READ_ONLY } else { TRIM | WRITE_ZEROES | FAST_ZERO };
        let replies = if self.terms.structured_replies { DONT_FRAGMENT } else { 0 };
        let flags = HAS_FLAGS | FLUSH | FUA | MULTI_CONNECTION | access | replies;
        [&self.export.size_bytes.to_be_bytes()[..], &flags.to_be_bytes()].concat()
    }
}

fn length_prefixed(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

fn take_u32(data: &mut &[u8]) -> std::result::Result<u32, u32> {
    let (value, rest) = data.split_first_chunk().ok_or(INVALID)?;
    *data = rest;
    Ok(u32::from_be_bytes(*value))
}

fn take_length_prefixed<'a>(data: &mut &'a [u8]) -> std::result::Result<&'a [u8], u32> {
    let len = take_u32(data)?;
    data.split_off(..len as usize).ok_or(INVALID)
}
