//! Callers that a node has to turn away.

use std::io::{Read, Write};
use std::net::TcpStream;

use mica_engine::Network;
use mica_format::Id;
use mica_format::peer::{self, Opening, Registration, Reply, Request, SessionInfo, Update, Writes};
use mica_peer::{Identity, TlsNetwork};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;

fn encoded(opening: &Opening, update: Option<&Update>) -> Vec<u8> {
    let mut bytes = Vec::new();
    peer::encode(opening, &mut bytes);
    update.into_iter().for_each(|update| peer::encode(update, &mut bytes));
    bytes
}

/// Sends `bytes` under this private key, and returns the last reply before the node hangs up.
fn last_reply(key: Vec<u8>, to: &Registration, bytes: &[u8]) -> Option<Reply> {
    let exchange = async {
        let network = TlsNetwork::new(Identity::new(key).unwrap(), None);
        let mut connection = network.connect(&to.address, &to.public_key).await.unwrap();
        let _ = connection.write_all(bytes).await.and(connection.flush().await);
        let mut last = None;
        while let Ok(len) = connection.read_u32_le().await {
            let mut message = vec![0; len as usize];
            connection.read_exact(&mut message).await.unwrap();
            last = Some(peer::decode(&message).unwrap());
        }
        last
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(exchange)
}

#[test]
fn unregistered_keys_other_stores_and_bad_messages_are_refused() {
    let (outsider, [owner, mirror]) = cluster(["a", "a"]);
    let mut client = mirrored_disk(&owner, &mirror);
    write_flushed(&mut client, 0);
    let key = outsider.sh(&format!("cd store; ls nodes/{}*", id(&mirror)));
    let stored = std::fs::read(outsider.path("store").join(&key)).unwrap();
    let (target, _) = mica_format::envelope::open::<Registration>(&stored, &key).unwrap();
    let key_file: Value = serde_json::from_str(&owner.sh("cat root/peer-key")).unwrap();
    let registered: Vec<u8> = serde_json::from_value(key_file["private_key"].clone()).unwrap();
    let store = Id::parse(owner.run("status")["store_id"].as_str().unwrap()).unwrap();
    let ping = |store| encoded(&Opening { store, request: Request::Ping }, None);

    assert!(matches!(
        last_reply(registered.clone(), &target, &ping(store)),
        Some(Reply::Pong { .. })
    ));
    assert_eq!(last_reply(Identity::generate_key().unwrap(), &target, &ping(store)), None);
    let session = |disk: &str| {
        let info = SessionInfo {
            id: Id([7; 16]),
            disk: disk.into(),
            uuid: Id::default(),
            epoch: 1,
            size_bytes: 512,
            log_epoch: 1,
        };
        Opening { store, request: Request::Mirror(info) }
    };
    let past_the_end =
        Writes { size_bytes: 512, writes: vec![peer::Write { offset: 512, len: 1, data: None }] };
    for (bytes, words) in [
        (ping(Id::default()), "another store"),
        (u32::MAX.to_le_bytes().into(), "at most"),
        (vec![3, 0, 0, 0, 1, 0xff, 0xff], "damaged"),
        (vec![1, 0, 0, 0, 9], "version 9"),
        (encoded(&session("../d"), None), "invalid"),
        (encoded(&session("d"), Some(&Update::Writes(past_the_end))), "invalid write"),
    ] {
        let reply = last_reply(registered.clone(), &target, &bytes);
        assert!(matches!(&reply, Some(Reply::Refused(text)) if text.contains(words)), "{reply:?}");
    }

    let before = mirror.memory_bytes();
    let connect = |seed| {
        let mut stream = TcpStream::connect(&target.address).unwrap();
        // This begins a handshake that announces 64 KiB, or is no TLS at all.
        let _ = stream.write_all(&if seed % 2 == 0 {
            vec![22, 3, 1, 0, 4, 1, 0, 0xff, 0xff]
        } else {
            noise(seed, 4096)
        });
        stream
    };
    let streams: Vec<_> = (0..600).map(connect).collect();
    write_flushed(&mut client, 1);
    assert!(mirror.memory_bytes() < before + 32 * MIB as u64);
    streams.into_iter().for_each(|mut stream| _ = stream.read_to_end(&mut Vec::new()));
    until_mirrored_on(&owner, &mirror);
    owner.destroy();
    assert_has(&mut mirror.attach("d --failover"), 0..2);
}
