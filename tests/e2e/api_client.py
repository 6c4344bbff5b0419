"""Drives a daemon through the client that openapi-python-client made of its OpenAPI document.

The argument is the daemon's socket. The client is the package `mica_client`.
"""

import importlib
import json
import pkgutil
import sys

import httpx
from mica_client import Client, models
from mica_client.api import default
from mica_client.types import File

client = Client(
    base_url="http://mica",
    raise_on_unexpected_status=True,
    httpx_args={"transport": httpx.HTTPTransport(uds=sys.argv[1]), "trust_env": False},
)
routes = {
    module.name: importlib.import_module(f"{default.__name__}.{module.name}")
    for module in pkgutil.iter_modules(default.__path__)
}


def call(route, *path, **arguments):
    return routes[route].sync(*path, client=client, **arguments)


paths = call("show_open_api")["paths"]
assert len(routes) == sum(len(methods) for methods in paths.values())

labels = models.CreateDiskLabels.from_dict({"team": "a"})
disk = call("create_disk", "d", body=models.CreateDisk(size=1 << 20, labels=labels))
assert (disk.size, disk.labels["team"]) == (1 << 20, "a"), disk
assert [it.name for it in call("list_disks", label="team=a")] == ["d"]
assert call("show_disk", "nothing").code == models.ErrorKind.NOT_FOUND

attached = call("attach_disk", "d", body=models.Attach(frontend=models.Frontend.NBD))
assert attached.uri.startswith("nbd+unix://"), attached
assert call("show_status").disks[0].state == "attached"
assert call("show_disk_stats", "d").name == "d"
assert 'disk="d"' in call("show_metrics")

begun = call("sync_disk", "d", prefer="respond-async")
ended = call("show_operation", begun.id, wait_ms=100_000)
assert (ended.state, ended.result["name"]) == (models.OperationState.DONE, "d"), ended

# An image of 4 KiB that starts with "mica" goes in and comes out again.
page = b"mica".ljust(4096, b"\0")
image = bytes(8) + len(page).to_bytes(4, "big") + page + len(page).to_bytes(8, "big") + bytes(4)
assert call("import_snapshot", "s", body=File(payload=image)).size == len(page)
assert call("export_snapshot", "s").payload.read() == image

lines = call("warm_snapshot", "s", body=models.Warm(pin=True)).splitlines()
assert models.WarmingDone.from_dict(json.loads(lines[-1])).done.pinned

# This stream never ends, so it is read line by line.
with client.get_httpx_client().stream("GET", "/v1/events", headers={"Accept": "text/plain"}) as reply:
    assert reply.headers["Content-Type"] == "text/plain"
    event = models.Event.from_dict(json.loads(next(reply.iter_lines())))
assert (event.event, event.disk) == (models.EventKind.ATTACHED, "d"), event

assert call("detach_disk", "d").name == "d"
assert call("delete_disk", "d").deleted
