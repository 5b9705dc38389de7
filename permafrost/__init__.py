"""A proxy that keeps coding agents' prompts stable, so that the provider's cache hits.

The public surface is the commands, settings, routes and metrics in the manual. Every Python name
outside `__all__`, the submodules included, is internal and may change in any release.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
