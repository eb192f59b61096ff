"""Settings. These modules do not import torch, so that the CLI can."""
