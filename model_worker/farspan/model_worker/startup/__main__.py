"""A follower that `launcher.start_followers` has started. Its one argument is the worker's config, as JSON."""

import json
import logging
import os
import signal
import sys

from farspan.common import logs
from farspan.common.errors import StartupError
from farspan.common.supervised import exit_with_parent
from farspan.model_worker.config.worker import WorkerConfig


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the leader, which then stops its followers
    exit_with_parent()
    logs.configure(f"rank {os.environ['RANK']}", "warning")  # the leader reports progress
    from farspan.model_worker.startup.follower import run_follower

    try:
        run_follower(WorkerConfig(**json.loads(sys.argv[1])))
    except StartupError as error:
        logging.error("%s", error)
        os._exit(1)


if __name__ == "__main__":
    main()
