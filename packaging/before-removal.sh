#!/bin/sh
# It fails, and so keeps the package, while disks are attached. dpkg says "remove", and rpm says 0.
root=$(sed -n 's/^# root: "\(.*\)"$/\1/p' /etc/systemd/system/mica.service 2>/dev/null)
if [ "$1" = remove ] || [ "$1" = 0 ]; then
    if [ -n "$root" ] && [ -d /run/systemd/system ]; then
        exec env -i /usr/bin/mica --root "$root" service uninstall
    fi
fi
