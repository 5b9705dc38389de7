"""Claude Code and a synthetic team work through the service on a real llama-server.

The engine is started once for each way in which a chat template treats a late system turn. Run as a
module, in a network namespace, this prints what the clients asked and what the engine made of it.
"""

import json
import os
import re
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from threading import Thread
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from permafrost.emulator.agent import server_tools, text, tool
from tests.support.commands import operator
from tests.support.engine import llama_server
from tests.support.offline import session
from tests.support.processes import CLIENTS, run, service

CUE = "<|assistant|>\n"
CALL = '<tool_call>\n{"name": "Read", "arguments": {"file_path": "price.py"}}\n</tool_call>'
# Like Qwen's, it drops the reasoning ahead of the user's last turn.
_TEMPLATE = """
{%- set ns = namespace(asked=0) -%}
{%- for m in messages -%}
  {%- if m.role == 'user' %}{% set ns.asked = loop.index %}{% endif -%}
{%- endfor -%}
{{- '<|system|>\\n' -}}
{%- for m in messages -%}
  {%- if m.role == 'system' and (loop.first or LATE == 'hoists') -%}
    {{- m.content + '\\n' -}}
  {%- endif -%}
{%- endfor -%}
{%- for tool in tools or [] %}{{ (tool | tojson) + '\\n' }}{% endfor -%}
{%- for m in messages -%}
  {%- if m.role != 'system' or (not loop.first and LATE == 'keeps') -%}
    {{- '<|' + m.role + '|>\\n' -}}
    {%- if m.reasoning_content and loop.index > ns.asked -%}
      {{- '<think>' + m.reasoning_content + '</think>' -}}
    {%- endif -%}
    {{- m.content or '' -}}
    {%- for call in m.tool_calls or [] -%}
      {{- '<tool_call>\\n{"name": "' + call.function.name + '", "arguments": ' -}}
      {{- (call.function.arguments | tojson) + '}\\n</tool_call>' -}}
    {%- endfor -%}
    {{- '<|end|>\\n' -}}
  {%- elif not loop.first and LATE == 'refuses' -%}
    {{- raise_exception('The system message must come first.') -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt %}{{ '<|assistant|>\\n' }}{% endif -%}
"""
TEMPLATES = {late: _TEMPLATE.replace("LATE", repr(late)) for late in ("keeps", "hoists", "refuses")}


def post(url, body, headers):
    try:
        reply = urlopen(Request(url, body, headers))
    except HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.headers["content-type"], reply.read()


@contextmanager
def tap(seen):
    """Passes requests on to its `target`, one at a time, and tells `seen` of each for a model."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            headers = {k: v for k, v in self.headers.items() if k.lower() != "accept-encoding"}
            status, kind, reply = post(server.target + self.path, body, headers)
            seen(json.loads(body), status, reply.decode())
            self.send_response(status)
            self.send_header("content-type", kind)
            self.send_header("content-length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


def claude_code(home, base):
    """The model only ever reads a file, so each run is stopped after two turns."""
    (home / "shop").mkdir(parents=True)
    (home / "shop/price.py").write_text("total = int(cents)\n")
    flags = "--tools", "Read,Skill", "--system-prompt", "Be brief.", "--max-turns", "2"
    for words in (["Fix the rounding."], ["Go on.", "--continue"]):
        run(
            [CLIENTS / "claude", "-p", *words, *flags],
            home / "shop",
            PATH=os.environ["PATH"],
            HOME=str(home),
            ANTHROPIC_AUTH_TOKEN=f"sk-{home.name}",
            ANTHROPIC_BASE_URL=base,
            ANTHROPIC_MODEL="tiny",
            CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC="1",
            DISABLE_AUTOUPDATER="1",
        )
        skill = home / ".claude/skills/release/SKILL.md"  # the next run is told of it, late
        skill.parent.mkdir(parents=True, exist_ok=True)
        skill.write_text("---\ndescription: Ships a release.\n---\nShip it.\n")


def teammate(name):
    schema = {"type": "object", "properties": {"file_path": {"type": "string"}}}  # as in CALL
    tools = [
        tool("Read", 600) | {"input_schema": schema},
        tool("Bash", 600),
        *server_tools("wiki", 1),
    ]
    agent = session(name, name, model="tiny", tools=tools, instructions="Be good.")
    agent.workspace.skills = ["review"]
    agent._launch()
    return agent


def team(late, base, tag):
    def step(agent, kind):
        tag(kind)
        record = agent.step(0, 3)
        post(base + record.path, record.body.encode(), dict(record.headers))

    ana = teammate(f"ana-{late}")
    step(ana, "first")
    ana.history.append({"role": "system", "content": [text("A hook says:\nThe build is red.")]})
    step(ana, "next")
    ana.workspace.date, ana.tools = "2026-12-22", ana.tools[:2]
    ana._launch()
    step(ana, "noted")
    ana.history[-1]["content"][0]["content"] = [{"type": "tool_reference", "tool_name": "Bash"}]
    step(ana, "loaded")
    bo = teammate(f"bo-{late}")
    bo.version = "2.1.359"
    step(bo, "colleague")


def main(program, folder):
    folder, calls, now = Path(folder), [], {}

    def at_the_engine(body, status, reply):
        (slot,) = json.load(urlopen(f"{behind.target}/slots"))
        names = "cache_read_input_tokens", "input_tokens", "output_tokens"
        counts = [int([0, *re.findall(f'"{name}": ?(\\d+)', reply)][-1]) for name in names]
        now["engine"] = {"prompt": slot.get("prompt"), "counts": counts}

    def at_the_service(body, status, reply):
        calls.append({**now, "asked": body, "status": status, "reply": reply})

    (folder / "c.yaml").write_text("upstreams: {main: {provider: llamacpp}}")
    direct = {}
    with (
        tap(at_the_engine) as behind,
        service(folder, behind.url, "--config", "c.yaml") as (_, base),
        tap(at_the_service) as ahead,
    ):
        ahead.target = base
        for late, template in TEMPLATES.items():
            with llama_server(program, folder, template, CALL) as behind.target:
                now.update(late=late, kind="claude")
                claude_code(folder / late, ahead.url)
                team(late, ahead.url, lambda kind: now.update(kind=kind))
                body = json.dumps(teammate("cy").body() | {"stream": False}).encode()
                for name, url in ("direct", behind.target), ("proxied", base):
                    counted = post(f"{url}/v1/messages/count_tokens", body, {"x-api-key": "sk-cy"})
                    direct[f"{late} {name}"] = counted[0]
        ledger = operator(folder, base)("ledger", "--format", "json")
    print(json.dumps({"calls": calls, "ledger": ledger, "counted": direct}, default=float))


if __name__ == "__main__":
    main(*sys.argv[1:])
