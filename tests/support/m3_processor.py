"""transformers' own M3 processor, run without torchvision.

It takes two ops from torchvision, `resize` and `normalize`. Here they are the torch calls that torchvision makes for
8-bit images on a CPU. The size rule, the patch order, the segments and the text are transformers' code.
"""

import sys
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType, SimpleNamespace
from unittest import mock

import torch
from PIL import Image
from transformers import AutoTokenizer, image_processing_backends, processing_utils, video_processing_utils

_PACKAGE = "transformers.models.minimax_m3_vl"
_STUBS = ("torchvision", "torchvision.transforms", "torchvision.transforms.v2", "torchvision.transforms.v2.functional")


def _resize(image, size, interpolation, antialias):
    return torch.nn.functional.interpolate(image, list(size), mode=interpolation, antialias=antialias)


def _normalize(image, mean, std, inplace=False):
    return (image - torch.as_tensor(mean).view(-1, 1, 1)) / torch.as_tensor(std).view(-1, 1, 1)


@contextmanager
def m3_processor(folder):
    import_module("transformers.utils.auto_docstring")
    stubs = {name: ModuleType(name) for name in _STUBS if name not in sys.modules}
    for stub in stubs.values():
        stub.InterpolationMode = object
    sys.modules.update(stubs)
    try:
        images = import_module(f"{_PACKAGE}.image_processing_minimax_m3_vl").MiniMaxM3VLImageProcessor
        videos = import_module(f"{_PACKAGE}.video_processing_minimax_m3_vl").MiniMaxM3VLVideoProcessor
    finally:
        for name in stubs:
            del sys.modules[name]
    ops = SimpleNamespace(resize=_resize, normalize=_normalize, InterpolationMode=SimpleNamespace(LANCZOS="lanczos"))
    modes = {Image.Resampling.BICUBIC: "bicubic"}
    with (
        mock.patch.multiple(image_processing_backends, create=True, tvF=ops, pil_torch_interpolation_mapping=modes),
        mock.patch.object(video_processing_utils, "tvF", ops, create=True),
        mock.patch.object(processing_utils.ProcessorMixin, "check_argument_for_proper_class"),
    ):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        processor = import_module(f"{_PACKAGE}.processing_minimax_m3_vl").MiniMaxM3VLProcessor
        yield processor(images(), tokenizer, videos(), tokenizer.chat_template)
