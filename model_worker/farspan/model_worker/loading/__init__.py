"""From a checkpoint's files, or from nothing, to a decoder on the device."""
