"""Runs PostgreSQL on mica in a cluster, through an upgrade, a move, and a node's loss and return."""

import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from cluster import Cluster
from database import Database
from guests import Guest
from images import NEW_FILE
from processes import output_of, say, wait_until

CLAIM = "persistentvolumeclaim/data-postgres-0"
OUT_OF_SERVICE = "node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"


class Scenario:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster, self.api, self.database = cluster, cluster.api, Database()
        # The controller and the database start on the first node, which is the one that survives.
        self.first, self.second = cluster.nodes.values()

    def helm(self, verb: str, tag: str) -> None:
        output_of(self.api.helm(verb, self.cluster.values(tag), "--wait", "--timeout=15m"))

    def wait_for_nodes(self) -> None:
        self.api.kubectl("rollout", "status", "daemonset/mica-node", "--timeout=15m")

    def wait_for_mirror(self, owner: Guest) -> None:
        def is_in_sync() -> bool:
            return [it["mirror"]["state"] for it in (owner.status() or {}).get("disks", [])] == ["in-sync"]

        wait_until("the mirror is in sync", is_in_sync)

    def install_the_chart(self) -> None:
        self.api.kubectl("create", "namespace", "mica")
        self.api.kubectl("cordon", self.second.name)
        self.helm("install", "old")
        self.wait_for_nodes()

    def start_postgres(self) -> None:
        self.api.kubectl("apply", "--filename", Path(__file__).with_name("postgres.yaml"))
        self.database.connect(self.first)
        self.wait_for_mirror(self.first)

    def delete_the_drivers_pod(self) -> None:
        old = self.first.status()["pid"]
        selectors = ("--selector=app.kubernetes.io/component=node", f"--field-selector=spec.nodeName={self.first.name}")
        self.api.kubectl("delete", "pod", *selectors)
        wait_until("the daemon is replaced", lambda: (self.first.status() or {"pid": old})["pid"] != old)
        self.wait_for_nodes()
        self.database.check_progress()

    def upgrade_the_chart(self) -> None:
        self.helm("upgrade", "new")
        self.wait_for_nodes()
        for node in (self.first, self.second):
            node.sh(f"test -e /proc/{node.status()['pid']}/root/{NEW_FILE}")
        self.database.check_progress()

    def run_without_any_drivers_pod(self) -> None:
        daemon = self.first.status()["pid"]
        self.api.kubectl("delete", "daemonset/mica-node", "--cascade=foreground")
        wait_until("the pod's files are gone", lambda: not self.first.sh("ls /var/log/pods | grep mica-node || true"))
        assert self.first.status()["pid"] == daemon
        self.database.check_progress()
        # The keeper starts the next daemon, from the image and the config that the pod has left.
        self.first.sh(f"kill -9 {daemon}")
        self.database.check_progress()
        self.helm("upgrade", "new")
        self.wait_for_nodes()
        self.database.check_progress()

    def grow_the_volume(self) -> None:
        self.api.kubectl("patch", CLAIM, '--patch={"spec": {"resources": {"requests": {"storage": "2Gi"}}}}')
        wait_until("the claim has grown", lambda: self.api.get(CLAIM)["status"]["capacity"]["storage"] == "2Gi")
        size = self.first.sh("df --output=size /var/lib/kubelet/plugins/kubernetes.io/csi/csi.mica/*/globalmount")
        assert int(size.split()[-1]) > 1_800_000, size
        self.database.check_progress()

    def run_the_jobs(self) -> None:
        for job in ("gc", "verify"):
            self.api.kubectl("create", "job", job, f"--from=cronjob/mica-{job}")
            self.api.kubectl("wait", f"job/{job}", "--for=condition=complete", "--timeout=10m")

    def move_postgres(self) -> None:
        self.api.kubectl("uncordon", self.second.name)
        self.api.kubectl("cordon", self.first.name)
        self.api.kubectl("delete", "pod/postgres-0")
        self.database.wait_for_end()
        self.database.connect(self.second)
        self.api.kubectl("uncordon", self.first.name)

    def lose_its_node(self) -> None:
        self.wait_for_mirror(self.second)
        self.database.check_progress()
        assert self.second.status()["disks"][0]["unsaved_bytes"] > 0, "the bucket has everything already"
        self.second.cut_power()
        self.database.wait_for_end()
        self.api.kubectl("taint", "node", self.second.name, OUT_OF_SERVICE)
        self.database.connect(self.first)

    def bring_the_node_back(self) -> None:
        self.second.boot()
        self.second.start_kubelet()
        self.api.kubectl("taint", "node", self.second.name, f"{OUT_OF_SERVICE}-")
        self.wait_for_mirror(self.first)
        self.database.check_progress()
        wait_until("its old copy is discarded", lambda: not self.second.status()["disks"])
        self.move_postgres()
        assert len(self.second.get("disks")) == 1, "a copy was rescued, although the failover has lost nothing"

    def delete_the_volume_and_uninstall(self) -> None:
        self.api.kubectl("delete", "statefulset/postgres", CLAIM)
        self.database.wait_for_end()
        wait_until("the volume is deleted", lambda: not self.api.get("persistentvolumes")["items"])
        output_of(self.api.attempt("helm", "uninstall", "mica"))
        processes = "cat /sys/fs/cgroup/mica/cgroup.procs"
        wait_until("nothing of mica runs", lambda: not self.first.sh(processes) + self.second.sh(processes))

    def run(self) -> None:
        for step in [
            self.install_the_chart,
            self.start_postgres,
            self.delete_the_drivers_pod,
            self.upgrade_the_chart,
            self.run_without_any_drivers_pod,
            self.grow_the_volume,
            self.run_the_jobs,
            self.move_postgres,
            self.lose_its_node,
            self.bring_the_node_back,
            self.delete_the_volume_and_uninstall,
        ]:
            step()
            say(f"{step.__name__}: ok, with {len(self.database.committed)} transactions committed")


def main() -> None:
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="mica-kubernetes-"))
        cluster = Cluster(stack, Path(folder), Path(sys.argv[1]).resolve())
        try:
            Scenario(cluster).run()
        except AssertionError:
            print(cluster.describe())
            raise


if __name__ == "__main__":
    main()
