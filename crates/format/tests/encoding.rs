//! What is stored comes back, what is damaged does not, and the bytes never change.

use mica_format::cipher::Secret;
use mica_format::envelope::{self, Enveloped, Features};
use mica_format::frame::{Codec, FrameKind, FrameRef};
use mica_format::marker::Marker;
use mica_format::node::{Extent, NODE_ENTRIES, Node, Pages};
use mica_format::pack::{self, PackBuilder};
use mica_format::record::{RecordId, RecordKind};
use mica_format::segment::Entry;
use mica_format::{Error, FRAME_PAGES, Hash, Id, Name, ObjectId, PAGE, WriterId};
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

const PACK: ObjectId = ObjectId::Pack { writer: WriterId(7), number: 9 };
const MARKER: Marker = Marker { store: Id([3; 16]), created_ms: 5, key_id: None };

/// Sixteen pages that compress, but not trivially.
fn text() -> Vec<u8> {
    (0u64..)
        .flat_map(|n| format!("line {n} has {} words\n", n * n % 977).into_bytes())
        .take(FRAME_PAGES * PAGE)
        .collect()
}

fn flips(bytes: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    (0..bytes.len()).map(|at| {
        let mut flipped = bytes.to_vec();
        flipped[at] ^= 1 << (at % 8);
        flipped
    })
}

/// If this fails after an upgrade of zstd, new chunks no longer deduplicate against old ones.
#[test]
fn encoder_gives_the_bytes_that_it_always_gave() {
    let frame = Codec::default().encode(FrameKind::Data, &text());
    assert_eq!(
        Codec::default().hash(&frame.bytes).to_string(),
        "c30e24b77bc49d6835bb1588077ceebe19e403d3c98d99cb261899d6bc5c8d4b"
    );
}

#[test]
fn damaged_frame_never_decodes_to_other_bytes() {
    let (codec, plain) = (Codec::default(), &text()[..PAGE]);
    let frame = codec.encode(FrameKind::Data, plain);
    let place = frame.placed(PACK, 0);
    assert_eq!(codec.decode(&place, &frame.bytes).unwrap(), plain);
    assert!(
        flips(&frame.bytes)
            .all(|bytes| codec.decode(&place, &bytes).map_or(true, |pages| pages == plain))
    );
    assert!(codec.decode(&FrameRef { id: Hash([0; 32]), ..place }, &frame.bytes).is_err());
}

#[test]
fn pack_directory_notices_every_flipped_bit() {
    let (codec, mut builder) = (Codec::default(), PackBuilder::new(PACK));
    let placed: Vec<_> = text()
        .chunks(PAGE)
        .take(2)
        .map(|page| builder.push(&codec.encode(FrameKind::Data, page)))
        .collect();
    let bytes = builder.finish(&codec);
    assert_eq!(pack::directory(&codec, PACK, &bytes).unwrap(), placed);
    assert!(flips(&bytes).all(|bytes| pack::directory(&codec, PACK, &bytes).is_err()));
}

#[test]
fn envelope_opens_only_whole_and_in_its_place() {
    let bytes = envelope::seal(&MARKER, "here");
    assert_eq!(envelope::open::<Marker>(&bytes, "here").unwrap().0, MARKER);
    assert!(envelope::open::<Marker>(&bytes, "there").is_err());
    assert!(
        flips(&bytes).all(|bytes| matches!(
            envelope::open::<Marker>(&bytes, "here"),
            Err(Error::Damaged(_))
        ))
    );
}

#[test]
fn each_kind_of_feature_stops_only_its_own_use() {
    let open = |features| {
        envelope::open::<Marker>(&envelope::seal_with(&MARKER, "", features), "")
            .map(|(_, features)| features)
    };
    assert!(matches!(open(Features { read: 1 << 30, ..Default::default() }), Err(Error::Newer(_))));
    let features = open(Features { gc: 1, ..Default::default() }).unwrap();
    assert!(features.check_write().is_ok() && features.check_gc().is_err());
    assert!(open(Features { write: 1, ..Default::default() }).unwrap().check_write().is_err());
}

