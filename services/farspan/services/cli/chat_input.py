"""Reads the messages of `farspan chat` from a terminal."""

import sys
from collections.abc import Callable

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

_PROMPT = "> "
_TEXT_KEYS = (Keys.Enter, Keys.ControlJ, Keys.Tab)


def message_reader() -> Callable[[], str]:
    """A function that reads one message, with editing and history. It raises `EOFError` at Ctrl-D."""
    if not (sys.stdout.isatty() or sys.stderr.isatty()):  # there is nowhere to draw an editor
        return lambda: input(_PROMPT)
    bindings = KeyBindings()

    @bindings.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @bindings.add("tab")
    def tab(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    @bindings.add("enter")
    def send(event: KeyPressEvent) -> None:
        # A paste that the terminal did not mark, such as one made during a reply, has more text already waiting.
        waiting = event.app.key_processor.input_queue
        if waiting and (not isinstance(waiting[0].key, Keys) or waiting[0].key in _TEXT_KEYS):
            new_line(event)
        else:
            event.current_buffer.validate_and_handle()

    output = create_output(always_prefer_tty=True)
    session: PromptSession[str] = PromptSession(_PROMPT, key_bindings=bindings, output=output)
    return session.prompt
