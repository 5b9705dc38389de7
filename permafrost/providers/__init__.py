"""Internal. What is known about each provider, as data: paths, models, prices and its cache."""

from permafrost.providers.known import PROFILES
from permafrost.providers.profile import OTHER, Model, Profile

__all__ = ["ANTHROPIC", "DEEPSEEK", "GEMINI", "OPENAI", "OTHER", "PROFILES", "Model", "Profile"]

# Those that the emulator plays.
DEEPSEEK, ANTHROPIC = PROFILES["deepseek"], PROFILES["anthropic"]
OPENAI, GEMINI = PROFILES["openai"], PROFILES["gemini"]
