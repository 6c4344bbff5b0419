"""Checks the Helm chart against a real API server. No pod runs."""

import base64
import json
import re
import tempfile
import tomllib
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from control_plane import CHART, ControlPlane
from processes import REPO, output_of, run, say, wait_until

REQUIRED: dict[str, Any] = {"image": {"repository": "localhost/mica"}, "store": {"url": "s3://bucket/prefix"}}
GROUPS = "--feature-gates=CSIVolumeGroupSnapshot=true"
AWKWARD = "a \"b\" \\c $(d) {{ e }} 'f': #g\nh = é"


def config_of(cluster: ControlPlane) -> dict[str, Any]:
    return tomllib.loads(base64.b64decode(cluster.get("secret/mica-config")["data"]["config.toml"]).decode())


def names(cluster: ControlPlane, kind: str) -> list[str]:
    return [item["metadata"]["name"] for item in cluster.get(kind)["items"]]


def controller_containers(cluster: ControlPlane) -> dict[str, Any]:
    pod = cluster.get("deployment/mica-controller")["spec"]["template"]["spec"]
    return {it["name"]: it for it in pod["containers"]}


def may(cluster: ControlPlane, account: str, *action: str) -> bool:
    answer = cluster.attempt("kubectl", "auth", "can-i", *action, f"--as=system:serviceaccount:mica:{account}")
    return {"yes": True, "no": False}[answer.stdout.strip()]


