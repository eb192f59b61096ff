import pytest

from tests.support.byte_tokenizer import write_byte_tokenizer
from tests.support.scripted import scripted_stack


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return write_byte_tokenizer(tmp_path_factory.mktemp("bytes"), generation_config={"temperature": 0.7, "top_k": 20})


@pytest.fixture
async def stack(folder):
    async with scripted_stack(folder) as stack:
        yield stack
