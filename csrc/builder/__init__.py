"""Builds the extension. Not installed."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class BuildError(SystemExit):
    """Ends the build with a message and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(f"cutlass_ops: {message}")


def say(message: str) -> None:
    print(f"cutlass_ops: {message}", flush=True)
