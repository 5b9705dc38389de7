#!/bin/sh
# Runs the installed command for a slash command, which would show nothing if this failed.
PATH="${PERMAFROST_BIN:+$PERMAFROST_BIN:}$PATH"
if command -v permafrost >/dev/null; then
  NO_COLOR=1 permafrost "$@" 2>&1
else
  echo "The permafrost command is not on the PATH. Install it as the README says, and start Claude Code with: permafrost wrap"
fi
exit 0
