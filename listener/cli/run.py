"""`wakeq run`: serves a listener."""

from listener.cli.shared import AppSpec, LogLevel, LogLevelOption, load_app, start_logging


def run(spec: AppSpec, log_level: LogLevelOption = LogLevel.INFO) -> None:
    """Run a listener until it is interrupted."""
    app = load_app(spec)
    start_logging(log_level)
    app.run()
