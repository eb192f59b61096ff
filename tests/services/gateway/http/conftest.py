import pytest

from tests.support.agents import anthropic_sdk, openai_sdk
from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.scripted import scripted_stack


@pytest.fixture(scope="session")
def m3_folder(tmp_path_factory):
    folder = write_byte_tokenizer(tmp_path_factory.mktemp("m3"))
    (folder / "config.json").write_text('{"model_type": "minimax_m3_vl"}')
    return folder


@pytest.fixture
async def m3(m3_folder):
    """A stack that parses M3's dialect, with a client of each SDK."""
    async with scripted_stack(m3_folder) as stack, anthropic_sdk(stack) as claude, openai_sdk(stack) as gpt:
        stack.messages, stack.responses, stack.chat = claude.messages, gpt.responses, gpt.chat.completions
        yield stack
