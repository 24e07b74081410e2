"""The part of glowplug that runs inside vLLM.

It uses the standard library and the engine's own torch and vLLM, runs on Python 3.10, never
initialises CUDA, and lets none of its errors reach vLLM.
"""

from glowplug_plugin import moved  # noqa: F401

__version__ = "0.1.0"
