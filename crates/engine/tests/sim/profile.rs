//! Boot profiles.

use mica_engine::WarmOptions;
use mica_store::Subject;
use mica_testkit::sim::simulate;
use mica_testkit::{KIB, MIB, assert_same, noise};
use tokio::time::sleep;

use crate::*;

struct Scene {
    world: World,
    data: Vec<u8>,
}

impl Scene {
    async fn new(world: World) -> Self {
        let data = noise(1, 64 * MIB);
        import(&world.node().await, "s", &data, None).await;
        Self { world, data }
    }

    /// 60 reads all over the image. Each `workload` has others.
    async fn read_all(&self, disk: &Disk, workload: usize) {
        for at in (0..60).map(|step| step * 37 % 64 * MIB + workload * 128 * KIB) {
            assert_same(&read(disk, at, 8 * KIB).await, &self.data[at..][..8 * KIB]);
        }
    }

    async fn attach(&self, prefetch: usize) -> (SimNode, Arc<Disk>) {
        let node = self.world.node().await;
        node.bucket.set_faults(link(5_000_000));
        let disk =
            fork(&node, "s", &format!("vm-{}", self.world.dice.below(1 << 60)), prefetch).await;
        (node, disk)
    }

    /// On a new node. Returns its GETs and their bytes.
    async fn boot(&self, workload: usize) -> (usize, usize) {
        let (node, disk) = self.attach(4).await;
        self.read_all(&disk, workload).await;
        let cost = downloads(&node);
        disk.detach(false).await.unwrap();
        cost
    }

    fn profiles(&self) -> Vec<String> {
        self.world.bucket.keys("profiles/")
    }
}

#[test]
fn later_boots_take_few_gets_and_upload_no_further_profile() {
    // The second store is encrypted.
    for seed in [1, 4] {
        simulate(seed, async |world| {
            let scene = Scene::new(world).await;
            assert!(scene.boot(0).await.0 >= 60);
            for _ in 0..2 {
                let (gets, bytes) = scene.boot(0).await;
                assert!(gets <= 3 && bytes < 62 * 64 * KIB, "{gets} GETs, {bytes} bytes");
            }
            let [key] = &scene.profiles()[..] else { panic!("{:?}", scene.profiles()) };
            let holds_plain_text = scene
                .world
                .bucket
                .object(key)
                .unwrap()
                .windows(32)
                .any(|it| it == &scene.data[..32]);
            assert_eq!(holds_plain_text, seed == 1);

            let (node, disk) = scene.attach(0).await;
            scene.read_all(&disk, 0).await;
            assert!(downloads(&node).0 >= 60);
        });
    }
}

#[test]
fn profile_is_saved_when_the_boot_settles_and_then_the_disk_is_idle() {
    simulate(1, async |world| {
        let scene = Scene::new(world).await;
        let (node, disk) = scene.attach(4).await;
        scene.read_all(&disk, 0).await;
        sleep(seconds(60)).await;
        assert!(scene.boot(0).await.0 <= 3);
        node.bucket.take_requests();
        sleep(seconds(3600)).await;
        assert!(node.bucket.take_requests().is_empty());
    });
}

#[test]
fn profile_learns_what_boots_read_and_forgets_what_they_no_longer_do() {
    simulate(1, async |world| {
        let scene = Scene::new(world).await;
        scene.boot(0).await;
        assert!(scene.boot(5).await.0 >= 30);
        let (gets, _) = scene.boot(0).await;
        assert!(gets <= 4 && scene.boot(5).await.0 <= 4);
        for _ in 0..4 {
            sleep(seconds(3600)).await;
            scene.boot(5).await;
        }
        let (keys, bytes) = (scene.profiles(), |key| scene.world.bucket.object(key).unwrap().len());
        assert!(
            bytes(&keys[0]) < 62 * 64 * KIB,
            "{:?}",
            keys.iter().map(|key| bytes(key)).collect::<Vec<_>>()
        );
    });
}

