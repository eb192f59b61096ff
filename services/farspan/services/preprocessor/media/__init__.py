"""Images and video: from the files in a conversation to pixels and the placeholder tokens that stand for them."""
