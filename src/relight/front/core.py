"""Puts the front together on an event loop. The server and `LLM` are both thin layers over this."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec

from relight.config.settings import EngineSettings
from relight.errors import RelightError, UnavailableError
from relight.front import crash_report
from relight.front.adapters import Adapters
from relight.front.beams import BeamSearch
from relight.front.choices import sample_choices
from relight.front.generation import Generation
from relight.front.grammar_checker import GrammarChecker
from relight.front.intake import Intake, grammar_param
from relight.front.launcher import Launcher
from relight.front.model_files import ModelFiles
from relight.front.progress import progress_bar
from relight.front.prompts import Prompter
from relight.front.recovery.incident import Incident
from relight.front.recovery.supervisor import Supervisor
from relight.front.recovery.watchdog import step_sizer
from relight.front.request import Job, Request
from relight.front.vocabulary import build_vocabulary
from relight.messages import Admit, Loading, Ready, ToEngine, ToFront
from relight.text.chat_template import ChatTemplate, load_chat_template
from relight.text.tokenizer import Tokenizer

log = logging.getLogger("relight")
_TICK_SECONDS = 0.25


class Front:
    """Creating it starts the engine; `intake` and `engine` exist once `wait_until_ready` has returned."""

    intake: Intake
    engine: Ready

    def __init__(self, settings: EngineSettings, files: ModelFiles) -> None:
        self._settings, self._files = settings, files
        self._loop = asyncio.get_running_loop()
        self._launcher = Launcher(settings, files)
        self.kill, self.activity = self._launcher.kill, self._launcher.activity
        self._grammars = GrammarChecker(lambda: build_vocabulary(files, self.intake.tokenizer))
        self.adapters = Adapters(settings, files.config, self._launcher)
        self._engine_has_vocabulary = False
        self._on_loading: Callable[[int, int], None] = lambda done, total: None
        self._settled = asyncio.Event()  # the start has succeeded or failed
        self.given_up: asyncio.Future[RelightError] = self._loop.create_future()
        self.supervisor = Supervisor(self, time.monotonic, step_sizer(files.config), settings.max_restarts)
        self._tick()

    async def wait_until_ready(self) -> None:
        await asyncio.sleep(0)  # lets the launch message go out
        with progress_bar("Loading weights", in_bytes=True) as self._on_loading:
            tokenizer, template = await asyncio.to_thread(self._load_text)
            await self._settled.wait()
        self._on_loading = lambda done, total: None
        if self.given_up.done():
            raise self.given_up.result()
        self._log_notes()
        self.adapters.adaptable = self.engine.adaptable
        max_model_len = self.engine.precedent.capacity.max_model_len
        prompter = Prompter(tokenizer, template, self._files.config.vocab_size, max_model_len)
        self.intake = Intake(self._settings, self._files, prompter)

    async def check_grammars(self, request: Request, jobs: list[Job]) -> None:
        passed: dict[int, str] = {}
        for job in jobs:
            if source := job.grammar:
                if id(source) not in passed:
                    passed[id(source)] = await self._grammars.check(source, grammar_param(request, job.expected))
                job.decoding = msgspec.structs.replace(job.decoding, grammar=passed[id(source)])

    def generate(self, request: Request, jobs: list[Job]) -> Generation:
        """Starts n choices for each job, or none if any is refused. Their grammars must have been checked."""
        if self.supervisor.failure:
            raise self.supervisor.failure.with_traceback(None)
        for job in jobs:
            self.supervisor.quarantine.check(job.fingerprint)
        generation = Generation(request, jobs, self.supervisor, self.intake.tokenizer)
        for index, job in enumerate(jobs):
            if request.beam_length_penalty is None:
                sample_choices(generation, job, index * request.params.n)
            else:
                BeamSearch(generation, job, index * request.params.n, self._files.config.vocab_size).start()
        return generation

    def close(self) -> None:
        self._timer.cancel()
        self.supervisor.end(UnavailableError("relight shut down before this request was finished."))
        self._launcher.close()
        self._grammars.close()
        self.on_given_up(UnavailableError("relight has been shut down."))

    # The supervisor's host.

    def launch(self, generation: int, *, wipe_cache: bool, shrink: bool) -> None:
        on_message, on_death = partial(self._on_message, generation), partial(self.supervisor.on_death, generation)
        self._launcher.launch(on_message, on_death, wipe_cache=wipe_cache, shrink=shrink)
        self._engine_has_vocabulary = False
        self.adapters.on_new_engine()

    def send(self, message: ToEngine) -> None:
        needs_vocabulary = isinstance(message, Admit) and message.decoding.grammar and not self._engine_has_vocabulary
        if needs_vocabulary and self._grammars.vocabulary:
            self._launcher.send(self._grammars.vocabulary)
            self._engine_has_vocabulary = True
        if isinstance(message, Admit) and message.decoding.adapter:
            self.adapters.provide(message.decoding.adapter)
        self._launcher.send(message)

    def report(self, incident: Incident) -> None:
        report = crash_report.build_report(
            incident, self._settings, self.engine.kernels, self.engine.precedent.capacity
        )
        path = crash_report.new_report_path(self._settings)
        log.error("%s", crash_report.log_entry(report, path))
        self._loop.run_in_executor(None, _save, report, path)  # a slow disk must not hold up the recovery

    def warn(self, text: str) -> None:
        log.warning("%s", text)

    def on_started(self) -> None:
        self._settled.set()

    def on_given_up(self, error: RelightError) -> None:
        if not self.given_up.done():
            self.given_up.set_result(error)
        self._settled.set()

    def _on_message(self, generation: int, message: ToFront) -> None:
        if isinstance(message, Loading):
            self._on_loading(message.done_bytes, message.total_bytes)
        elif isinstance(message, Ready):
            self.engine = message
            if self._settled.is_set():
                log.info("Engine %d has taken over.", generation)
                self._log_notes()
        self.supervisor.on_message(generation, message)

    def _log_notes(self) -> None:
        for note in self.engine.notes:
            self.warn(note)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
        self.supervisor.tick()

    def _load_text(self) -> tuple[Tokenizer, ChatTemplate | None]:
        tokenizer = Tokenizer(self._files.tokenizer)
        return tokenizer, load_chat_template(self._files.tokenizer, tokenizer, self._settings.chat_template)


def _save(report: crash_report.CrashReport, path: Path) -> None:
    try:
        crash_report.write_report(report, path)
    except OSError as error:
        log.warning("The crash report could not be written (%s). Choose another --crash-report-dir.", error)
