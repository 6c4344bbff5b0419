"""A cluster of two nodes, and a bucket."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from control_plane import ControlPlane
from guests import HOST, Guest, build_initrd
from images import SIDECARS, build_disk
from processes import attempt, background, free_ports, say, wait_until

ACCESS_KEY, SECRET_KEY = "mica-tests", "not-a-secret"


class Cluster:
    def __init__(self, stack: ExitStack, folder: Path, binary: Path) -> None:
        say("Building the images.")
        disk, initrd = build_disk(folder, binary), build_initrd(folder)
        say("Starting the bucket, the control plane and the nodes.")
        bucket_port = start_bucket(stack, folder)
        self.api = ControlPlane(stack, folder)
        self.api.start_controllers()
        forwarded = {6443: self.api.port, 9000: bucket_port}
        guests = [Guest(stack, number, disk, initrd, forwarded) for number in (1, 2)]
        self.nodes = {guest.name: guest for guest in guests}
        for guest in guests:
            guest.start_kubelet()
        wait_until("the nodes are ready", lambda: all(self.is_ready(guest) for guest in guests))

    def is_ready(self, node: Guest) -> bool:
        path = "--output=jsonpath={.status.conditions[?(@.type=='Ready')].status}"
        return self.api.attempt("kubectl", "get", "node", node.name, path).stdout == "True"

    def values(self, tag: str) -> dict[str, Any]:
        return {
            "image": {"repository": "localhost/mica", "tag": tag, "pullPolicy": "Never"},
            "store": {"url": "s3://bucket/cluster", "endpoint": f"http://{HOST}:9000", "region": "us-east-1"},
            "credentials": {"accessKeyId": ACCESS_KEY, "secretAccessKey": SECRET_KEY},
            # Nothing reaches the bucket on a timer, so a failover depends on the mirror.
            "config": {"checkpoint-interval": "1h"},
            "controller": {"replicas": 1},
            "sidecars": {"images": {name: f"localhost/{name}:test" for name in SIDECARS}},
        }

    def describe(self) -> str:
        """Returns what helps to understand a failure."""
        parts = [self.api.attempt("kubectl", "get", it, "--output=wide").stdout for it in ("events", "nodes,pods")]
        for guest in self.nodes.values():
            if guest.qemu.poll() is None:
                parts.append(guest.try_sh("tail -n 15 /var/log/kubelet.log /var/log/pods/*/*/*.log")[1])
        return "\n\n".join(parts)


def start_bucket(stack: ExitStack, folder: Path) -> int:
    [port] = free_ports(1)
    # MinIO takes a folder for a bucket.
    (folder / "minio/bucket").mkdir(parents=True)
    variables = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY}
    command = ("minio", "server", "minio", f"--address=127.0.0.1:{port}")
    stack.enter_context(
        background(folder / "minio.log", *command, MINIO_BROWSER="off", MINIO_UPDATE="off", **variables)
    )
    health = ("curl", "-sf", "--noproxy", "*", f"http://127.0.0.1:{port}/minio/health/ready")
    wait_until("MinIO is ready", lambda: attempt(*health).returncode == 0, patience=120, pause=0.5)
    return port
