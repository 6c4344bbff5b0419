#!/bin/sh
# An upgrade replaces the running daemon. If the new one cannot start, the old one goes on.
root=$(sed -n 's/^# root: "\(.*\)"$/\1/p' /etc/systemd/system/mica.service 2>/dev/null)
if [ -n "$root" ] && systemctl --quiet is-active mica.service; then
    # Setup tests the store, which may be down. A restart does not.
    env -i /usr/bin/mica --root "$root" service setup ||
        env -i /usr/bin/mica --root "$root" service restart ||
        echo "mica: the old daemon still serves. Mend the cause, and run: mica service setup" >&2
fi