#[test]
fn profile_that_is_damaged_or_hangs_only_costs_time_and_is_replaced() {
    simulate(1, async |world| {
        let scene = Scene::new(world).await;
        scene.boot(0).await;
        let damages: [fn(&mut Vec<u8>); 4] =
            [|it| it[40] ^= 1, |it| it[MIB] ^= 1, |it| it.truncate(MIB), Vec::clear];
        for damage in damages {
            let key = scene.profiles().remove(0);
            let mut bytes = scene.world.bucket.object(&key).unwrap();
            damage(&mut bytes);
            scene.world.bucket.tamper(&key, Some(bytes));
            scene.boot(0).await;
            assert!(scene.boot(0).await.0 <= 3 && scene.profiles()[0] != key);
        }
        let node = scene.world.node().await;
        node.bucket.set_faults(Faults { held: Some((Verb::Get, "profiles/")), ..link(5_000_000) });
        let (disk, began) = (fork(&node, "s", "d", 4).await, tokio::time::Instant::now());
        scene.read_all(&disk, 0).await;
        assert!(began.elapsed() < seconds(10), "{:?}", began.elapsed());
    });
}

#[test]
fn neither_a_scan_nor_what_a_guest_wrote_goes_into_a_profile() {
    simulate(1, async |world| {
        let scene = Scene::new(world).await;
        let (node, disk) = scene.attach(4).await;
        for mib in 0..64 {
            read(&disk, mib * MIB, MIB).await;
        }
        write(&disk, 0, &noise(2, 64 * MIB)).await;
        disk.detach(false).await.unwrap();
        let disk = node.attach(disk.name().as_str()).await;
        for mib in 0..64 {
            read(&disk, mib * MIB, 4 * KIB).await;
        }
        disk.detach(false).await.unwrap();
        assert_eq!(scene.profiles(), [""; 0]);

        let (_node, disk) = scene.attach(4).await;
        scene.read_all(&disk, 1).await;
        read(&disk, 0, 64 * MIB).await;
        disk.detach(false).await.unwrap();
        assert!(scene.boot(1).await.0 <= 3);
    });
}

#[test]
fn warmed_profile_serves_a_boot_without_the_store() {
    simulate(1, async |world| {
        let scene = Scene::new(world).await;
        let (node, subject) = (scene.world.node().await, Subject::snapshot(&name("s")));
        let warm = async || {
            node.engine().warm(&subject, WarmOptions { profile: true, pin: true }, &|_| ()).await
        };
        assert!(matches!(warm().await, Err(mica_engine::Error::NoProfile(_))));
        scene.boot(0).await;
        assert!(warm().await.unwrap().cached_bytes < 62 * 64 * KIB as u64);
        let disk = fork(&node, "s", "d", 4).await;
        node.bucket.set_faults(down());
        scene.read_all(&disk, 0).await;
    });
}

#[test]
fn gc_keeps_the_newest_profile_for_as_long_as_the_image_is_in_use() {
    simulate(1, async |world| {
        let (node, scene) = (world.node().await, Scene::new(world).await);
        scene.boot(0).await;
        scene.boot(5).await;
        let newest = scene.profiles().remove(0);
        node.engine().delete(&Subject::snapshot(&name("s"))).await.unwrap();
        collect(&node, EAGER).await;
        assert_eq!(scene.profiles(), [newest]);
        for disk in node.engine().store().subjects(mica_format::Space::Disk).await.unwrap() {
            node.engine().delete(&disk).await.unwrap();
        }
        collect(&node, EAGER).await;
        assert_eq!(scene.profiles(), [""; 0]);
    });
}

#[test]
fn derived_template_boots_with_the_profile_of_its_base_until_it_has_its_own() {
    simulate(1, async |world| {
        let (node, scene) = (world.node().await, Scene::new(world.clone()).await);
        scene.boot(0).await;
        let of_base = scene.profiles().remove(0);
        // Twice, the template is replaced by a snapshot of a fork of it, and nothing else is left.
        for round in 0..2 {
            let disk = fork(&node, "s", "d", 0).await;
            write(&disk, 64 * MIB - 4 * KIB, &noise(round + 2, 4 * KIB)).await;
            disk.detach(false).await.unwrap();
            node.engine().delete(&Subject::snapshot(&name("s"))).await.unwrap();
            node.engine().create_snapshot(&name("d"), &name("s"), false).await.unwrap();
            for disk in scene.world.store().summaries(mica_format::Space::Disk, "").await.unwrap() {
                node.engine().delete(&disk.subject).await.unwrap();
            }
            collect(&node, EAGER).await;
        }
        let (gets, _) = scene.boot(0).await;
        assert!(gets <= 6, "{gets} GETs");
        collect(&node, EAGER).await;
        assert!(
            matches!(&scene.profiles()[..], [own] if *own != of_base),
            "{:?}",
            scene.profiles()
        );
        assert!(scene.boot(0).await.0 <= 3);
    });
}
