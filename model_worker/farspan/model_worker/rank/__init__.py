"""What every rank runs, and the leader's view of all of them."""
