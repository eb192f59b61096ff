"""`farspan serve` on a random M3 in M3.1's published format, against the same values unquantized."""

import pytest

from farspan.services.client import Client
from tests.support.checkpoints import CONFIGS, save_random_checkpoint
from tests.support.engines import random_tokens, seeded, small_engine
from tests.support.media_files import write_m3_folder
from tests.support.quantized_checkpoints import save_as_m31
from tests.support.server import serve


def test_it_is_served_with_its_formats_logged(tmp_path, tmp_path_factory):
    save_random_checkpoint(tmp_path, CONFIGS["m3"])
    plain = save_as_m31(tmp_path, folder := write_m3_folder(tmp_path_factory.mktemp("m31")))
    prompt, flags = random_tokens(150), ["--dtype=float32", "--language-model-only", "--kv-cache-memory-bytes=32M"]
    with serve(folder, *flags) as server, Client(server.grpc_address) as client:
        (choice,) = client.generate(prompt, max_tokens=6, temperature=0, logprobs=0, ignore_eos=True).choices
        assert "NVFP4 weights: " in server.log and "MXFP8 weights: " in server.log
    expected = small_engine(plain).generate([seeded(0, prompt, temperature=0)])[0].logprobs
    assert [it.logprob for it in choice.logprobs] == pytest.approx([it.logprob for it in expected], abs=1e-3)
