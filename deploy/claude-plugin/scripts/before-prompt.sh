#!/bin/sh
# Holds a prompt back (status 2) if the session is meant for the user's own service, and that is not
# what answers. `wrap` and `env` set PERMAFROST_PORT for such a session.
"${0%/*}/not-installed.sh" >&2 </dev/null && exit 2
exec >/dev/null
PATH="${PERMAFROST_BIN:+$PERMAFROST_BIN:}$PATH"
if [ -n "$PERMAFROST_PORT" ] && command -v permafrost-statusline; then
  permafrost-statusline --guard </dev/null
  [ $? = 3 ] && exit 2
fi
# A hook can set no header, so the service is told the session's project. It forgets on a restart.
case "$ANTHROPIC_CUSTOM_HEADERS" in *x-permafrost-project:*) exit 0 ;; esac
if [ -n "$ANTHROPIC_BASE_URL" ] && command -v permafrost-statusline; then
  permafrost-statusline --project
fi
exit 0
