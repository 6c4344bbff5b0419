"""The container images, and the guests' disk on which they are unpacked already."""

import json
import shutil
import tarfile
from pathlib import Path

from processes import REPO, TOOLS, background, run, wait_until

SIDECARS = ["provisioner", "attacher", "resizer", "registrar", "livenessprobe"]
# A file that only the image `mica:new` has.
NEW_FILE = "upgraded"


def toolbox() -> Path:
    """Returns a layer with PostgreSQL, and with Python for the stand-in. It is built once."""
    layer, tree = TOOLS / "kubernetes/toolbox.tar", TOOLS / "kubernetes/toolbox.partial"
    if not layer.exists():
        shutil.rmtree(tree, ignore_errors=True)
        packages = "--include=busybox,postgresql-15,python3-grpcio"
        run("mmdebstrap", "--quiet", "--variant=extract", packages, "bookworm", tree)
        prepare = """rm -rf dev/* usr/lib/*/lib{LLVM,z3,perl}* usr/lib/postgresql/*/lib/{bitcode,llvmjit*}
            rm -rf usr/share/{doc,i18n,locale,man,perl}; ln -sf busybox bin/sh
            echo postgres:x:999:999::/:/bin/sh >etc/passwd
            chroot . python3 -m compileall -q /usr/lib/python3 /usr/lib/python3.11"""
        run("bash", "-ec", f'cd "$0"; {prepare}; tar -cf ../toolbox.partial.tar .', tree)
        layer.with_suffix(".partial.tar").rename(layer)
        shutil.rmtree(tree)
    return layer


def with_file(layer: Path, name: str, source: Path) -> Path:
    with tarfile.open(layer, "a") as archive:
        archive.add(source, name)
    return layer


def layer_of(image: Path, out: Path) -> Path:
    with tarfile.open(image) as archive:

        def read(name: str) -> bytes:
            file = archive.extractfile(name.replace("sha256:", "blobs/sha256/"))
            assert file
            return file.read()

        manifest = json.loads(read(json.loads(read("index.json"))["manifests"][0]["digest"]))
        out.write_bytes(read(manifest["layers"][0]["digest"]))
    return out


def build_disk(folder: Path, binary: Path) -> Path:
    """Unpacking an image takes minutes in an emulator, so a containerd on the host does it."""
    work, disk = folder / "images", folder / "disk.raw"
    work.mkdir()
    archive, socket = work / "image.tar", work / "containerd.sock"
    (work / "config.toml").write_text(f"""version = 2
        root = "{work}/disk/containerd"
        state = "{work}/state"
        disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
        grpc.address = "{socket}"
    """)

    def load() -> None:
        run("ctr", "--address", socket, "--namespace=k8s.io", "images", "import", archive)

    def add(layer: Path, name: str, *entrypoint: str) -> None:
        run(REPO / "scripts/oci-archive", layer, f"localhost/{name}", archive, *entrypoint)
        load()

    with background(work / "containerd.log", "unshare", "--mount", "--net", "containerd", "--config=config.toml"):
        wait_until("containerd listens", socket.exists, pause=0.2)
        run(REPO / "scripts/build-image", archive, BINARY=str(binary), IMAGE="localhost/mica:old")
        load()
        add(with_file(layer_of(archive, work / "mica.tar"), NEW_FILE, REPO / "LICENSE"), "mica:new", "/usr/bin/mica")
        tools = Path(shutil.copy(toolbox(), work))
        with_file(tools, "stand_in.py", Path(__file__).with_name("stand_in.py"))
        add(tools, "pause:test", "sh", "-c", "trap exit TERM; busybox sleep 99999 & wait")
        add(tools, "postgres:test", "sh", "-ec")
        for name in SIDECARS:
            add(tools, f"{name}:test", "python3", "-u", "/stand_in.py", name)
    # Containers need only the unpacked files, so the layers' archives are left out.
    run("find", work / "disk/containerd/io.containerd.content.v1.content", "-size", "+1M", "-type", "f", "-delete")
    run("mke2fs", "-q", "-t", "ext4", "-E", "lazy_journal_init", "-d", work / "disk", disk, "16G")
    shutil.rmtree(work)
    return disk
