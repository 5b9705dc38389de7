#!/bin/sh
# Succeeds, and says what to install, if the session needs a service here and nothing can start one.
PATH="${PERMAFROST_BIN:+$PERMAFROST_BIN:}$PATH"
command -v permafrost >/dev/null && exit 1
case "$ANTHROPIC_BASE_URL/" in
  http://127.0.0.1:"${PERMAFROST_PORT:-8787}"/* | http://localhost:"${PERMAFROST_PORT:-8787}"/*) ;;
  *) exit 1 ;;
esac
# The service may run in a container. curl's status is 7 if nothing listens.
if command -v curl >/dev/null; then
  curl -q -s -o /dev/null --noproxy '*' --max-time 2 "$ANTHROPIC_BASE_URL"
  [ $? = 7 ] || exit 1
elif [ -z "$PERMAFROST_PORT" ]; then
  exit 1
fi
echo "The Permafrost plugin is installed, but the permafrost command is not on the PATH, so nothing" \
  "can start the service that ANTHROPIC_BASE_URL names. In Permafrost's checkout, run" \
  "\`make install && . .venv/bin/activate\`. Then start Claude Code with \`permafrost wrap\`."
