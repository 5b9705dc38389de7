"""Internal. What is known about each provider, as data: paths, models, prices and its cache."""

from permafrost.profiles.anthropic import ANTHROPIC
from permafrost.profiles.deepseek import DEEPSEEK
from permafrost.profiles.gemini import GEMINI
from permafrost.profiles.openai import COMPATIBLE, OPENAI
from permafrost.profiles.profile import OTHER, Model, Profile

__all__ = ["ANTHROPIC", "DEEPSEEK", "GEMINI", "OPENAI", "OTHER", "PROFILES", "Model", "Profile"]

PROFILES = {profile.name: profile for profile in (DEEPSEEK, ANTHROPIC, OPENAI, GEMINI, COMPATIBLE)}
