"""One model over several processes, called ranks. Rank 0 leads: it schedules, samples and serves. The others follow."""
