import pytest

from farspan.rpc.errors import RequestError
from tests.support.media_files import builder_for, request_for, text_part, write_m3_folder


@pytest.fixture(scope="session")
def m3_folder(tmp_path_factory):
    return write_m3_folder(tmp_path_factory.mktemp("m3"))


@pytest.fixture
def m3(m3_folder):
    """M3 under the area rule, which leaves small pictures at their own size."""
    return builder_for(m3_folder, "area")


@pytest.fixture
def vendor_m3(m3_folder):
    return builder_for(m3_folder)


@pytest.fixture
def refusal(m3):
    """The message with which a part is refused, having checked that the error names it."""

    def refuse(part, builder=m3, **target):
        with pytest.raises(RequestError) as caught:
            builder.prepare(request_for([text_part("Look:"), part], **target))
        is_past_limit = "over the limit" in caught.value.message
        assert caught.value.status.name == ("RESOURCE_EXHAUSTED" if is_past_limit else "INVALID_ARGUMENT")
        assert caught.value.param.startswith("messages[0].content[1]")
        assert caught.value.message.startswith(caught.value.param)
        return caught.value.message

    return refuse
