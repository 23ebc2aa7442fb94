"""What the user has told an agent about its workers."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from heartbeat.core.model.observation import Activity
from heartbeat.core.progress.numeric import Plateau


@dataclass(frozen=True, slots=True)
class JudgeSettings:
    startup_timeout: float = 600.0
    stall_timeout: float | None = None
    deadlines: tuple[tuple[str, float], ...] = ()  # For each pattern of names, its seconds.
    plateau: Plateau | None = None
    checkpoint_interval: float | None = None
    expect_every: float | None = None  # The command is a recurring job.
    hindsight: bool = False  # Silence from before the agent began counts, since it will not stay to see it.

    def declared_for(self, activity: Activity) -> float | None:
        """The deadline of the first pattern that matches its phase or its task, or else its own timeout."""
        for pattern, seconds in () if activity.idle else self.deadlines:
            if any(name and matches(pattern, name) for name in (activity.phase, activity.unit)):
                return seconds
        return activity.timeout


def matches(pattern: str, name: str) -> bool:
    """Only `*` is special, since routes are full of the other characters that patterns tend to use."""
    return fnmatchcase(name, pattern.replace("[", "[[]").replace("?", "[?]"))
