"""Reads what a worker was sent, under the byte tokenizer."""

from array import array


def prompt_text(request):
    """Each special token is a bar."""
    return bytes(token if token < 256 else ord("|") for token in array("I", request.prompt_token_ids)).decode()
