"""The prefix index, which tells the gateway which worker holds a block."""
