#!/bin/sh
# Starts a local service if this session is routed to it. Standard output would reach the model.
exec >/dev/null
PATH="${PERMAFROST_BIN:+$PERMAFROST_BIN:}$PATH"
if [ -n "$ANTHROPIC_BASE_URL$PERMAFROST_AUTOSTART" ] && command -v permafrost; then
  permafrost up --if-routed </dev/null
fi
exit 0
