"""Puts the front together on an event loop. The server and `LLM` are both thin layers over this."""

import asyncio
import logging
import os
from collections.abc import Callable

from relight.config.sampling import SamplingParams
from relight.config.settings import EngineSettings
from relight.errors import EngineError, StartupError
from relight.front.engine_process import EngineProcess, Exit
from relight.front.generation import Generation, Prompt
from relight.front.hub import ModelFiles
from relight.front.intake import Intake
from relight.front.progress import progress_bar
from relight.front.supervisor import Supervisor
from relight.messages import Launch, Loading, Ready, StartupFailed, StepDone, ToFront
from relight.text.chat_template import ChatTemplate, load_chat_template
from relight.text.tokenizer import Tokenizer

log = logging.getLogger("relight")


class Front:
    """Creating it starts the engine; `intake` and `engine` exist once `wait_until_ready` has returned."""

    intake: Intake
    engine: Ready

    def __init__(self, settings: EngineSettings, files: ModelFiles) -> None:
        self._settings, self._files = settings, files
        self._segments: dict[str, int] = {}
        self._started: asyncio.Future[Ready | StartupFailed] = asyncio.get_running_loop().create_future()
        self._on_loading: Callable[[int, int], None] = lambda done, total: None
        self._process = EngineProcess(self._segments, self._on_message, self._on_exit)
        self._process.send(Launch(0, settings, str(files.folder), files.config, self._segments))
        self.supervisor = Supervisor(self._process.send)
        self.failed = asyncio.Event()

    async def wait_until_ready(self) -> None:
        await asyncio.sleep(0)  # lets the launch message go out
        with progress_bar("Loading weights", in_bytes=True) as self._on_loading:
            tokenizer, template = await asyncio.to_thread(self._load_text)
            outcome = await self._started
        if isinstance(outcome, StartupFailed):
            raise StartupError(outcome.reason)
        for note in outcome.notes:
            log.warning(note)
        self.engine = outcome
        self.intake = Intake(self._files, tokenizer, template, outcome.max_model_len, self._settings.seed)

    def generate(self, prompts: list[Prompt], params: SamplingParams) -> Generation:
        """Starts n choices for each prompt, or none if any is refused."""
        checked = [(prompt, self.intake.decoding(prompt, params)) for prompt in prompts]
        return Generation(self.supervisor, self.intake.tokenizer, checked, params)

    def close(self) -> None:
        self.supervisor.fail(EngineError("relight has been shut down."))
        self._process.close()
        while self._segments:
            os.close(self._segments.popitem()[1])

    def _load_text(self) -> tuple[Tokenizer, ChatTemplate | None]:
        tokenizer = Tokenizer(self._files.folder)
        return tokenizer, load_chat_template(self._files.folder, tokenizer, self._settings.chat_template)

    def _on_message(self, message: ToFront) -> None:
        if isinstance(message, StepDone):
            self.supervisor.on_step(message)
        elif isinstance(message, Loading):
            self._on_loading(message.done_bytes, message.total_bytes)
        elif not self._started.done():
            self._started.set_result(message)

    def _on_exit(self, ending: Exit) -> None:
        if not self._started.done():
            self._started.set_result(StartupFailed(f"The engine died while starting: {ending.cause}"))
        self.supervisor.fail(EngineError(f"The engine died: {ending.cause}"))
        self.failed.set()
