"""Answer a file of requests in OpenAI's batch format. If it is stopped, the same command resumes."""

import argparse
import logging
import signal
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from relight.cli.flags import add_flags, settings_from
from relight.cli.serve import check_adapters
from relight.config.settings import ServerSettings
from relight.errors import RelightError

log = logging.getLogger("relight")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -i IN -o OUT --model MODEL [flags]"
    parser.add_argument("-i", "--input-file", metavar="IN", help="one JSON request a line")
    parser.add_argument("-o", "--output-file", metavar="OUT", help="gets one result a line, in the same order")
    add_flags(parser, ServerSettings)


def run(values: Mapping[str, Any]) -> int:
    import asyncio

    from relight.batch.job import run_job, settings_digest
    from relight.batch.requests import Requests
    from relight.batch.results import Results
    from relight.front.model_files import locate_model

    log.setLevel(logging.INFO)
    source, target = (_path(values, name) for name in ("input_file", "output_file"))
    engine, server = settings_from(values, ServerSettings)
    check_adapters(engine, server)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with (
        closing(Requests(source)) as requests,
        closing(Results(target, requests.digest, settings_digest(engine, server))) as results,
    ):
        if 0 < results.count < requests.count:
            log.info(f"Resuming after {results.count:,} of {requests.count:,} results.")
        try:
            if results.count < requests.count:
                asyncio.run(run_job(engine, server, locate_model(engine), requests, results))
        except BaseException:
            if results.count:
                log.warning(f"Stopped after {results.count:,} of {requests.count:,} results. The same command resumes.")
            raise
    log.info("%s", f"{target} has all {results.count:,} results, of which {results.failures:,} are errors.")
    return 0


def _path(values: Mapping[str, Any], name: str) -> Path:
    if not (given := values[name]):
        raise RelightError("Name both files, with -i and -o.")
    if given.startswith(("http://", "https://")):
        raise RelightError(f"-{name[0]} must be a file, and not a URL, because a job resumes from its two files.")
    return Path(given)