#[test]
fn fields_of_a_later_version_are_skipped() {
    #[derive(minicbor::Encode, minicbor::Decode)]
    struct Later(#[n(0)] Id, #[n(1)] u64, #[n(9)] Vec<String>);
    impl Enveloped for Later {
        const MAGIC: [u8; 4] = Marker::MAGIC;
    }
    let bytes = envelope::seal(&Later(MARKER.store, MARKER.created_ms, vec!["new".into()]), "");
    assert_eq!(envelope::open::<Marker>(&bytes, "").unwrap().0, MARKER);
}

#[test]
fn log_entry_parses_only_with_its_nonce_and_sequence() {
    let entry =
        Entry { sequence: 8, synced: 7, offset: 4000, len: 200, payload_at: Some(3 * 4096) };
    let mut bytes = Vec::new();
    entry.encode(42, [1, 2].into_iter(), &mut bytes);
    let parse = |mut bytes: &[u8], nonce, sequence| {
        Entry::decode(&mut bytes, nonce, sequence).map(|(entry, crcs)| (entry, crcs.collect()))
    };
    assert_eq!(parse(&bytes, 42, 8), Some((entry, vec![1, 2])));
    assert_eq!((parse(&bytes, 43, 8), parse(&bytes, 42, 9)), (None, None));
    assert!(flips(&bytes).all(|bytes| parse(&bytes, 42, 8).is_none()));
}

#[test]
fn names_are_safe_in_keys_and_paths() {
    assert!(["a", "Data-1.b_c", &"x".repeat(64)].iter().all(|name| name.parse::<Name>().is_ok()));
    assert!(
        ["", ".", "..", "-a", "a/b", "a b", "é", &"x".repeat(65)]
            .iter()
            .all(|name| name.parse::<Name>().is_err())
    );
}

#[test]
fn pages_summed_side_by_side_have_their_own_crcs() {
    let pages = &text()[..11 * PAGE];
    assert!(mica_format::page_crcs(pages).eq(pages.chunks(PAGE).map(mica_format::crc32c)));
}

#[test]
fn encryption_is_deterministic_and_hides_text_and_hashes() {
    let [codec, other] = [1, 2].map(|byte| Codec::encrypting(7, &Secret([byte; 32])));
    let frame = codec.encode(FrameKind::Data, &text());
    assert_eq!(
        Codec::default().hash(&frame.bytes).to_string(),
        "f8ac6c8845d57f8cbe93215372c504c7a70c23b97b6369e880ac50bcdd384c07"
    );
    assert_ne!(frame.id, Codec::default().hash(&text()));
    assert_eq!(codec.decode(&frame.placed(PACK, 0), &frame.bytes).unwrap(), text());
    assert!(other.decode(&frame.placed(PACK, 0), &frame.bytes).is_err());

    let sealed = codec.seal(&MARKER, "here");
    assert_eq!(codec.open::<Marker>(&sealed, "here").unwrap().0, MARKER);
    assert!(
        other.open::<Marker>(&sealed, "here").is_err()
            && !sealed.windows(16).any(|bytes| bytes == MARKER.store.0)
    );
    assert!(codec.open::<Marker>(&envelope::seal(&MARKER, "here"), "here").is_err());
}

#[test]
fn key_file_needs_entropy_and_survives_an_editor() {
    let key = "c2VjcmV0IGtleSBvZiB0aGlydHktdHdvIGJ5dGVzIQ==";
    let plain = Secret::from_key_file(key.as_bytes());
    assert!(
        plain.is_some() && plain == Secret::from_key_file(format!("\u{feff}{key}\r\n").as_bytes())
    );
    assert!(
        [&b"hunter2"[..], &[0; 64], &b"abcdefgh".repeat(4)]
            .iter()
            .all(|weak| Secret::from_key_file(weak).is_none())
    );
}

fn extents() -> impl Strategy<Value = Vec<Extent>> {
    let run = (
        0..1u64 << 24,
        1..=8u64,
        proptest::option::weighted(0.9, (any::<[u8; 32]>(), 0..8u8, any::<u8>(), any::<u32>())),
    );
    proptest::collection::vec(run, 1..=NODE_ENTRIES).prop_map(|runs| {
        let mut end = 0;
        let extent = |(gap, count, data): (u64, u64, Option<_>)| {
            end += gap + count;
            let data = data.map(|(id, slot, lost_sectors, offset)| {
                let frame = FrameRef {
                    id: Hash(id),
                    pages: 16,
                    object: ObjectId::Chunk(Hash(id)),
                    offset,
                    len: 65552,
                };
                Pages { frame, slot, lost_sectors }
            });
            Extent { start: end - count, count, data }
        };
        runs.into_iter().map(extent).collect()
    })
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn leaf_comes_back_and_fits_one_frame(extents in extents()) {
        let leaf = Node::Extents(extents);
        let bytes = leaf.encode();
        prop_assert!(bytes.len() <= FRAME_PAGES * PAGE);
        prop_assert_eq!(Node::decode(&bytes).unwrap(), leaf);
    }

    #[test]
    fn newer_record_sorts_first(a in (0..u64::MAX, any::<u64>()), b in (0..3u64, 0..3u64), writer: u64) {
        let id = |(epoch, sequence)| RecordId { epoch, sequence, writer: WriterId(writer), kind: RecordKind::Takeover };
        prop_assert_eq!(RecordId::from_file_name(&id(a).file_name()), Some(id(a)));
        prop_assert_eq!(id(a).file_name().cmp(&id(b).file_name()), b.cmp(&a));
    }
}
