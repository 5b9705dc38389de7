#!/bin/sh
PATH="${PERMAFROST_BIN:+$PERMAFROST_BIN:}$PATH"
permafrost-statusline 2>/dev/null
exit 0
