"""What advice may say to the user of each client. Any other is taken for its user's own code."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from permafrost.align.state import Cause


@dataclass(frozen=True, eq=False)
class Kind:
    """Its `User-Agent` begins with one of the `products`. `tips` are added to a cause's advice."""

    name: str
    products: tuple[str, ...] = ()
    instructions: str = "an instruction file"
    key_from: str = ""
    tips: Mapping[Cause, str] = field(default_factory=dict)

    @property
    def key_hint(self) -> str:
        if not self.key_from:
            return "Give it to the client as its API key."
        return f"{self.name} takes it from {self.key_from}."


def _servers_in(file: str) -> Mapping[Cause, str]:
    return {"unshared_tools": f"A project's {file} gives everyone the same servers."}


OTHER = Kind("another client")
CLAUDE_CODE = Kind(
    "Claude Code",
    ("claude-cli/", "claude-code/"),
    "CLAUDE.md",
    "ANTHROPIC_AUTH_TOKEN",
    {
        **_servers_in(".mcp.json"),
        "unshared_line": "So is an output style.",
        "tool_added": "On deepseek-v4-pro, ENABLE_TOOL_SEARCH=false stops searches adding any.",
    },
)
KINDS = (
    CLAUDE_CODE,
    Kind(
        "Codex",
        ("codex_", "codex-"),
        "AGENTS.md",
        "PERMAFROST_KEY, when `permafrost wrap codex` starts it",
        _servers_in(".codex/config.toml"),
    ),
    Kind(
        "Gemini CLI",
        ("GeminiCLI",),
        "GEMINI.md",
        "GEMINI_API_KEY",
        _servers_in(".gemini/settings.json"),
    ),
    Kind(
        "opencode",
        ("opencode/",),
        "AGENTS.md",
        "PERMAFROST_KEY, when `permafrost wrap opencode` starts it",
        _servers_in("opencode.json"),
    ),
    Kind(
        "Qwen Code",
        ("QwenCode/",),
        "QWEN.md",
        "OPENAI_API_KEY",
        _servers_in(".qwen/settings.json"),
    ),
)


def kind_of(product: str) -> Kind:
    return next((kind for kind in KINDS if product.startswith(kind.products)), OTHER)
