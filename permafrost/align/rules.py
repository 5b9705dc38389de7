"""The rules of wording that are in force."""

from permafrost.align.wording import SHIPPED, Rule, Rules

__all__ = ["SHIPPED", "Rule", "Rules"]
