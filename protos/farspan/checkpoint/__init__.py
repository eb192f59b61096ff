"""A model's files, without torch: finding, downloading and reading them."""
