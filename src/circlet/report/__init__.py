"""Records of a training run: an HTML page, and a log of JSON lines."""

from circlet.report.json_log import JsonLog
from circlet.report.recorder import Report

__all__ = ["JsonLog", "Report"]
