#!/bin/sh
# Runs the command, never as root. A container that starts as root first prepares the run folder and the token,
# and then becomes whoever owns runs/ on the host, so that the run's files are theirs.
set -eu
[ "$(id -u)" = 0 ] || exec "$@"

owner=1000:1000
if [ -d /runs ] && [ "$(stat -c %u /runs)" != 0 ]; then
    owner=$(stat -c %u:%g /runs)
fi
if [ -n "${RUN_FOLDER:-}" ]; then
    mkdir -p "$RUN_FOLDER"
    chown -hR "$owner" "$RUN_FOLDER"
fi

if [ -w /token ] && [ ! -s /token/token ]; then
    python -c "from pathlib import Path; from impala.wire import keys; keys.read_or_create_token(Path('/token/new'))"
    chgrp 1000 /token/new  # The group that both the actors and the learner are in.
    chmod 640 /token/new
    mv /token/new /token/token
fi

exec setpriv --reuid "${owner%:*}" --regid "${owner#*:}" --groups 1000 --no-new-privs "$@"
