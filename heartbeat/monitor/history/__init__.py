"""What a daemon keeps across restarts: its events, and small facts such as the membership."""

from heartbeat.monitor.history.history import History

__all__ = ["History"]
