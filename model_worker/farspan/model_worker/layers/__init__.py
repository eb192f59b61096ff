"""The layers that models are made of. Each owns its tensors, its shard, its cache and its cost."""