def add_api(cluster: ControlPlane, group: str, kind: str, plural: str, scope: str) -> None:
    """Adds a custom resource that takes any fields. So only its name is checked against the real one."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved, a test"}},
        "spec": {
            "group": group,
            "scope": scope,
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
        },
    }
    cluster.kubectl("create", "--filename=-", stdin=json.dumps(definition))
    wait_until(f"{kind} is served", lambda: plural in cluster.kubectl("api-resources", "--output=name"), pause=0.2)


def version_and_reference_match_the_chart() -> None:
    version = tomllib.loads((REPO / "Cargo.toml").read_text())["workspace"]["package"]["version"]
    assert f'appVersion: "{version}"' in (CHART / "Chart.yaml").read_text(), "Chart.yaml has another version"
    documented = set(re.findall(r"`([\w.]+)`", (REPO / "docs/reference/chart.md").read_text()))
    for section, schema in json.loads((CHART / "values.schema.json").read_text())["properties"].items():
        for value in [f"{section}.{key}" for key in schema.get("properties", [])]:
            assert value in documented, f"docs/reference/chart.md lacks {value}"


def bad_values_are_refused_by_name(cluster: ControlPlane) -> None:
    for values, words in [
        ({"image": {}}, "image.repository"),
        ({"store": {}}, "store.url"),
        ({"store": {"url": "file:///store"}}, "url"),
        ({"node": {"statedir": "/ssd"}}, "statedir"),
        ({"node": {"stateDir": "ssd"}}, "stateDir"),
        ({"credentials": {"accessKeyId": "a"}}, "secretAccessKey"),
    ]:
        refusal = cluster.helm("install", {**REQUIRED, **values}, "--dry-run=server")
        assert refusal.returncode != 0 and words in refusal.stderr, (values, refusal.stderr)


def two_values_install_everything(cluster: ControlPlane) -> None:
    installed = cluster.helm("install", REQUIRED, "--create-namespace")
    assert "no VolumeSnapshot API" in output_of(installed) and "arning" not in installed.stderr, installed.stderr
    assert config_of(cluster) == {"store": "s3://bucket/prefix"}
    assert names(cluster, "storageclasses") == ["mica", "mica-mirrored"]
    assert names(cluster, "cronjobs") == ["mica-gc", "mica-verify"]
    assert set(controller_containers(cluster)) == {"mica", "provisioner", "attacher", "resizer", "livenessprobe"}


def store_cannot_change_under_the_nodes(cluster: ControlPlane) -> None:
    refusal = cluster.helm("upgrade", {**REQUIRED, "store": {"url": "s3://bucket/typo"}})
    assert refusal.returncode != 0 and "uses the store s3://bucket/prefix" in refusal.stderr, refusal.stderr


def accounts_have_few_rights(cluster: ControlPlane) -> None:
    wait_until("the role counts", lambda: may(cluster, "mica-controller", "create", "persistentvolumes"), 60, 0.2)
    for action in [("get", "secrets"), ("list", "pods"), ("patch", "nodes"), ("delete", "persistentvolumeclaims")]:
        assert not may(cluster, "mica-controller", *action), action
    assert not may(cluster, "mica-node", "get", "persistentvolumes")


def upgrade_finds_new_apis_and_keeps_text_as_it_is(cluster: ControlPlane) -> None:
    add_api(cluster, "snapshot.storage.k8s.io", "VolumeSnapshotClass", "volumesnapshotclasses", "Cluster")
    add_api(cluster, "monitoring.coreos.com", "PodMonitor", "podmonitors", "Namespaced")
    before = cluster.get("daemonset/mica-node")["spec"]["template"]["metadata"]["annotations"]
    parameters = {"label.note": AWKWARD, "mirror": True, "iops": 100_000_000}
    values = {
        **REQUIRED,
        "credentials": {"accessKeyId": "123", "secretAccessKey": AWKWARD},
        "image": {**REQUIRED["image"], "tag": 20261231},
        "config": {"cache-size": 50_000_000_000, "s3": {"region": 1}},
        "storageClasses": {"mica": None, "007": {"default": True, "parameters": parameters}},
        "gc": {"args": [AWKWARD]},
    }
    output_of(cluster.helm("upgrade", values))
    s3 = {"access-key-id": "123", "secret-access-key": AWKWARD, "region": "1"}
    assert config_of(cluster) == {"store": "s3://bucket/prefix", "cache-size": "50000000000", "s3": s3}
    pod = cluster.get("daemonset/mica-node")["spec"]["template"]
    assert pod["metadata"]["annotations"] != before
    assert pod["spec"]["containers"][0]["image"] == "localhost/mica:20261231"
    assert names(cluster, "storageclasses") == ["007", "mica-mirrored"]
    assert cluster.get("storageclass/007")["parameters"] == {**parameters, "mirror": "true", "iops": "100000000"}
    assert (names(cluster, "volumesnapshotclasses"), names(cluster, "podmonitors")) == (["mica"], ["mica-node"])
    assert GROUPS not in controller_containers(cluster)["snapshotter"]["args"]


def group_snapshots_and_further_sidecars_reach_the_controller(cluster: ControlPlane) -> None:
    add_api(cluster, "groupsnapshot.storage.k8s.io", "VolumeGroupSnapshot", "volumegroupsnapshots", "Namespaced")
    sidecar = {"name": "extra", "image": "localhost/extra", "volumeMounts": [{"name": "tls", "mountPath": "/tls"}]}
    controller = {"extraContainers": [sidecar], "extraVolumes": [{"name": "tls", "secret": {"secretName": "tls"}}]}
    output_of(cluster.helm("upgrade", {**REQUIRED, "controller": controller}))
    containers = controller_containers(cluster)
    assert GROUPS in containers["snapshotter"]["args"] and containers["extra"]["image"] == "localhost/extra"


def role_and_key_reach_the_nodes_as_files(cluster: ControlPlane) -> None:
    store = {**REQUIRED["store"], "keySecret": "key"}
    output_of(cluster.helm("upgrade", {**REQUIRED, "store": store, "credentials": {"roleArn": "arn:role"}}))
    config, pod = config_of(cluster), cluster.get("daemonset/mica-node")["spec"]["template"]["spec"]
    assert config["environment"] == {"AWS_ROLE_ARN": "arn:role", "AWS_WEB_IDENTITY_TOKEN_FILE": "/etc/mica/token"}
    assert config["key-file"] == "/etc/mica/key"
    _, key, token = next(it for it in pod["volumes"] if it["name"] == "config")["projected"]["sources"]
    assert (key["secret"]["items"][0]["path"], token["serviceAccountToken"]["path"]) == ("key", "token")


def main() -> None:
    version_and_reference_match_the_chart()
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="mica-chart-"))
        run("helm", "lint", "--strict", CHART, "--values=-", stdin=json.dumps(REQUIRED), HOME=folder)
        cluster = ControlPlane(stack, Path(folder))
        for check in [
            bad_values_are_refused_by_name,
            two_values_install_everything,
            store_cannot_change_under_the_nodes,
            accounts_have_few_rights,
            upgrade_finds_new_apis_and_keeps_text_as_it_is,
            group_snapshots_and_further_sidecars_reach_the_controller,
            role_and_key_reach_the_nodes_as_files,
        ]:
            check(cluster)
            say(f"{check.__name__}: ok")


if __name__ == "__main__":
    main()
