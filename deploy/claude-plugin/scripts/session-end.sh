#!/bin/sh
# Ends the session's keepalive replays. It does so in the background, so that the exit never waits.
exec >/dev/null 2>&1
PATH="${PERMAFROST_BIN:+$PERMAFROST_BIN:}$PATH"
if [ -n "$ANTHROPIC_BASE_URL" ] && command -v permafrost-statusline; then
  event=$(cat)
  trap '' HUP INT
  printf %s "$event" | permafrost-statusline --session-end &
fi
exit 0
