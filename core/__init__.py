"""Phase-level latency telemetry and SLO-driven autotuning for vLLM.

The supported interfaces are the command line, the file formats and the metrics. Python modules are internal,
except for `__version__` and the scheduler class that vLLM loads by name.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
